"""Kernel candidates from autotvm logs, and autotvm logs from our results."""

import json
import math
import platform
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import tvm

from ...core.errors import warn
from ...core.files import PathLike, write_text
from ...graph.workloads import Conv, Weighted, Workload
from ...kernels.families import is_template
from ...kernels.logged import in_one_type, logged_template, padded_first
from ...kernels.spec import Candidate, Config
from ...kernels.templates import CONV_INT8, config_of, legalised
from . import strategies, tasks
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
    is_borrowed: bool  # whether it was timed on another device than the target's
    total: float = 0.0
    repeats: int = 0

    @property
    def seconds(self) -> float:
        return self.total / self.repeats


def read_candidates(
    records: Records, target: tvm.target.Target, workloads: Iterable[Workload]
) -> dict[Workload, list[Candidate]]:
    """The best few configs of each layout pair, fastest first, for the workloads that have any."""
    spellings = {w: _spellings(w, target) for w in workloads}
    logged = read_logged(records, target, {x for row in spellings.values() for x in row})
    found = {}
    borrowed = []
    for w, row in spellings.items():
        entries = of_one_device([e for x in row for e in logged.get(x, ())])
        configs = ((_config_for(w, entry, target), entry) for entry in _fastest(entries))
        usable = [(config, entry) for config, entry in configs if config]
        if usable:
            found[w] = [Candidate(config, entry.seconds, "record") for config, entry in usable]
            borrowed += [usable[0][1]] if usable[0][1].is_borrowed else []
    warn_of_borrowed(borrowed, target)
    return found


def _spellings(w: Workload, target: tvm.target.Target) -> list[Workload | tuple]:
    """What TVM may have tuned for it: workloads of the x86 templates, and tasks of the others.

    TVM pads first unless the zero point is 0, and keeps a padding that is written as an op.
    """
    assert isinstance(w, Weighted)
    plain = replace(w, has_zero_point=False)
    forms = [w, plain, padded_first(in_one_type(w))] if isinstance(w, Conv) else [w]
    others = [offer.task for x in forms for offer in strategies.offers(x, target).values()]
    for_x86 = [w, legalised(w), legalised(plain)] if target.kind.name == "llvm" else []
    return list(dict.fromkeys([*for_x86, *others]))


def _config_for(w: Workload, entry: LoggedConfig, target: tvm.target.Target) -> Config | None:
    """The config with which a record of one of its spellings runs the workload."""
    name = entry.record.task[0]
    if entry.config:
        is_its_own = name == CONV_INT8 or tasks.workload_of(entry.record.task) == w
        return _config(w, name, entry.config.knobs) if is_its_own else None
    offer = strategies.offers(w, target).get(name)
    return strategies.config_of(offer.task, entry.record.config, target) if offer else None


def of_one_device(entries: list[LoggedConfig]) -> list[LoggedConfig]:
    """Times of different devices cannot be compared. Failing ours, the best-known one serves."""
    own = [entry for entry in entries if not entry.is_borrowed]
    if own or not entries:
        return own
    ((usual, _),) = Counter(entry.record.target for entry in entries).most_common(1)
    return [entry for entry in entries if match(entry.record.target, usual) != _SAME_KIND]


def warn_of_borrowed(entries: Sequence[LoggedConfig], target: tvm.target.Target) -> None:
    """`entries` are one for each workload that has only the records of another device."""
    if entries:
        warn(
            f"{len(entries)} workload(s) have no record for {str(target)!r}, so those for "
            f"{entries[0].record.target!r} serve; tune on this target for a better plan"
        )


def read_logged(
    records: Records, target: tvm.target.Target, wanted: Collection[Workload | tuple]
) -> dict[Any, list[LoggedConfig]]:
    """The fastest configs of the x86 templates' workloads, and of other templates' tasks."""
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
        name = config or (knobs, record.target if level == _SAME_KIND else "")
        entry = pool.get(name) or pool.setdefault(
            name, LoggedConfig(config, record, level == _SAME_KIND)
        )
        entry.total += seconds * len(record.result[0])
        entry.repeats += len(record.result[0])
        if len(pool) > 2 * _FOLLOWED:
            for slow in sorted(pool, key=lambda name: pool[name].seconds)[_FOLLOWED:]:
                del pool[slow]

    # Another template's config is checked later, so the next ones are kept in case it fails.
    return {
        key: _fastest(
            entry
            for group, pool in pairs.items()
            for entry in _fastest(pool.values())[: PER_LAYOUT_PAIR if group else _FOLLOWED]
        )
        for key, pairs in pools.items()
    }


def write_log(
    path: PathLike, entries: Iterable[tuple[Workload, Config, float]], target: tvm.target.Target
) -> None:
    """Replace `path` with an autotvm log of those entries that time one of TVM's templates."""
    records = (
        Record(str(target), *_as_logged(w, config, target), ((seconds,), 0, 0, 0))
        for w, config, seconds in entries
        if is_template(config) and math.isfinite(seconds)
    )
    write_records(path, records)


def _as_logged(w: Workload, config: Config, target: tvm.target.Target) -> tuple[tuple, Any]:
    """The task, and the config's entity in JSON form."""
    if not logged_template(config.kernel):
        return tasks.task_of(w, config.kernel), tasks.entity_of(config)
    task = strategies.task_of(w, config, target)
    return task, strategies.entity_of(task, config, target).to_json_dict()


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
    if a["kind"] == "cuda":
        return _EXACT if _same_gpu(a, b) else _SAME_KIND
    same = all(a.get(name) == b.get(name) for name in ("mtriple", "mcpu", "mattr", "model"))
    return _SAME_PROCESSOR if same else _SAME_KIND


def _same_gpu(a: Mapping[str, str], b: Mapping[str, str]) -> bool:
    """Whether both name the model or the architecture, and agree in all that both name."""
    pairs = [(a.get(name, "unknown"), b.get(name, "unknown")) for name in ("model", "arch")]
    known = [pair for pair in pairs if "unknown" not in pair]
    return bool(known) and all(theirs == ours for theirs, ours in known)


def _options(target: str) -> dict[str, str]:
    kind, *words = target.split() or [""]
    options = dict(word.lstrip("-").partition("=")[::2] for word in words)
    triple = options.pop("target", None) or options.get("mtriple") or platform.machine()
    options.update(kind=kind, mtriple=triple.split("-")[0])
    return {name: value for name, value in options.items() if name not in ("keys", "link-params")}


_config = lru_cache(maxsize=32768)(config_of)


def _fastest(entries: Iterable[LoggedConfig]) -> list[LoggedConfig]:
    return sorted(entries, key=lambda entry: entry.seconds)
