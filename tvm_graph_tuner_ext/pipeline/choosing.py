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
from ..measure.rivals import RunningProgram
from ..planning.network import Network
from ..planning.problem import LayoutProblem, Option
from ..search.pricing import Pricer
from ..search.refine import refine
from ..search.search import Candidates, Search
from ..solvers import Infeasible, SolverError
from .plan import Plan
from .request import Request

_TRANSFORM_SECONDS = 2.0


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
    """Solves a model's problem at the best prices that are known, and measures for better ones."""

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
        self.pricer = Pricer(request.transform_cost, device.info, cpu.threads, timer, device.board)
        self.search = Search(net, logged, device, cpu, request.winograd, measures=bool(budget))

    def timing_seconds(self, spent: float = 0.0) -> float:
        """How long to time the model beside its baseline, once some of the budget is spent."""
        budget = self._request.budget
        baseline_runs = 20 if self._request.beside_peer else 2 * load_backend().untuned_slowdown
        one_run = sum(study.seconds() for study in self.search.studies) if budget else 0.0
        wanted = min(0.25 * budget, 2 + (10 + baseline_runs) * one_run)
        return max(min(wanted, budget - spent), 0.3 * wanted)

    def improved(
        self, plan: Plan, program: RunningProgram | None, seconds: float, progress: Progress
    ) -> tuple[Plan, bool]:
        """The best plan after at most so many seconds, and whether the search ended by itself."""
        deadline = time.monotonic() + seconds
        for_transforms = min(0.1 * seconds, _TRANSFORM_SECONDS)

        def choose(candidates: Candidates) -> list[Option]:
            """A quick solution, which steers the search."""
            problem = LayoutProblem.of(self._net, candidates, self.search.cpu)
            self.pricer.calibrate(problem.transforms, time.monotonic() + for_transforms)
            return refine(problem, self.pricer, deadline=0, time_limit=2)[0].choice

        with solving(self._request.solver):
            last_trial = deadline - for_transforms
            is_done = self.search.run(plan.choice, program, last_trial, choose, progress)
        progress("Measuring transforms", for_transforms)
        deadline = min(deadline, time.monotonic() + for_transforms)
        return self._solved(self.search.candidates(), deadline), is_done

    def predicted(self) -> Plan:
        """The plan that the kernels' estimates give, which a search has to beat."""
        return self._solved(self.search.predictions(), deadline=0.0)

    def solve(self, in_bfloat16: Collection[int] | None = None) -> Plan:
        """The best plan. If `in_bfloat16` is given, only those ops may round their operands."""
        return self._solved(self.search.candidates(in_bfloat16), deadline=0.0)

    def _solved(self, candidates: Candidates, deadline: float) -> Plan:
        """Transforms that could matter to the plan are measured until the `deadline`."""
        cpu = self.search.cpu
        problem = LayoutProblem.of(self._net, candidates, cpu)
        with solving(self._request.solver):
            solved, prices = refine(problem, self.pricer, deadline, self._request.solver)
        plan = Plan.of(self._net, solved, problem.fastest, prices, self._info.text, cpu)
        return replace(plan, tolerance=self._request.tolerance)
