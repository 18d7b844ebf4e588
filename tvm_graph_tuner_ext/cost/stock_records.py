"""Timings from the stock tuner's layout_transform records, read without TVM."""

import json
import os
import statistics
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..graph.layouts import Transform, block_of, logical_shape
from ..kernels.transforms.trials import ScheduledTransform
from ..measure.samples import Samples

_IMPOSSIBLE = 1e8  # seconds; the stock tuner marks a failed transform with 1e9 or more

# The task's name, its arguments, the costs and the error number.
Fields = tuple[str, Any, Any, int]


def read_records(records: Any) -> Samples:
    """Read a log's path, (MeasureInput, MeasureResult) pairs, or a dict of such pairs."""
    rows = _from_log(records) if isinstance(records, str | os.PathLike) else _from_pairs(records)
    samples = Samples()
    for name, args, costs, error_number in rows:
        if name != "layout_transform" or error_number != 0:
            continue
        with suppress(TypeError, ValueError):  # a layout that is not of an NCHW tensor
            (_, shape, dtype), src, dst = args[:3]
            seconds = statistics.fmean(costs)
            if len(shape) == (5 if block_of(src) else 4) and seconds < _IMPOSSIBLE:
                transform = Transform(logical_shape(tuple(shape), src), src, dst, str(dtype))
                samples.add(ScheduledTransform(transform), [seconds])
    if not samples.timings():
        raise TunerError(
            "the records hold no measured layout_transform; give those that "
            "benchmark_layout_transform made, or run `tvm-graph-tuner profile`"
        )
    return samples


def _from_pairs(records: Any) -> Iterator[Fields]:
    try:
        for given, result in records.values() if isinstance(records, Mapping) else records:
            if given.task is not None:  # the stock tuner's own guesses have none
                name, *args = given.task.workload
                yield name, args, result.costs, result.error_no
    except (AttributeError, TypeError, ValueError) as error:
        raise TunerError(
            "data is not a set of timings; give transforms with their seconds, the path of an "
            "autotvm log, or (MeasureInput, MeasureResult) pairs"
        ) from error


def _from_log(path: PathLike) -> Iterator[Fields]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise TunerError(f"cannot read the records {path}: {error.strerror}") from error
    damaged = []
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#"):
            try:
                row = json.loads(line)
                yield row["input"][1], row["input"][2], row["result"][0], row["result"][1]
            except (LookupError, TypeError, ValueError):
                damaged.append(number)
    if damaged:
        warn(f"skipped {len(damaged)} damaged line(s) of {path}, the first being line {damaged[0]}")
