"""What the tuner needs from a graph IR. The modules relay.backend and relax.backend provide it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np

from ..codegen.compiler import Compiler
from ..core.errors import WrongTVM
from ..core.files import PathLike
from ..graph.graph import Graph, Node
from ..graph.layouts import Transform
from ..graph.workloads import Workload
from ..kernels.provider import ArrayType
from ..kernels.spec import Candidate, Config, Cpu, Kernel
from ..planning.network import Network
from ..planning.plan import PlanRecord
from ..runtime.model import TimedCall
from .toolchain import TargetInfo, load_toolchain, required_ir

Params = Mapping[str, Any]


class Backend(Compiler, Protocol):
    """No call changes a module or params that it is given."""

    untuned_slowdown: float  # roughly, against tuned; it sets aside time for the final check

    # Reading and writing.

    def check_op_names(self, ops: Collection[Any]) -> tuple[str, ...]:
        """The Graph's names for a user's ops. An unknown one is an error."""

    def may_prepare(self, graph: Graph) -> bool:
        """Whether `prepare` may change the module of a graph from ONNX."""

    def prepare(self, module: Any) -> tuple[Any, list[str]]:
        """The module after the passes that clear the way, and a line for each that changed it."""

    def read(self, module: Any, params: Params | None) -> Graph: ...

    def compiler_view(
        self, module: Any, params: Params | None, info: TargetInfo, opt_out_ops: Collection[str]
    ) -> Network:
        """The network that the drop-in tuners plan on. Only Relay has them, and this."""

    def write(self, graph: Graph, info: TargetInfo) -> Any:
        """The module for any graph, a lowered one included (see codegen.lowering)."""

    def evaluate(self, node: Node, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]: ...

    def as_pass(self, rewrite: Callable[[Any], Any], name: str) -> Any:
        """A TVM module pass."""

    # Whole models.

    def bind(self, module: Any, params: Params | None) -> Any:
        """The module with its params as constants."""

    def build_untuned(self, module: Any, params: Params | None, info: TargetInfo) -> Any:
        """Compile as TVM does without this package."""

    def untuned_transforms(
        self, module: Any, params: Params | None, info: TargetInfo
    ) -> list[Transform]:
        """The activation transforms that `build_untuned` makes."""

    def start_library(
        self, path: PathLike, inputs: Mapping[str, np.ndarray]
    ) -> tuple[Callable[[], Any], list[np.ndarray]]:
        """A function that runs an exported model on `inputs`, and the flattened outputs."""

    def load_tracer(
        self, path: PathLike, inputs: Mapping[str, np.ndarray]
    ) -> Callable[[], list[TimedCall]]:
        """A function that runs an exported model once, and times each kernel in it."""

    # Single kernels. Only Relay has templates and records.

    def trial_signature(self, kernel: Kernel, info: TargetInfo) -> list[ArrayType]:
        """The types of a trial kernel's arguments, and then of its result."""

    def untimed_candidates(self, workload: Workload, info: TargetInfo) -> list[Candidate]:
        """The template that TVM gives a workload with no record. A GPU has one for each layout."""

    def launch_fault(self, workload: Workload, config: Config, info: TargetInfo) -> str | None:
        """Why a GPU could not run the template's config, if it could not."""

    def tuning_tasks(self, workload: Workload, info: TargetInfo) -> list[Any]:
        """An autotvm task for each template that can run the workload."""

    def template_proposals(
        self, workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
    ) -> list[Config]: ...

    def read_records(
        self, records: Any, info: TargetInfo, workloads: Iterable[Workload]
    ) -> dict[Workload, list[Candidate]]: ...

    def write_records(
        self, path: PathLike, entries: Iterable[tuple[Workload, Config, float]], info: TargetInfo
    ) -> None: ...


@cache
def load_backend() -> Backend:
    return cast(Backend, import_module(f"{__package__}.{load_toolchain().name}.backend"))


def require_autotvm(purpose: str) -> None:
    if required_ir() != "relay":
        raise WrongTVM(
            f"{purpose} autotvm's templates, which only TVM 0.19 has; in a new environment run "
            'pip install ".[relay]"'
        )


def require_ir(plan: PlanRecord) -> None:
    if plan.ir != (ir := required_ir()):
        raise WrongTVM(f"the plan is for {plan.ir}, but this TVM has {ir}; tune again here")


def target_of(plan: PlanRecord) -> TargetInfo:
    """The plan's target under the installed TVM, which must have the plan's IR."""
    require_ir(plan)
    return load_toolchain().target(plan.target)
