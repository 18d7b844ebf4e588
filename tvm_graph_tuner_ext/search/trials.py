"""Running trials: inside the running Program where it calls the kernel, and otherwise alone."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ..core.errors import warn
from ..graph.epilogues import Task
from ..kernels.spec import Config, Kernel
from ..measure.device import Device
from ..measure.rivals import RunningProgram
from ..measure.store import KernelTiming
from ..measure.worker import TrialFailed
from .study import Standing, Standings, Study

Trial = tuple[Study, Config]


class Trials:
    """Keeps each task's results, and adds every new timing to the store.

    A rival's seconds are those that the running kernel has in the results, times the ratio of the
    two in the same rounds. So a task's timings stay on one scale while the machine's speed drifts.
    """

    def __init__(self, device: Device, is_cold: bool) -> None:
        self.results: dict[Task, Standings] = defaultdict(dict)
        self.spent: dict[Task, float] = defaultdict(float)  # seconds, in earlier runs too
        self.count = 0  # of the trials in this run
        self._device = device
        self._is_cold = is_cold
        self._program: RunningProgram | None = None
        self._studies: Sequence[Study] = ()

    def note(self, timing: KernelTiming) -> None:
        task, config = timing.kernel
        self.spent[task] += timing.spent
        results = self.results[task]
        results[config] = results.get(config, Standing(math.inf, 0)).after(timing)

    def _store(
        self, kernel: Kernel, seconds: float, spent: float, error: str | None = None
    ) -> None:
        timing = KernelTiming(kernel, self._is_cold, seconds, spent, in_turns=True)
        self._device.store.add_kernel(timing, error)
        self.note(timing)

    def enter(
        self,
        program: RunningProgram,
        studies: Sequence[Study],
        configs: Mapping[int, Config],
        deadline: float,
    ) -> None:
        """Time the Program's own kernels, which are the `configs` of its ops."""
        self._program = program
        self._studies = studies
        called = []
        for study in studies:
            counts = Counter(configs[i] for i in study.ops if i in configs)
            kernels = (Kernel(study.task, config) for config, _ in counts.most_common())
            called.append(list(filter(program.calls, kernels)))
        if not any(called):  # as in a library that runs on TVM's executor
            return
        try:
            own = program.race({k: [] for row in called for k in row}, deadline).own
        except TrialFailed as error:
            self._leave(error)
            return
        for study, row in zip(studies, called):
            ran = [kernel for kernel in row if kernel in own]
            if row:
                study.traced = sum(own[kernel].total for kernel in ran)
            if not ran:
                continue
            study.running = ran[0].config
            known = study.results.get(study.running)
            scale = known.seconds / own[ran[0]].each if known else 1.0
            for kernel in (kernel for kernel in ran if kernel.config not in study.results):
                self._store(kernel, scale * own[kernel].each, 0.0)

    def run(self, trials: Sequence[Trial], deadline: float) -> None:
        """A trial that has not begun by the `deadline` gets no result."""
        self.count += len(trials)
        rivals = defaultdict(list)
        for study, config in trials:
            if study.running:
                rivals[Kernel(study.task, study.running)].append(config)
        if rivals:
            self._race(rivals, deadline)
        alone = [Kernel(study.task, config) for study, config in trials if not study.running]
        best = {task: min(self.results[task].values(), default=[math.inf])[0] for task, _ in alone}
        for timing in self._device.time_kernels(alone, self._is_cold, deadline, best):
            self.note(timing)

    def _race(self, rivals: Mapping[Kernel, Sequence[Config]], deadline: float) -> None:
        assert self._program is not None
        started = time.monotonic()
        try:
            times = self._program.race(rivals, deadline)
        except TrialFailed as error:
            self._leave(error)
            return
        spent = (time.monotonic() - started) / sum(map(len, rivals.values()))
        scales = {task: self.results[task][config].seconds for task, config in rivals}
        for kernel, ratio in times.ratios.items():
            self._store(kernel, ratio * scales[kernel.task], spent)
        for kernel, reason in times.failures.items():
            self._store(kernel, math.inf, spent, reason)

    def _leave(self, error: TrialFailed) -> None:
        """A kernel that crashes takes the whole Program down. Alone, it fails only itself."""
        warn(f"kernels cannot be timed inside the model ({error}), so each is timed alone")
        for study in self._studies:
            study.running = None
