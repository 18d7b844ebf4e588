"""The kernel search: trials go where the model spends its time, in the layouts that it uses."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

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
from ..measure.store import KernelTiming
from ..planning.layout_pairs import layouts_to_time
from ..planning.network import Network
from ..planning.problem import Option
from .study import Study

Candidates = dict[int, list[Candidate]]
Choose = Callable[[Candidates], Sequence[Option]]

_EXPLORING = 0.88  # of the time; the rest goes to the kernels that the plan takes
_LAST_TIMINGS = 3
_IN_TRIALS = 0.75  # of a search's time, at least; the rest goes to solving and starting up
_SURPLUS = 3  # times a task's share
_USUAL_TRIAL = 0.2  # seconds
_BATCH = 4  # kernels for each worker to compile at once, so that none waits long for another
_MINOR = 0.004  # of the model's time; a task with less waits for its turn to be timed at all
_ROUNDS = 12  # times that the plan is solved again, to steer the search


def _steps_of(task: Task) -> tuple[object, ...]:
    steps = sorted(step.op for step in task.epilogue)
    return task.workload, sum(kind in TENSORS for kind in task.epilogue_arguments), *steps


class Search:
    def __init__(
        self,
        net: Network,
        records: Mapping[Workload, Sequence[Candidate]],
        device: Device,
        cpu: Cpu,
        winograd: bool = True,
    ) -> None:
        self.cpu = cpu
        self._device = device
        self._info = device.info
        self._cutoff = 0.0
        self._fragile = net.fragile
        self._measures = False  # whether this run does, or repeats one that did
        self._last_trial = _USUAL_TRIAL  # seconds for each kernel of the latest batch
        weights = {op.uses[1].value for op in net.ops if op.workload and op.workload.has_weight}
        types = map(net.graph.static_type, weights)
        weight_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for shape, dtype in types)
        # Whether the model's weights are too many to stay in the last cache between runs.
        self._cold = weight_bytes > last_cache_bytes(device.machine) / 4
        # Every timing of each config; inf for one that failed.
        self._results: dict[Task, dict[Config, list[float]]] = defaultdict(dict)
        self._spent: dict[Task, float] = defaultdict(float)  # on trials, in earlier runs too
        pairs = layouts_to_time(net, cpu.lanes)
        tasks = {i: net.groups[i].task for i in pairs}
        # A reader of another release may have spelled the same epilogue in another order.
        own = set(tasks.values())
        alike = {_steps_of(task): task for task in tasks.values()}
        for timing in device.store.kernels:
            task, config = timing.kernel
            if timing.cold == self._cold or not task.workload.has_weight:
                task = task if task in own else alike.get(_steps_of(task), task)
                self._note(timing._replace(kernel=Kernel(task, config)))
        self._stored = dict(self._spent)  # by earlier runs
        studies: dict[Task, Study] = {}
        for i, task in tasks.items():
            if task not in studies:
                logged = records.get(task.workload, ())
                studies[task] = Study(task, cpu, False, self._results[task], logged)
            studies[task].winograd |= winograd and i not in net.fragile
            studies[task].ops.append(i)
            studies[task].pairs += [pair for pair in pairs[i] if pair not in studies[task].pairs]
        self.studies = list(studies.values())
        alike_tasks = defaultdict(list)
        for task in self._results:
            alike_tasks[task.workload].append(task)
        for task, study in studies.items():
            study.siblings = [self._results[t] for t in alike_tasks[task.workload] if t != task]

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
            found.update(dict.fromkeys(study.ops, self._row(study, pace)))
            if study.winograd and (fragile := self._fragile.intersection(study.ops)):
                row = self._row(replace(study, winograd=False), pace)
                found.update(dict.fromkeys(fragile, row))
        return {i: row for i, row in found.items() if row}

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

    def has_had(self, seconds: float) -> bool:
        """Whether the stored trials are those of a whole search of that length.

        One task's surplus from another model makes up for little of what the others lack.
        """
        if sum(self._stored.get(study.task, 0) for study in self.studies) < _IN_TRIALS * seconds:
            return False
        shares = {study.task: study.seconds() for study in self.studies}
        total = sum(shares.values())
        if any(not s.results and shares[s.task] > 5 * _MINOR * total for s in self.studies):
            return False
        level = _SURPLUS * seconds / total
        most = {task: max(level * share, 4 * _USUAL_TRIAL) for task, share in shares.items()}
        return (
            sum(min(self._stored.get(task, 0), most[task]) for task in most) >= _IN_TRIALS * seconds
        )

    def take_last_timings(self) -> None:
        """Reuse the timings that an earlier search took in its last step."""
        self._measures = True
        for study in self.studies:
            for best in study.measured()[:1]:
                times = study.results[best.config]
                study.fresh = [t / min(times) for t in times[1:][-_LAST_TIMINGS:]]

    def run(self, deadline: float, cutoff: float, choose: Choose, progress: Progress) -> None:
        """Start trials until `deadline`, and stop one that runs past `cutoff`.

        Stored trials count as time already spent, so a run that was cut off resumes.
        """
        self._measures = True
        self._cutoff = cutoff
        allowed = deadline - time.monotonic()
        try:
            progress("Timing kernels", allowed)
            self._steer(choose)
            least = _MINOR * sum(study.seconds() for study in self.studies)
            new = [study for study in self.studies if not study.results and study.seconds() > least]
            for study in new:  # begin where the estimates would put it
                study.pairs.sort(
                    key=[(c.in_layout, c.out_layout) for c in study.chosen].count, reverse=True
                )
            self._run_each([(study, study.next_trial()) for study in new], deadline)
            self._explore(
                _EXPLORING * allowed, deadline - (1 - _EXPLORING) * allowed, choose, progress
            )
            while time.monotonic() < deadline:
                self._steer(choose)
                due = [(study, config) for study in self.studies for config in study.unconfirmed()]
                if not due:
                    break
                self._run_each(due, deadline)
            self._time_again(deadline)
        finally:
            self._device.rest()

    def _time_again(self, deadline: float) -> None:
        """Timings that took no part in the choice, and so have no luck in them."""
        studies = sorted(self.studies, key=lambda study: -study.seconds())
        times: dict[Task, list[float]] = defaultdict(list)
        timed = [(s, c) for s in studies for c in s.chosen[:1] if c in s.results]
        for study, config in timed * _LAST_TIMINGS:
            if time.monotonic() < deadline:
                count = len(study.results[config])
                self._measure([Kernel(study.task, config)])
                times[study.task] += study.results[config][count:]
        for study, config in timed:
            if max(study.results[config]) < math.inf:
                study.fresh = [t / min(study.results[config]) for t in times[study.task]]

    def _explore(self, seconds: float, deadline: float, choose: Choose, progress: Progress) -> None:
        shares = {study.task: study.seconds() for study in self.studies}
        next_round = 0.0
        open_ = list(self.studies)

        def level(study: Study) -> float:
            queued = _USUAL_TRIAL * (len(study.queued) + 0.5)
            return (self._spent[study.task] + queued) / shares[study.task]

        while open_ and (now := time.monotonic()) < deadline:
            if now >= next_round:
                self._steer(choose)
                # Solving a very large graph again and again would eat the budget.
                next_round = now + max(seconds / _ROUNDS, 10 * (time.monotonic() - now))
            study = min(open_, key=level)
            if (left := seconds - self._credit(shares, level(study))) <= 0:
                break
            total = sum(shares.values())
            progress(f"Searching kernels, {total * 1e3:.2f} ms so far", min(left, deadline - now))
            if config := study.next_trial():
                timed = self._submit(study, config, deadline)
            elif not (timed := self._flush() if study.queued else []):
                open_.remove(study)
            shares.update({study.task: study.seconds() for study in timed})
        self._flush()

    def _credit(self, shares: Mapping[Task, float], level: float) -> float:
        """Seconds that count as spent. One task's surplus from another model starves no other."""
        spent = self._spent
        return sum(
            min(spent[task], max(level * share, spent[task] - self._stored.get(task, 0)))
            for task, share in shares.items()
        )

    def _steer(self, choose: Choose) -> None:
        choice = choose(self.candidates())
        for study in self.studies:
            kernels = (choice[i].candidate for i in study.ops)
            study.chosen = list(dict.fromkeys(kernel.config for kernel in kernels if kernel))

    def _run_each(self, trials: Sequence[tuple[Study, Config | None]], deadline: float) -> None:
        for study, config in sorted(trials, key=lambda trial: -trial[0].seconds()):
            if config and time.monotonic() < deadline:
                self._submit(study, config, deadline)
        self._flush()

    def _submit(self, study: Study, config: Config, deadline: float) -> list[Study]:
        """Time a config now, or with the next batch if it needs compiling. Gives what was timed."""
        if config in study.results:
            self._measure([Kernel(study.task, config)])
            return [study]
        study.queued.append(config)
        count = sum(len(s.queued) for s in self.studies)
        width = self._device.width
        is_late = time.monotonic() + count * self._last_trial >= deadline
        return self._flush() if count >= (width if is_late else _BATCH * width) else []

    def _flush(self) -> list[Study]:
        studies = [study for study in self.studies if study.queued]
        if studies:
            started = time.monotonic()
            kernels = [Kernel(s.task, c) for s in studies for c in s.queued]
            self._measure(kernels)
            self._last_trial = (time.monotonic() - started) / len(kernels)
        for study in studies:
            study.queued.clear()
        return studies

    def _measure(self, kernels: Sequence[Kernel]) -> None:
        results = ((task, self._results[task].values()) for task, _ in kernels)
        best = {task: min(map(min, times), default=math.inf) for task, times in results}
        for timing in self._device.time_kernels(kernels, self._cold, self._cutoff, best):
            self._note(timing)

    def _note(self, timing: KernelTiming) -> None:
        task, config = timing.kernel
        self._results[task].setdefault(config, []).append(timing.seconds)
        self._spent[task] += timing.spent
