"""The kernel search: trials go where the model spends its time, in the layouts that it uses."""

import math
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from ..backends.backend import load_backend
from ..graph.epilogues import TENSORS, Task
from ..graph.sizes import usual
from ..graph.workloads import Workload
from ..kernels.estimates import untuned_product
from ..kernels.families import in_float32, is_template
from ..kernels.spec import Candidate, Config, Cpu, Kernel
from ..measure.device import Device
from ..measure.jobs import Progress
from ..measure.kernels import last_cache_bytes
from ..measure.rivals import RunningProgram
from ..planning.layout_pairs import layouts_to_time
from ..planning.network import Network
from ..planning.problem import Option
from .study import Study
from .trials import Trial, Trials

Candidates = dict[int, list[Candidate]]
Choose = Callable[[Candidates], Sequence[Option]]

WORTHWHILE = 0.01  # of the model's time; the search ends when it expects to gain less
# A first trial is expected to gain this share of its task's time. The model's own trials soon
# outweigh that, as it counts only like trials of tasks that take so much of the model's time.
_PRIOR_GAIN = 0.03
_PRIOR_SHARE = 0.25
_FADING = 0.6  # of what a task's next trial is expected to gain, after one that gained nothing
_OWN_TRIALS = 3  # after so many, a task's own gains count as much as the model's
_FIRST_SECONDS = 8.0  # of trials, which are made however little they promise, to learn from
_MINOR = 0.003  # of the model's time; a task with less gets no trial
_MAJOR = 0.03  # one with more always gets a trial, and on Relay one of a template for the log
_ROUND = 32  # trials, between which the plan is solved again
_MOST_AT_ONCE = 3  # of one task in a round, as each needs one more run of the model
_USUAL_TRIAL = 0.2  # seconds


def _steps_of(task: Task) -> tuple[object, ...]:
    steps = sorted(step.op for step in task.epilogue)
    return task.workload, sum(kind in TENSORS for kind in task.epilogue_arguments), *steps


def _next_gain(gains: Sequence[float], usual_gain: float) -> float:
    """The share of its time that a task's next trial is expected to save."""
    misses = len(list(takewhile(operator.not_, reversed(gains))))
    mean = (_OWN_TRIALS * usual_gain + sum(gains)) / (_OWN_TRIALS + len(gains) - misses)
    return mean * _FADING**misses


