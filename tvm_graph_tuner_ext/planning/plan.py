"""The tuner's answer as plain data: a kernel and a layout for every op, and the transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from ..core.targets import kind_of
from ..graph.graph import Type
from ..graph.layouts import Transform
from ..graph.ops.dynamic import PROGRAM_ONLY
from ..graph.sizes import symbols_in
from ..kernels.spec import Cpu
from ..rewrites import REVISION
from .parts import TOLERANCES, Check, Conversion, Layer, SearchResult, Timing
from .problem import Option

AnyPlan = TypeVar("AnyPlan", bound="PlanRecord")
FOR_GPU = "a plan for a GPU, which has no library; build it with Plan.load(path).build(mod, params)"


@dataclass(frozen=True)
class PlanRecord:
    """What plan.json holds. Costs are seconds.

    `optimal` says that no other choice among the candidates cost less, at the solver's prices.
    """

    fingerprint: str
    ir: str
    target: str
    cpu: Cpu
    opt_out_ops: tuple[str, ...]
    inputs: Mapping[str, Type]
    layers: tuple[Layer, ...]
    conversions: tuple[Conversion, ...]
    cost: float
    lower_bound: float
    optimal: bool
    method: str
    notes: tuple[str, ...] = ()
    timing: Timing | None = None
    # The untuned model won the final check, so it is what `apply` and `build` give.
    untuned: bool = False
    # Made by DPTuner or PBQPTuner, on the graph as TVM's own first passes leave it.
    drop_in: bool = False
    spent: Mapping[str, float] = field(default_factory=dict)  # seconds of tuning, by activity
    outputs: tuple[str, ...] = ()  # their names, if the model gives any
    # The least and the greatest value of each input that serves as an index.
    index_ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    tvm_version: str = ""
    revision: int = REVISION  # of how models were read when the plan was made
    check: Check | None = None
    tolerances: Mapping[str, float] = field(default_factory=TOLERANCES.copy)
    fallback: str = ""  # why the untuned model is delivered
    tolerance: float | None = None  # the user's bound on the outputs' error, if one was given
    # What the library beside it needs: the architecture, then instruction sets as Linux lists them.
    instructions: tuple[str, ...] = ()
    library_digest: str = ""
    model_digest: str = ""  # of the nodes and weights of the ONNX file that it was built from
    has_narrow_weights: bool = False  # whether some stay in fewer bits than they are computed in
    search: SearchResult | None = None
    model_name: str = ""  # of the ONNX file, without its folder

    @property
    def usual(self) -> dict[str, tuple[int, ...]]:
        """The values that each open size was tuned for. The inputs' come first."""
        inner = [(layer.shape, layer.workload) for layer in self.layers if self.needs_program]
        return self.chosen_usual | {symbol.name: symbol.usual for symbol in symbols_in(inner)}

    @property
    def chosen_usual(self) -> dict[str, tuple[int, ...]]:
        """As `usual`, for the sizes that the caller chooses."""
        return {symbol.name: symbol.usual for symbol in symbols_in(self.inputs)}

    @cached_property
    def needs_program(self) -> bool:
        """Whether it has a layer that no TVM module can hold."""
        return any(layer.op in PROGRAM_ONLY for layer in self.layers)

    @property
    def is_dynamic(self) -> bool:
        """Whether plain loops run the ops that have no kernel. Otherwise TVM compiles those."""
        return self.needs_program or bool(self.chosen_usual)

    @property
    def is_for_gpu(self) -> bool:
        return kind_of(self.target) == "cuda"

    @property
    def transforms(self) -> list[Transform]:
        """Every activation transform that the built module runs."""
        return [conversion.transform for conversion in self.conversions]

    @property
    def rounded(self) -> list[int]:
        """The layers that run in bfloat16."""
        kept = [] if self.untuned else self.layers
        return [i for i, layer in enumerate(kept) if layer.precision == "bfloat16"]

    @property
    def kernel_seconds(self) -> float:
        return sum(layer.kernel.seconds for layer in self.layers if layer.kernel)

    @property
    def default_seconds(self) -> float:
        """The time of the ops that have no kernel. With the other two it makes up `cost`."""
        return sum(layer.seconds for layer in self.layers)

    @property
    def transform_seconds(self) -> float:
        return sum(conversion.seconds for conversion in self.conversions)

    @property
    def is_estimate(self) -> bool:
        """Whether so much of `cost` was never timed that it only ranks plans, and is no time."""
        kernels = [layer.kernel for layer in self.layers if layer.kernel]
        untimed = sum(kernel.seconds for kernel in kernels if kernel.source == "default")
        return untimed > 0.1 * self.cost or (not kernels and not self.timing and not self.drop_in)

    @property
    def choice(self) -> list[Option]:
        """What was chosen for each op of the network."""
        return [layer.option for layer in self.layers]

    def noting(self: AnyPlan, *notes: str) -> AnyPlan:
        """A copy whose notes end with these."""
        earlier = (note for note in self.notes if note not in notes)
        return replace(self, notes=(*earlier, *notes))
