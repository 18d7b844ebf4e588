"""The stage that makes a plan: it times kernels and transforms within the budget, and solves."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..backends.backend import load_backend
from ..core.errors import TunerError
from ..kernels.spec import Cpu
from ..measure.device import Device
from ..measure.jobs import Progress
from ..planning.network import Network
from ..planning.problem import LayoutProblem, Option
from ..search.pricing import Pricer
from ..search.refine import refine
from ..search.search import Candidates, Search
from ..solvers import Infeasible, SolverError
from .plan import Plan
from .request import Request


class InfeasiblePlan(TunerError, Infeasible):
    """Every plan needs a transform that is forbidden."""


@contextmanager
def solving(solver: str) -> Iterator[None]:
    """Turn a solver's errors into those that a user can act on."""
    try:
        yield
    except Infeasible as error:
        raise InfeasiblePlan(
            "the problem is infeasible: every plan needs a transform that transform_cost "
            "prices at inf; allow more of them"
        ) from error
    except SolverError as error:
        cause = f"solver {solver!r} cannot plan this model ({error})"
        raise TunerError(f'{cause}; use "auto"') from error


class Chooser:
    """The budget's clock starts once this has read the log and the store."""

    def __init__(self, request: Request, net: Network, device: Device, cpu: Cpu) -> None:
        self._request = request
        self._net = net
        self._info = device.info
        budget = request.budget
        logged = {}
        if request.records is not None:
            workloads = {op.workload for op in net.ops if op.workload and op.workload.has_weight}
            workloads = {workload for workload in workloads if not workload.symbols}
            logged = load_backend().read_records(request.records, device.info, workloads)
        # A cost model that the caller gives is not second-guessed by the store, unless we measure.
        uses_store = budget or (request.transform_cost is None and device.runs_target)
        timer = device if uses_store else None
        self._pricer = Pricer(request.transform_cost, device.info, cpu.threads, timer, device.board)
        self.search = Search(net, logged, device, cpu, request.winograd)

        self.started = time.monotonic()
        self.kept_seconds = self._seconds_for_timing()
        self._deadline = self.started + budget - self.kept_seconds
        # Room for the last trials to end, and for the transforms.
        self._margin = max(0.04 * budget, min(0.1 * budget, 1.5))
        searching = budget - self.kept_seconds - self._margin
        self._is_repeat = bool(budget) and self.search.has_had(searching)

    def _seconds_for_timing(self) -> float:
        """The part of the budget that is kept for timing the whole model."""
        if not self._request.budget:
            return 0.0
        baseline_runs = 20 if self._request.beside_peer else 2 * load_backend().untuned_slowdown
        one_run = sum(study.seconds() for study in self.search.studies)
        return min(0.25 * self._request.budget, 2 + (30 + baseline_runs) * one_run)

    def timing_seconds(self, measured: float) -> float:
        """How long to time the whole model for, after so many seconds of measuring."""
        if not self._request.budget:
            return 0.0
        left = self._request.budget - measured
        most = 1 if self._is_repeat else max(self.kept_seconds, 4)
        return min(max(0.95 * left, 0.3 * self.kept_seconds), most)

    def measure(self, progress: Progress) -> None:
        """Spend the budget on kernels, unless the store shows that an earlier run has."""
        if not self._request.budget:
            return
        if self._is_repeat:
            self.search.take_last_timings()
        else:
            last_start = self._deadline - self._margin
            with solving(self._request.solver):
                self.search.run(last_start, self._deadline, self._choose_so_far, progress)
        progress("Measuring transforms", min(self._deadline - time.monotonic(), self._margin))

    def _choose_so_far(self, candidates: Candidates) -> list[Option]:
        """A quick solution, which steers the search."""
        problem = LayoutProblem.of(self._net, candidates, self.search.cpu)
        now = time.monotonic()
        left = self._deadline - self._margin - now
        self._pricer.calibrate(problem.transforms, now + 0.05 * left)
        solved, _ = refine(problem, self._pricer, deadline=0, time_limit=2)
        return solved.choice

    def solve(self, in_bfloat16: Collection[int] | None = None) -> Plan:
        """The best plan. If `in_bfloat16` is given, only those ops may round their operands."""
        cpu = self.search.cpu
        problem = LayoutProblem.of(self._net, self.search.candidates(in_bfloat16), cpu)
        with solving(self._request.solver):
            solved, prices = refine(problem, self._pricer, self._deadline, self._request.solver)
        plan = Plan.of(self._net, solved, problem.fastest, prices, self._info.text, cpu)
        return replace(plan, tolerance=self._request.tolerance)
