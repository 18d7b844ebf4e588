"""A plan for a GPU: for each conv, one of TVM's templates from the user's log, and its layout."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..backends.backend import load_backend
from ..backends.reading import read_gpu_network
from ..backends.toolchain import TargetInfo
from ..core.errors import counted, warn
from ..graph.workloads import Conv, Workload
from ..kernels.families import rounds_more, rounds_to_float16
from ..kernels.spec import Candidate, Cpu
from ..measure.device import Device
from ..measure.jobs import Progress
from ..planning.network import Network
from ..planning.parts import Check
from ..planning.problem import LayoutProblem, Solved
from ..search.pricing import Pricer
from ..search.refine import refine
from ..verify.inputs import checked
from . import folders
from .choosing import solving
from .notes import plan_notes
from .plan import Plan
from .request import Request


def tuned_for_gpu(request: Request, device: Device, progress: Progress) -> Plan:
    """Kernels are never timed here. The budget goes to transforms, where the GPU is at hand."""
    if request.output:
        folders.prepare(request.output)
    progress("Reading the model", None)
    net, notes = read_gpu_network(request.read_model(), request.params, request.opt_out_ops)
    if request.inputs is not None:
        checked(request.inputs, net.graph.input_types(), {})
    budget = request.budget if device.runs_target else 0.0
    uses_store = device.runs_target and (budget or request.transform_cost is None)
    timer = device if uses_store else None
    pricer = Pricer(request.transform_cost, device.info, device.threads, timer, device.board)
    progress("Choosing among the log's kernels", None)
    allows_float16 = request.precision == "float16"
    chooser = GpuChooser(net, request.records, device.info, request.winograd, allows_float16)
    plan = chooser.solve(pricer, time.monotonic() + budget, request.solver).noting(*notes)
    _warn_of_gaps(plan)
    if request.output:
        folders.publish_plan(plan, request.output)
    return plan


@dataclass
class GpuChooser:
    net: Network
    records: Any
    info: TargetInfo
    winograd: bool = True
    allows_float16: bool = False  # whether a float32 conv may round its operands on tensor cores

    def __post_init__(self) -> None:
        ops = enumerate(self.net.ops)
        self._layers = {i: op.workload for i, op in ops if op.workload and op.workload.has_weight}
        workloads = set(self._layers.values())
        self._logged = load_backend().read_records(self.records, self.info, workloads)
        self._faulty: set[tuple[Workload, Candidate]] = set()

    def solve(self, pricer: Pricer, deadline: float = 0.0, solver: str = "auto") -> Plan:
        """Lowering is slow, so only chosen configs are checked. One that fails is left out."""
        while True:
            candidates = {i: row for i in self._layers if (row := self._candidates(i))}
            problem = LayoutProblem.of(self.net, candidates)
            pricer.calibrate(problem.transforms, deadline)
            with solving(solver):
                solved, prices = refine(problem, pricer, deadline, solver)
            faulty = set(self._faulty_in(solved))
            if not faulty:
                break
            self._faulty |= faulty
        cpu = Cpu(self.info.lanes, self.info.registers, threads=1)
        plan = Plan.of(self.net, solved, problem.fastest, prices, self.info.text, cpu)
        return replace(plan, check=Check(remark="no library was built")).noting(
            *plan_notes(self.net, plan, warn_of_gaps=False),
            *pricer.notes(plan.transforms),
            *self._precision_notes(),
        )

    def _candidates(self, op: int) -> list[Candidate]:
        """A conv with no record has a default in each layout, and so follows its neighbours."""
        workload = self._layers[op]
        row = [x for x in self._logged.get(workload, ()) if self._is_allowed(op, x)]
        if row or not isinstance(workload, Conv):
            return row
        defaults = load_backend().untimed_candidates(workload, self.info)
        return [default for default in defaults if self._is_allowed(op, default)]

    def _is_allowed(self, op: int, candidate: Candidate) -> bool:
        workload = self._layers[op]
        if (workload, candidate) in self._faulty:
            return False
        if rounds_to_float16(workload, candidate.config) and not self.allows_float16:
            return False
        return not rounds_more(candidate.config) or (self.winograd and op not in self.net.fragile)

    def _faulty_in(self, solved: Solved) -> Iterator[tuple[Workload, Candidate]]:
        chosen = ((w, solved.choice[i].candidate) for i, w in self._layers.items())
        for workload, candidate in dict.fromkeys(chosen):
            fault = candidate and load_backend().launch_fault(workload, candidate.config, self.info)
            if candidate and fault:
                if candidate.source == "record":
                    warn(f"the record '{candidate.config}' of {workload} is not used, as {fault}")
                yield workload, candidate

    def _precision_notes(self) -> list[str]:
        fastest = ((workload, row[0].config) for workload, row in self._logged.items())
        count = sum(rounds_to_float16(*pair) for pair in fastest)
        if self.allows_float16 or not count:
            return []
        return [
            f"the fastest record of {counted(count, 'float32 workload')} is on tensor cores, which "
            'round to float16, and is not used; precision="float16" allows that'
        ]


def _warn_of_gaps(plan: Plan) -> None:
    convs = (layer for layer in plan.layers if isinstance(layer.workload, Conv))
    untimed = {str(x.workload): x for x in convs if not x.kernel or x.kernel.source == "default"}
    if untimed:
        warn(
            f"no usable record for {'; '.join(untimed)}: a slow default schedule serves; tune all "
            "the tasks of extract_tasks"
        )