class Search:
    def __init__(
        self,
        net: Network,
        records: Mapping[Workload, Sequence[Candidate]],
        device: Device,
        cpu: Cpu,
        winograd: bool = True,
        measures: bool = False,
    ) -> None:
        self.cpu = cpu
        self._device = device
        self._info = device.info
        self._fragile = net.fragile
        self._measures = measures
        weights = {op.uses[1].value for op in net.ops if op.workload and op.workload.has_weight}
        types = map(net.graph.static_type, weights)
        weight_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for shape, dtype in types)
        # Whether the model's weights are too many to stay in the last cache between runs.
        is_cold = weight_bytes > last_cache_bytes(device.machine) / 4
        self.trials = Trials(device, is_cold)
        results = self.trials.results
        pairs = layouts_to_time(net, cpu.lanes)
        tasks = {i: net.groups[i].task.anonymous for i in pairs}
        # A reader of another release may have spelled the same epilogue in another order.
        own = set(tasks.values())
        alike = {_steps_of(task): task for task in tasks.values()}
        for timing in device.store.kernels:
            task, config = timing.kernel
            if timing.cold == is_cold or not task.workload.has_weight:
                task = task if task in own else alike.get(_steps_of(task), task)
                self.trials.note(timing._replace(kernel=Kernel(task, config)))
        studies: dict[Task, Study] = {}
        for i, task in tasks.items():
            if task not in studies:
                logged = records.get(task.workload, ())
                studies[task] = Study(task, cpu, False, results[task], logged)
            studies[task].winograd |= winograd and i not in net.fragile
            studies[task].ops.append(i)
            studies[task].pairs += [pair for pair in pairs[i] if pair not in studies[task].pairs]
        self.studies = list(studies.values())
        alike_tasks = defaultdict(list)
        for task in results:
            alike_tasks[task.workload].append(task)
        for task, study in studies.items():
            study.siblings = [results[t] for t in alike_tasks[task.workload] if t != task]

    def candidates(self, in_bfloat16: Collection[int] | None = None) -> Candidates:
        """Each op's candidates so far. An op with none runs as TVM's own op.

        If `in_bfloat16` is given, only those ops may round their operands.
        """
        paces = [pace for study in self.studies if (pace := study.pace())]
        pace = statistics.median(paces) if paces else None
        studies = self.studies
        if in_bfloat16 is not None:
            exact = [replace(study, cpu=in_float32(self.cpu)) for study in studies]
            studies = exact + [replace(s, ops=[*{*s.ops} & {*in_bfloat16}]) for s in studies]
        found: Candidates = {}
        for study in studies:
            found.update(self._rows(study, pace))
        return {i: row for i, row in found.items() if row}

    def predictions(self) -> Candidates:
        """The candidates by their estimates alone, but for those that are known to fail."""
        found: Candidates = {}
        for study in self.studies:
            failed = {c: x for c, x in study.results.items() if x.seconds == math.inf}
            fresh = replace(study, results=failed, records=(), siblings=[])
            found.update(self._rows(fresh, None))
        return {i: row for i, row in found.items() if row}

    def _rows(self, study: Study, pace: float | None) -> Candidates:
        found = dict.fromkeys(study.ops, self._row(study, pace))
        if study.winograd and (fragile := self._fragile.intersection(study.ops)):
            found.update(dict.fromkeys(fragile, self._row(replace(study, winograd=False), pace)))
        return found

    def _row(self, study: Study, pace: float | None) -> list[Candidate]:
        if not self._measures:
            # With no measuring, nothing puts the log and the store on one scale.
            known = study.logged() or study.candidates()
            return known or study.defaults() or self._untuned(study)
        known = study.candidates()
        if all(is_template(candidate.config) for candidate in known):
            # Ours have had no trial, so they go at the pace of those that have.
            guesses = study.defaults()
            known += (
                [Candidate(c.config, c.seconds * pace, "predicted") for c in guesses]
                if pace
                else guesses
            )
        return known or self._untuned(study)

    def _untuned(self, study: Study) -> list[Candidate]:
        workload = study.task.workload
        seconds = untuned_product(usual(workload.flops), self.cpu).seconds(self.cpu.threads)
        found = load_backend().untimed_candidates(workload, self._info)
        return [replace(candidate, seconds=seconds) for candidate in found]

    def log_entries(self) -> Iterator[tuple[Workload, Config, float]]:
        """The best timing of each template config, measured here or else taken from the log."""
        seconds = {(s.task.workload, r.config): r.seconds for s in self.studies for r in s.records}
        for study in self.studies:
            seconds.update({(study.task.workload, c.config): c.seconds for c in study.measured()})
        return ((*key, time) for key, time in seconds.items() if is_template(key[1]))

    def run(
        self,
        plan: Sequence[Option],
        program: RunningProgram | None,
        deadline: float,
        choose: Choose,
        progress: Progress,
    ) -> bool:
        """Improve on a plan, whose library `program` runs. Gives whether it ended by itself.

        What to try next follows from the stored timings alone, so a run that was cut off resumes.
        """
        try:
            progress("Timing kernels", deadline - time.monotonic())
            if program:
                configs = {i: x.candidate.config for i, x in enumerate(plan) if x.candidate}
                self.trials.enter(program, self.studies, configs, deadline)
            each = _USUAL_TRIAL
            while True:
                self._steer(choose(self.candidates()))
                started = time.monotonic()
                trials = self._next_round(each)
                if not trials or started >= deadline:
                    return not trials
                progress(f"Trying other kernels, {self.trials.count} so far", deadline - started)
                trials = trials[: math.ceil((deadline - started) / each / 2)]
                self.trials.run(trials, deadline)
                each = max((time.monotonic() - started) / len(trials), _USUAL_TRIAL / 10)
        finally:
            self._device.rest()

    def _steer(self, plan: Sequence[Option]) -> None:
        for study in self.studies:
            kernels = (plan[i].candidate for i in study.ops)
            study.chosen = list(dict.fromkeys(kernel.config for kernel in kernels if kernel))

    def _next_round(self, each: float) -> list[Trial]:
        """The trials that are due, and then those that promise most while any are worthwhile.

        A trial takes about `each` seconds.
        """
        seconds = [study.seconds() for study in self.studies]
        total = sum(seconds) or 1
        shares = [part / total for part in seconds]
        ranked = sorted(zip(shares, self.studies), key=lambda pair: -pair[0])
        ranked = [(share, study) for share, study in ranked if share > _MINOR]
        past = [(share, gain) for share, study in ranked for gain in study.gains()]
        weights, gains = zip((_PRIOR_SHARE, _PRIOR_GAIN), *past)
        usual_gain = float(np.average(gains, weights=weights))
        due: list[Trial] = []
        hopeful: list[tuple[float, Trial]] = []
        prospect = 0.0
        for share, study in ranked:
            wanted = study.due(is_major=share > _MAJOR)[:_MOST_AT_ONCE]
            due += [(study, config) for config in wanted]
            hope = share * _next_gain(study.gains(), usual_gain)
            rivals = list(islice((c for c in study.rivals() if c not in wanted), _MOST_AT_ONCE))
            prospect += hope / (1 - _FADING) if rivals else 0.0
            for turn, config in enumerate(rivals[: _MOST_AT_ONCE - len(wanted)]):
                hopeful.append((hope * _FADING**turn, (study, config)))
        count = _ROUND
        if prospect < WORTHWHILE:
            left = _FIRST_SECONDS - sum(self.trials.spent[study.task] for study in self.studies)
            count = min(len(due) + (int(left / each) if left > _FIRST_SECONDS / 4 else 0), count)
        hopeful.sort(key=lambda pair: -pair[0])
        return [*due, *(trial for _, trial in hopeful)][:count]
