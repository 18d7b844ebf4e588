"""The kernel search: trials go where the model spends its time, in the layouts that it uses."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..backend import load_backend
from ..kernels.spec import Candidate, Config, Cpu, Kernel, Task, Workload
from ..planning.fusion import fuse
from ..planning.network import Network
from ..planning.problem import Option
from ..planning.useful import useful_pairs
from ..toolchain import TargetInfo
from .kernels import KernelTimer, last_cache_bytes
from .study import Study
from .worker import Worker

Progress = Callable[[str, float | None], None]
Candidates = dict[int, list[Candidate]]

_ROUNDS = 12  # times that the plan is solved again, to steer the search


class Search:
    def __init__(
        self,
        net: Network,
        records: Mapping[Workload, Sequence[Candidate]],
        info: TargetInfo,
        cpu: Cpu,
        worker: Worker,
        winograd: bool = True,
    ) -> None:
        self._info, self._searched = info, False
        workloads = [op.workload for op in net.ops if op.workload and op.workload.has_weight]
        weight_bytes = sum(4 * math.prod(workload.weight_shape) for workload in workloads)
        self._timer = KernelTimer(info, cpu.threads, worker, weight_bytes > last_cache_bytes() / 2)
        self._fresh: dict[Task, float] = {}  # seconds spent in this run
        pairs = useful_pairs(net, cpu.lanes)
        studies: dict[Task, Study] = {}
        for i, (task, *_) in sorted(fuse(net, list(pairs)).items()):
            if task not in studies:
                known = self._timer.results[task], records.get(task.workload, ())
                studies[task] = Study(task, cpu, winograd, *known)
            studies[task].ops.append(i)
            studies[task].pairs += [pair for pair in pairs[i] if pair not in studies[task].pairs]
        self.studies = list(studies.values())

    def candidates(self) -> Candidates:
        """Each op's candidates so far. An op with none runs as TVM's own op."""
        return {i: row for study in self.studies if (row := self._row(study)) for i in study.ops}

    def _row(self, study: Study) -> list[Candidate]:
        if not self._searched:
            # With no measuring, nothing puts the log and the store on one scale.
            if known := list(study.records) or study.candidates():
                return known
            untimed = load_backend().untimed_candidates(study.task.workload, self._info)
            return study.defaults() if untimed is None else untimed
        return (
            study.candidates()
            or study.defaults()
            or load_backend().untimed_candidates(study.task.workload, self._info)
            or []
        )

    def log_entries(self) -> Iterator[tuple[Workload, Config, float]]:
        """The best timing of each template config, measured here or else taken from the log."""
        seconds = {(s.task.workload, r.config): r.seconds for s in self.studies for r in s.records}
        for study in self.studies:
            seconds.update({(study.task.workload, c.config): c.seconds for c in study.measured()})
        return ((*key, time) for key, time in seconds.items() if key[1].is_template)

    def run(
        self,
        deadline: float,
        cutoff: float,
        choose: Callable[[Candidates], Sequence[Option]],
        progress: Progress,
    ) -> None:
        """Start trials until `deadline`, and stop one that runs past `cutoff`.

        Stored trials count as time already spent, so a run that was cut off resumes.
        """
        self._searched = True
        allowed = deadline - time.monotonic()
        # The last part of the time goes to the kernels that the plan takes on trust.
        exploring = 0.94 * allowed
        next_round, done = 0.0, set[Task]()
        for study in sorted(self.studies, key=Study.seconds, reverse=True):
            if not study.results and time.monotonic() < deadline:
                progress("Timing kernels", cutoff - time.monotonic())
                self._trial(study, study.next_trial(), cutoff)
        shares = {study.task: study.seconds() for study in self.studies}
        while (now := time.monotonic()) < deadline - allowed + exploring:
            if now >= next_round:
                self._steer(choose)
                # Solving a very large graph again and again would eat the budget.
                next_round = now + max(allowed / _ROUNDS, 10 * (time.monotonic() - now))
            open_ = [study for study in self.studies if study.task not in done]
            if not open_:
                break
            study = min(open_, key=lambda s: self._timer.spent[s.task] / shares[s.task])
            left = exploring - self._credit(
                shares, self._timer.spent[study.task] / shares[study.task]
            )
            if left <= 0:
                break
            total = sum(shares.values())
            progress(f"Searching kernels, {total * 1e3:.2f} ms so far", min(left, deadline - now))
            if not self._trial(study, study.next_trial(), cutoff):
                done.add(study.task)
            shares[study.task] = study.seconds()
        self._confirm(deadline, cutoff, choose)

    def _credit(self, shares: Mapping[Task, float], level: float) -> float:
        """Seconds that count as spent. One task's surplus from another model starves no other."""
        return sum(
            min(self._timer.spent[task], max(level * share, self._fresh.get(task, 0)))
            for task, share in shares.items()
        )

    def _confirm(
        self, deadline: float, cutoff: float, choose: Callable[[Candidates], Sequence[Option]]
    ) -> None:
        while time.monotonic() < deadline:
            self._steer(choose)
            studies = sorted(self.studies, key=Study.seconds, reverse=True)
            due = [(study, config) for study in studies for config in study.unconfirmed()]
            if not due:
                return
            for study, config in due:
                if time.monotonic() < deadline:
                    self._trial(study, config, cutoff)

    def _steer(self, choose: Callable[[Candidates], Sequence[Option]]) -> None:
        choice = choose(self.candidates())
        for study in self.studies:
            kernels = (choice[i].candidate for i in study.ops)
            study.chosen = list(dict.fromkeys(kernel.config for kernel in kernels if kernel))

    def _trial(self, study: Study, config: Config | None, cutoff: float) -> bool:
        if config is not None:
            started = time.monotonic()
            self._timer.measure(Kernel(study.task, config), cutoff)
            self._fresh[study.task] = self._fresh.get(study.task, 0) + time.monotonic() - started
        return config is not None
