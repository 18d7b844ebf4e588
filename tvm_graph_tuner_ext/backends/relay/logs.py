"""Stream the records of autotvm logs, in whatever form they come. Only JSON is ever decoded."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from ...core.errors import TunerError, warn

MAX_LINE = 65536  # characters; a record has about 500

# A path, an open file, (MeasureInput, MeasureResult) pairs, or an iterable of any of these.
Records = Any

# Log format 0.1 (TVM 0.6 and earlier) has the same templates under other names.
_RENAMED = {
    "topi_x86_conv2d_NCHWc": "conv2d_NCHWc.x86",
    "topi_x86_conv2d_NCHWc_int8": "conv2d_NCHWc_int8.x86",
    "topi_x86_depthwise_conv2d_NCHWc_from_nchw": "depthwise_conv2d_NCHWc.x86",
    "topi_nn_conv2d": "conv2d_NCHWc.x86",
    "topi_nn_depthwise_conv2d_nchw": "depthwise_conv2d_NCHWc.x86",
}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class Record(NamedTuple):
    target: str
    task: tuple  # autotvm's workload: the template's name, then its arguments
    config: dict[str, Any] | None  # as ConfigEntity.to_json_dict() gives it
    result: tuple  # costs, error number, total time, timestamp
    pair: Any = None  # the caller's own objects, if the record came from memory

    @property
    def seconds(self) -> float:
        """The mean of the repeats, or inf for a trial that failed or makes no sense."""
        costs, error = self.result[:2]
        try:
            # autotvm writes 1e9 for a failure. NaN fails both comparisons.
            if error == 0 and all(0 < cost < 1e9 for cost in costs):
                return sum(costs) / len(costs)
        except (TypeError, ZeroDivisionError):
            pass
        return math.inf


def stream(records: Records) -> Iterator[Record]:
    """Yield each record once, holding one line in memory at a time."""
    if records is None:
        return
    if isinstance(records, str | bytes | os.PathLike):
        yield from _from_path(os.fsdecode(records))
    elif hasattr(records, "readline"):
        yield from _from_file(records, str(getattr(records, "name", "the open log")))
    elif isinstance(records, Record):
        yield records
    elif _is_pair(records):
        yield _from_pair(records)
    elif isinstance(records, Iterable):
        for item in records.values() if isinstance(records, Mapping) else records:
            yield from stream(item)
    else:
        raise TunerError(
            f"cannot read records from a {type(records).__name__}; pass an autotvm log's path, "
            "an open log, or (MeasureInput, MeasureResult) pairs"
        )


def _frozen(value: Any) -> Any:
    """JSON's lists as the tuples that autotvm compares and hashes."""
    return tuple(map(_frozen, value)) if type(value) is list else value


def _is_pair(item: Any) -> bool:
    """A list of two Records is none, though a Record has a task as a MeasureInput has."""
    is_two = isinstance(item, tuple | list) and len(item) == 2
    return is_two and hasattr(item[0], "task") and not isinstance(item[0], Record)


def _from_pair(pair: Any) -> Record:
    given, result = pair
    task = () if given.task is None else given.task.workload
    config = given.config.to_json_dict() if hasattr(given.config, "to_json_dict") else None
    return Record(str(given.target), task, config, tuple(result), pair)


def _from_path(path: str) -> Iterator[Record]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            yield from _from_file(file, path)
    except OSError as error:
        raise TunerError(f"cannot read the log {path}: {error.strerror}; check the path") from error


def _from_file(file: IO[Any], name: str) -> Iterator[Record]:
    good = bad = first_bad = 0
    written = None
    task = ()
    for number, line in enumerate(_lines(file, name), 1):
        if not line or line[0] == "#":
            continue
        try:
            row = json.loads(line)
            row = row if "input" in row else _upgraded(row)
            if row["input"] != written:  # a log holds long runs of one task
                task = (row["input"][1], *_frozen(row["input"][2]))
                hash(task)
                written = row["input"]
            costs, error, total, timestamp = row["result"]
            result = (tuple(map(float, costs)), int(error), total, timestamp)
            record = Record(str(row["input"][0]), task, row["config"], result)
        except _MALFORMED:
            bad = bad + 1
            first_bad = first_bad or number
            continue
        good += 1
        yield record
    if bad and not good:
        raise TunerError(
            f"{name}, line {first_bad}: not an autotvm record, nor is any other line; "
            "pass the UTF-8 JSON log that autotvm.callback.log_to_file writes"
        )
    if bad:
        more = f" and {bad - 1} more" if bad > 1 else ""
        warn(f"{name}, line {first_bad}: skipped a cut or damaged record{more}")


def _lines(file: IO[Any], name: str) -> Iterator[str]:
    """Stripped lines. One past MAX_LINE is never held whole, and comes out unreadable."""

    def read() -> str:
        try:
            line = file.readline(MAX_LINE)
        except ValueError as error:  # closed, write-only, or opened with the wrong encoding
            raise TunerError(f"cannot read {name}: {error}; pass the log's path") from error
        return line if isinstance(line, str) else line.decode("ascii", "ignore")

    while line := read():
        rest = line
        while len(rest) == MAX_LINE and not rest.endswith("\n"):
            line = line[:1]
            rest = read()
        yield line.strip("\ufeff \t\r\n")


def _upgraded(row: dict[str, Any]) -> dict[str, Any]:
    """A row of format 0.1 in the shape of format 0.2."""
    target, name, args, _, _, config = row["i"]
    entity = {"index": config["i"], "code_hash": config["c"], "entity": config["e"]}
    return {"input": [target, _RENAMED.get(name, name), args], "config": entity, "result": row["r"]}
