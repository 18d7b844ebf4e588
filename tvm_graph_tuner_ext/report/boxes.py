"""A plan as the graph that people see: a box per layer, with its element-wise followers."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..core.errors import TunerError
from ..graph.ops.dynamic import MEASURE, PROGRAM_ONLY
from ..graph.ops.open_sizes import ARANGE, SIZES, STRETCH
from ..graph.roles import ELEMENTWISE, RULES
from ..graph.sizes import most_usual
from ..planning.parts import Conversion, Layer
from ..planning.plan import PlanRecord

_PER_CHANNEL = ("nn.bias_add", "nn.batch_norm", "nn.prelu")
_NO_WORK = ("reshape", SIZES, STRETCH, MEASURE)
_FILLS = ("broadcast_to", ARANGE)
_FEW = 8  # elements, as many as a shape has


@dataclass(eq=False)
class Box:
    kind: str  # "input", "layer", "transform" or "output"
    inputs: list["Box"] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # the first, then those folded into it
    conversion: Conversion | None = None
    number: int = 0  # of a layer, from 1
    readers: list["Box"] = field(default_factory=list)
    undrawn: list[Layer] = field(default_factory=list)  # reshapes and scalar arithmetic after it

    @property
    def layout(self) -> str | None:
        """The layout of its result."""
        if self.conversion:
            return self.conversion.transform.dst
        return self.layers[-1].layout if self.layers else None


def boxes_of(plan: PlanRecord) -> list[Box]:
    """The boxes, each after those that it reads. One box stands for all the graph's inputs."""
    end = len(plan.layers)
    start = Box("input")
    feeding: dict[int, list[Conversion]] = defaultdict(list)
    for conversion in plan.conversions:
        for reader in conversion.readers:
            feeding[reader].append(conversion)
    uses = Counter(j for layer in plan.layers for j in layer.inputs)
    order = {start: None}  # an ordered set
    # The box that gives each layer's result. One that is not drawn has those that it reads.
    home: dict[int | None, list[Box]] = {None: [start]}
    drawn: dict[int, Box] = {}
    scalars: set[int] = set()

    def add(box: Box, sources: list[Box]) -> Box:
        for source in sources:
            if source is not box and source not in box.inputs:
                box.inputs.append(source)
                source.readers.append(box)
        order[box] = None
        return box

    def boxes_for(producer: int | None) -> list[Box]:
        if producer not in home:
            raise TunerError("the plan's layers are out of order; make the plan again")
        return home[producer]

    def converted(c: Conversion, sources: list[Box]) -> Box:
        if id(c) not in drawn:
            drawn[id(c)] = add(Box("transform", conversion=c), sources[:1] or [start])
        return drawn[id(c)]

    for i, layer in enumerate(plan.layers):
        # A layout_transform that stays as written is both a layer and a conversion.
        own = next((c for c in feeding[i] if _is_itself(layer, c)), None)
        before = [c for c in feeding[i] if c is not own]
        direct = [j for j in layer.inputs if all(c.producer != j for c in before)]
        sources = [box for j in direct if j not in scalars for box in boxes_for(j)]
        # An edge for a scale adds nothing if another input has been computed with that scale.
        implied = {b for box in sources for near in box.inputs for b in (near, *near.inputs)}
        sources += [b for j in direct if j in scalars for b in boxes_for(j) if b not in implied]
        sources += [converted(c, boxes_for(c.producer)) for c in before]
        sources = list(dict.fromkeys(sources))
        is_scalar = _is_scalar_work(layer, scalars)
        scalars.update([i] if is_scalar else [])
        if not own and (layer.op in _NO_WORK or (is_scalar and not layer.workload)):
            home[i] = sources
            (sources or [start])[0].undrawn.append(layer)
            continue
        sources = sources or [start]
        if layer.fused_into is not None and layer.fused_into in home:
            anchor: Box | None = home[layer.fused_into][0]
        else:
            anchor = _anchor(layer, sources, [b for j in direct if uses[j] == 1 for b in home[j]])
        if own:
            home[i] = [converted(own, sources)]
        elif anchor:
            if any(source is not anchor for source in sources):
                del order[anchor]  # it now comes after its new inputs
            anchor.layers.append(layer)
            home[i] = [add(anchor, sources)]
        else:
            home[i] = [add(Box("layer", layers=[layer]), sources)]
    for conversion in feeding[end]:
        converted(conversion, boxes_for(conversion.producer))

    boxes = []
    for box in list(order):
        boxes.append(box)
        if box is not start and not box.readers:
            boxes.append(add(Box("output"), [box]))
    for number, box in enumerate((box for box in boxes if box.layers), 1):
        box.number = number
    return boxes


def _is_scalar_work(layer: Layer, scalars: set[int]) -> bool:
    """Whether it gives a few numbers, such as a shape or a scale, or reads nothing but those."""
    if layer.fused_into is not None or layer.is_product or layer.op in (*PROGRAM_ONLY, "if"):
        return False
    if layer.shape is not None and most_usual(math.prod(layer.shape)) <= _FEW:
        return True
    return scalars.issuperset(layer.inputs) and (bool(layer.inputs) or layer.op in _FILLS)


def _is_itself(layer: Layer, conversion: Conversion) -> bool:
    return layer.op == "layout_transform" and conversion.transform.dst == layer.layout


def _anchor(layer: Layer, sources: list[Box], private: list[Box]) -> Box | None:
    """The box with which TVM would fuse an element-wise layer. Only it reads those in `private`."""
    if RULES.get(layer.op) is not ELEMENTWISE and layer.op not in _PER_CHANNEL:
        return None
    anchors = sources[:1] if len(set(sources)) == 1 else [b for b in private if not b.readers]
    result = layer.layout, layer.shape
    suitable = [b for b in anchors if b.layers and (b.layout, b.layers[-1].shape) == result]
    # Of the two convs before a residual add, the one at the end of the longer branch reads best.
    return min(suitable, key=_is_shortcut, default=None)


def _is_shortcut(box: Box) -> bool:
    return any(len(source.readers) > 1 for source in box.inputs)
