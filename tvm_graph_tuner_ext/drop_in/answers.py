"""What each call may be told to run, and the records that tell it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

import tvm
from tvm import autotvm, topi
from tvm.autotvm.measure import MeasureInput, MeasureResult

from ..backends.relay import strategies, tasks
from ..backends.relay.logs import Record, Records
from ..backends.relay.records import LoggedConfig, of_one_device, read_logged, warn_of_borrowed
from ..backends.relay.stock.queries import AskingCall, Query
from ..backends.relay.stock.view import CompilerView
from ..core.errors import warn
from ..graph.layouts import PLAIN
from ..graph.ops import CONV
from ..kernels import templates
from ..kernels.logged import logged_template
from ..kernels.spec import Candidate, Config
from ..planning.problem import Option

MeasurePair = tuple[MeasureInput, MeasureResult]

# The costs of records that nobody timed. Of an op's templates, TVM runs the cheapest.
_UNTIMED = 0.0
_NOT_TO_RUN = 1e9


class Answers:
    """`candidates` and `twins` are by op of the network, for `PropagatedProblem`."""

    def __init__(
        self,
        view: CompilerView,
        records: Records,
        target: Any,
        target_ops: Collection[str],
        most: int,
    ) -> None:
        net, self._preamble, sites = view
        # Whatever asks after the last record gets its default schedule.
        needed = [i for i, site in enumerate(sites) if site.call.op.name in (CONV, *target_ops)]
        self._sites = sites[: max(needed, default=-1) + 1]
        self._target = str(target)
        self._gpu = target if target.kind.name == "cuda" else None
        asked = {query.task for site in self._sites for query in site.queries}
        found = read_logged(records, target, {tasks.workload_of(task) or task for task in asked})
        self._logged: dict[tuple, list[LoggedConfig]] = defaultdict(list)
        for task in (task for task in asked if _builds(task, target)):
            entries = found.get(tasks.workload_of(task) or task, ())
            self._logged[task] = [entry for entry in entries if entry.record.task[0] == task[0]]
        if self._gpu:
            self._keep_usable(target)
        firsts = (row[0] for row in self._logged.values() if row)
        warn_of_borrowed([entry for entry in firsts if entry.is_borrowed], target)
        tuned = (site for site in self._sites if site.call.op.name in target_ops)
        for task, query in {q.task: q for q in map(self._winner, tuned)}.items():
            if not self._logged[task] and query.default["entity"]:
                warn(f"no usable record for {task}; it gets TVM's default schedule")

        self._ops = defaultdict(list)
        layouts = (PLAIN, "NHWC", None) if self._gpu else (PLAIN, None)
        for i, op in enumerate(net.ops):
            if op.node.origin and op.uses and op.uses[0].written == op.written in layouts:
                self._ops[op.node.origin.expr].append(i)
        self.candidates: dict[int, list[Candidate]] = {}
        self.twins: list[list[int]] = []
        for site in sites:
            query = self._winner(site)
            ops = self._ops[site.call]
            chooses = site.call.op.name == CONV and CONV in target_ops
            if ops and (row := self._candidates(query)[: most if chooses else 1]):
                self.candidates.update(dict.fromkeys(ops, row))
                self.twins.append(ops)

    def records(self, choice: Sequence[Option]) -> list[Record]:
        """One for each query, in the order of asking."""
        answers = list(map(self._loser, self._preamble))
        for site in self._sites:
            winner = self._winner(site)
            ops = self._ops[site.call]
            picked = choice[ops[0]].candidate if ops else None
            record = self._record(winner, picked.config if picked else None)
            if len(site.queries) == 1:
                answers.append(record)
                continue
            record = record._replace(pair=None)  # TVM compares costs, which a pair's config lacks
            answers += [record if q == winner else self._loser(q) for q in site.queries_for(winner)]
        return answers

    def _keep_usable(self, gpu: Any) -> None:
        """Of each task keep the fastest record in its search space, all from one GPU for a call."""
        for site in self._sites:
            asked = {query.task for query in site.queries}
            entries = of_one_device([entry for task in asked for entry in self._logged[task]])
            for task in asked:
                own = (entry for entry in self._logged[task] if any(entry is e for e in entries))
                self._logged[task] = list(islice(_with_configs(task, own, gpu), 1))

    def _loser(self, query: Query) -> Record:
        return Record(self._target, query.task, query.default, ((_NOT_TO_RUN,), 0, -1, -1))

    def _winner(self, site: AskingCall) -> Query:
        timed = [query for query in site.queries if self._logged[query.task]]
        return min(timed, key=lambda q: self._logged[q.task][0].seconds, default=site.queries[-1])

    def _candidates(self, query: Query) -> list[Candidate]:
        """The fastest config of each layout pair, fastest first."""
        best: dict[tuple[str, str], Candidate] = {}
        for entry in self._logged[query.task]:
            if config := entry.config:
                pair = config.in_layout, config.out_layout
                best.setdefault(pair, Candidate(config, entry.seconds, "record"))
        if not best and self._gpu and logged_template(query.task[0]):
            config = strategies.config_of(query.task, query.default, self._gpu)
            return [Candidate(config, _UNTIMED, "default")] if config else []
        if best or not (workload := tasks.workload_of(query.task)):
            return list(best.values())
        config = templates.config_of(workload, query.task[0], tasks.knobs_of(query.default) or ())
        return [Candidate(config, _UNTIMED, "default")] if config else []

    def _record(self, query: Query, config: Config | None = None) -> Record:
        entry = next((e for e in self._logged[query.task] if config in (None, e.config)), None)
        if entry is None:
            return Record(self._target, query.task, query.default, ((_UNTIMED,), 0, -1, -1))
        record = entry.record
        if not _target(record.target):
            record = record._replace(target=self._target, pair=None)
        knobs = dict(tasks.knobs_of(record.config) or ())
        if entry.config and not knobs.keys() >= dict(entry.config.knobs).keys():
            record = record._replace(config=tasks.entity_of(entry.config), pair=None)
        return record if record.task == query.task else record._replace(task=query.task, pair=None)


def as_pair(record: Record) -> MeasurePair:
    """The caller's own objects if they came from memory, else what load_from_file would give."""
    if record.pair is not None:
        return record.pair
    entity = {"index": -1, "code_hash": None, "entity": [], **(record.config or {})}
    config = autotvm.task.ConfigEntity.from_json_dict(entity)
    config.cost = sum(record.result[0]) / len(record.result[0])
    task = autotvm.task.Task(record.task[0], record.task[1:])
    given = MeasureInput(_target(record.target) or record.target, task, config)
    return given, MeasureResult(*record.result)


def _with_configs(task: tuple, entries: Iterable[LoggedConfig], gpu: Any) -> Iterator[LoggedConfig]:
    """A template that no plan can hold, such as one of cuDNN, is passed on with no config."""
    for entry in entries:
        if not logged_template(task[0]):
            yield entry
        elif config := strategies.config_of(task, entry.record.config, gpu):
            yield replace(entry, config=config)


def _builds(task: tuple, target: Any) -> bool:
    """On ARM, TVM offers x86's conv for a narrow int8 one, and then cannot schedule it."""
    if task[0] != templates.CONV or "arm_cpu" not in target.keys:
        return True
    with target:
        return not topi.arm_cpu.is_int8_hw_support(task[1][2], task[2][2])


@cache
def _target(text: str) -> Any:
    """The target, or None if it has options that only an older TVM knows."""
    try:
        return tvm.target.Target(text)
    except (ValueError, tvm.TVMError):
        return None
