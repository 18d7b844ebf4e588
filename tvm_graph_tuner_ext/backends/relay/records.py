"""Kernel candidates from autotvm logs, and autotvm logs from our results."""

import json
import math
import platform
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import tvm

from ...core.errors import warn
from ...core.files import PathLike, write_text
from ...graph.workloads import Weighted, Workload
from ...kernels.families import is_template
from ...kernels.spec import Candidate, Config
from ...kernels.templates import CONV_INT8, config_of, legalised
from . import tasks
from .logs import Record, Records, stream
from .template_configs import templates_for

PER_LAYOUT_PAIR = 3  # candidates returned, for each template
# Configs whose repeats are followed, per layout pair: more than a conv template has.
_FOLLOWED = 32
# How well a record's target matches ours. Only the best level that a workload has is used.
_EXACT, _SAME_PROCESSOR, _SAME_KIND = range(3)


@dataclass(slots=True)
class LoggedConfig:
    """A config with all its successful records."""

    config: Config | None  # None for a task that is not one of our templates
    record: Record  # the first
    total: float = 0.0
    repeats: int = 0

    @property
    def seconds(self) -> float:
        return self.total / self.repeats


def read_candidates(
    records: Records, target: tvm.target.Target, workloads: Iterable[Workload]
) -> dict[Workload, list[Candidate]]:
    """The best few configs of each layout pair, fastest first, for the workloads that have any."""
    spellings = {w: _spellings(w) for w in workloads}
    logged = read_logged(records, target, {x for row in spellings.values() for x in row})
    found = {}
    for w, row in spellings.items():
        entries = _fastest(
            e for x in row for e in logged.get(x, ()) if x == w or e.record.task[0] == CONV_INT8
        )
        configs = ((e.config and _config(w, e.config.kernel, e.config.knobs), e) for e in entries)
        if candidates := [
            Candidate(config, e.seconds, "record") for config, e in configs if config
        ]:
            found[w] = candidates
    return found


def _spellings(w: Workload) -> list[Workload]:
    """The workloads that TVM may have tuned for it. It pads first unless the zero point is 0."""
    assert isinstance(w, Weighted)
    return list(dict.fromkeys([w, legalised(w), legalised(replace(w, has_zero_point=False))]))


def read_logged(
    records: Records, target: tvm.target.Target, wanted: Collection[Workload | tuple]
) -> dict[Any, list[LoggedConfig]]:
    """As `read_candidates`. `wanted` may also hold the autotvm workloads of other templates."""
    ours = str(target)
    levels: dict[Any, int] = {}
    pools: dict[Any, dict[Any, dict[Any, LoggedConfig]]] = {}  # by workload, group, then config

    @lru_cache(maxsize=4096)
    def subject(task: tuple) -> Any:
        if task in wanted:
            return task
        workload = tasks.workload_of(task)
        if workload and workload in wanted and task[0] in templates_for(workload, target):
            return workload
        return None

    for record in stream(records):
        key = subject(record.task)
        if key is None or (seconds := record.seconds) == math.inf:
            continue
        level = match(record.target, ours)
        best = levels.get(key, _SAME_KIND)
        if level is None or level > best or (knobs := tasks.knobs_of(record.config)) is None:
            continue
        config = _config(key, record.task[0], knobs) if isinstance(key, Workload) else None
        if not (config if isinstance(key, Workload) else tasks.fits_groups(key, knobs)):
            continue
        if level < best or key not in pools:
            levels[key] = level
            pools[key] = {}
        group = config and (config.kernel, config.in_layout, config.out_layout)
        pool = pools[key].setdefault(group, {})
        name = config or knobs
        entry = pool.get(name) or pool.setdefault(name, LoggedConfig(config, record))
        entry.total += seconds * len(record.result[0])
        entry.repeats += len(record.result[0])
        if len(pool) > 2 * _FOLLOWED:
            for slow in sorted(pool, key=lambda name: pool[name].seconds)[_FOLLOWED:]:
                del pool[slow]

    found = {
        key: _fastest(e for p in pairs.values() for e in _fastest(p.values())[:PER_LAYOUT_PAIR])
        for key, pairs in pools.items()
    }
    if borrowed := [found[key][0].record.target for key in found if levels[key] == _SAME_KIND]:
        warn(
            f"{len(borrowed)} workload(s) have no record for {ours!r}, so those for "
            f"{borrowed[0]!r} serve; tune on this target for a better plan"
        )
    return found


def write_log(
    path: PathLike, entries: Iterable[tuple[Workload, Config, float]], target: tvm.target.Target
) -> None:
    """Replace `path` with an autotvm log of those entries that time one of TVM's templates."""
    name = str(target)
    records = (
        Record(name, tasks.task_of(w, c.kernel), tasks.entity_of(c), ((seconds,), 0, 0, 0))
        for w, c, seconds in entries
        if is_template(c) and math.isfinite(seconds)
    )
    write_records(path, records)


def write_records(path: PathLike, records: Iterable[Record]) -> None:
    rows = (
        {
            "input": [record.target, record.task[0], record.task[1:], {}],
            "config": record.config,
            "result": record.result,
            "version": 0.2,
            "tvm_version": tvm.__version__,
        }
        for record in records
    )
    # Hand-made records may hold numpy numbers.
    text = "".join(json.dumps(row, default=lambda number: number.item()) + "\n" for row in rows)
    write_text(path, text)


@lru_cache(maxsize=256)
def match(theirs: str, ours: str) -> int | None:
    """How near two targets are (lower is nearer), or None for another kind of device.

    It compares text, because TVM rejects the options that its older versions wrote.
    """
    a = _options(theirs)
    b = _options(ours)
    if a["kind"] != b["kind"]:
        return None
    if a == b:
        return _EXACT
    same = all(a.get(name) == b.get(name) for name in ("mtriple", "mcpu", "mattr", "model"))
    return _SAME_PROCESSOR if same else _SAME_KIND


def _options(target: str) -> dict[str, str]:
    kind, *words = target.split() or [""]
    options = dict(word.lstrip("-").partition("=")[::2] for word in words)
    triple = options.pop("target", None) or options.get("mtriple") or platform.machine()
    options.update(kind=kind, mtriple=triple.split("-")[0])
    return {name: value for name, value in options.items() if name not in ("keys", "link-params")}


_config = lru_cache(maxsize=32768)(config_of)


def _fastest(entries: Iterable[LoggedConfig]) -> list[LoggedConfig]:
    return sorted(entries, key=lambda entry: entry.seconds)
