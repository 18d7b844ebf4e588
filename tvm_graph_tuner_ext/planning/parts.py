"""What a plan is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..graph.layouts import Shape, Transform
from ..graph.workloads import BatchedProduct, Weighted, Workload
from ..kernels.families import is_bfloat16, rounds_to_float16
from ..kernels.spec import Candidate
from .network import Network
from .problem import Option, chosen_groups, conversions

Prices = Mapping[Transform, tuple[float, str]]

# How far an output may be from the reference's, as a share of its scale, by the model's coarsest
# number type.
TOLERANCES = {
    "float64": 1e-5,
    "float32": 1e-3,
    "float16": 2e-2,
    "bfloat16": 5e-2,
    "integer": 0.0,
    "quantized": 0.1,
    "quantized_bulk": 0.01,  # for all but that share of a quantized model's output
    "quantized_steps": 1.0,  # for each quantized layer, on the reference's own layer inputs
    "tipped": 0.01,  # the share of an integer output that rounded floats may change
}


@dataclass(frozen=True)
class Layer:
    """One op of the data path."""

    op: str
    name: str  # from the model, if it gives one
    inputs: tuple[int, ...]  # the layers that it reads
    shape: Shape | None  # of its first result; NCHW if that has a layout
    layout: str | None  # of its first result
    placed: bool = False  # whether the layout was the solver's to choose
    workload: Workload | None = None
    kernel: Candidate | None = None
    fastest: Candidate | None = None  # the kernel that would win if transforms were free
    seconds: float = 0.0  # predicted, of TVM's default schedule for it or its template's epilogue
    fused_into: int | None = None  # the layer in whose kernel of ours it runs

    @property
    def is_product(self) -> bool:
        """Whether it is a conv, a product of matrices or an attention that a kernel can run."""
        return isinstance(self.workload, Weighted | BatchedProduct)

    @property
    def precision(self) -> str:
        """The number type of its kernel's operands; empty if it has no kernel."""
        if not (self.kernel and self.workload):
            return ""
        if is_bfloat16(self.kernel.config):
            return "bfloat16"
        if rounds_to_float16(self.workload, self.kernel.config):
            return "float16"
        return self.workload.dtypes[1 if self.workload.op == "lookup" else 0]

    @property
    def option(self) -> Option:
        if self.kernel and not self.workload:
            return Option()  # its weight is data, which only TVM's own build can pack
        return Option(self.layout if self.placed else None, self.kernel)


@dataclass(frozen=True)
class Conversion:
    """One transform that the built module runs."""

    transform: Transform
    seconds: float
    source: str  # "measured", "predicted", "given", or "default" (TVM's choice, not priced)
    producer: int | None = None  # a layer; None for a graph input
    readers: tuple[int, ...] = ()  # layers; len(plan.layers) stands for the graph's outputs


@dataclass(frozen=True)
class Timing:
    """Seconds for the whole model, measured in turns."""

    machine: str
    untuned: float | None  # None if it was not the baseline, or TVM could not build it
    tuned: float | None  # None if it was wrong
    reference: float | None = None  # ONNX Runtime's, if that was the baseline
    reference_name: str = ""  # with its version
    sizes: Mapping[str, int] = field(default_factory=dict)  # the values of any open ones

    @property
    def baseline(self) -> tuple[str, float | None]:
        """What the tuned model was timed beside, and its seconds unless it failed."""
        name = self.reference_name
        return (name, self.reference) if name else ("untuned", self.untuned)


@dataclass(frozen=True)
class SearchResult:
    """What the search did for a plan."""

    trials: int
    seconds: float
    is_done: bool  # whether it ended by itself, and not at the budget
    # The share of the predicted plan's time that it saved, measured in turns. It is 0 if that plan
    # was kept, and None if the two could not be compared.
    gain: float | None = 0.0


@dataclass(frozen=True)
class Check:
    """How the library compared with a reference, within the plan's tolerances."""

    reference: str = ""  # empty if nothing was checked
    error: float | None = None  # the largest, as a share of its output's scale
    number_type: str = ""  # whose tolerance held
    inputs: str = ""  # "given" or "made-up"
    tipped: int = 0  # values of integer outputs that differ at near-ties
    layers: int = 0  # quantized tensors that were checked one by one
    steps: int = 0  # the most that one of them is off by
    remark: str = ""  # why nothing was checked, or not more
    allowed: float | None = None  # the bound on `error`, where it was not the number type's
    made_up_sets: int = 0  # of inputs, besides any given ones
    sizes: int = 0  # distinct shapes of the inputs, if there were several
    unexercised: tuple[str, ...] = ()  # outputs and branches that no set put to the test
    apart: int = 0  # tensors that were checked one by one, since noise decides the outputs


def layers_of(
    net: Network, choice: Sequence[Option], candidates: Mapping[int, Sequence[Candidate]]
) -> tuple[Layer, ...]:
    anchors = {
        member: anchor
        for anchor, group in chosen_groups(net, choice).items()
        for member in group.members[1:]
    }
    layers = []
    for i, (op, option) in enumerate(zip(net.ops, choice)):
        result = op.node.outputs[0]
        sources = (net.producers.get(use.value) for use in op.uses)
        layer = Layer(
            op=op.node.op,
            name=op.node.name,
            inputs=tuple(dict.fromkeys(j for j in sources if j is not None)),
            shape=net.logical_shape(result) if op.written else net.graph.values[result].shape,
            layout=option.layout or op.written,
            placed=bool(option.layout),
            workload=op.workload,
            kernel=option.candidate,
            fastest=min(candidates.get(i, ()), key=lambda c: c.seconds, default=None),
            seconds=option.seconds,
            fused_into=anchors.get(i),
        )
        layers.append(layer)
    return tuple(layers)


def conversions_of(
    net: Network, choice: Sequence[Option], prices: Prices
) -> tuple[Conversion, ...]:
    """The transforms that stay as they were written, then those that the choice calls for."""
    runs = [(op.uses[0].value, op.transform, [i]) for i, op in enumerate(net.ops) if op.transform]
    runs += [(value, t, readers) for (value, t), readers in conversions(net, choice).items()]
    return tuple(
        Conversion(t, *prices[t], net.producers.get(value), tuple(dict.fromkeys(readers)))
        for value, t, readers in runs
    )
