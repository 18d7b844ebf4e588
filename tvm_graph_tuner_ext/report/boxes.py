"""A plan as the graph that people see: a box per layer, with its element-wise followers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..core.errors import TunerError
from ..graph.roles import ELEMENTWISE, RULES
from ..planning.parts import Conversion, Layer
from ..planning.plan import PlanRecord

_PER_CHANNEL = ("nn.bias_add", "nn.batch_norm", "nn.prelu")


@dataclass(eq=False)
class Box:
    kind: str  # "input", "layer", "transform" or "output"
    inputs: list["Box"] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # the first, then those folded into it
    conversion: Conversion | None = None
    number: int = 0  # of a layer, from 1
    readers: list["Box"] = field(default_factory=list)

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
    home: dict[int | None, Box] = {None: start}
    drawn: dict[int, Box] = {}

    def add(box: Box, sources: list[Box]) -> Box:
        for source in sources:
            if source is not box and source not in box.inputs:
                box.inputs.append(source)
                source.readers.append(box)
        order[box] = None
        return box

    def box_of(producer: int | None) -> Box:
        if producer not in home:
            raise TunerError("the plan's layers are out of order; make the plan again")
        return home[producer]

    def converted(c: Conversion, source: Box) -> Box:
        if id(c) not in drawn:
            drawn[id(c)] = add(Box("transform", conversion=c), [source])
        return drawn[id(c)]

    for i, layer in enumerate(plan.layers):
        # A layout_transform that stays as written is both a layer and a conversion.
        own = next((c for c in feeding[i] if _is_itself(layer, c)), None)
        before = [c for c in feeding[i] if c is not own]
        direct = [j for j in layer.inputs if all(c.producer != j for c in before)]
        sources = [*map(box_of, direct), *(converted(c, box_of(c.producer)) for c in before)]
        sources = sources or [start]
        if layer.fused_into is not None and layer.fused_into in home:
            anchor: Box | None = home[layer.fused_into]
        else:
            anchor = _anchor(layer, sources, [home[j] for j in direct if uses[j] == 1])
        if own:
            home[i] = converted(own, sources[0])
        elif anchor:
            if any(source is not anchor for source in sources):
                del order[anchor]  # it now comes after its new inputs
            anchor.layers.append(layer)
            home[i] = add(anchor, sources)
        else:
            home[i] = add(Box("layer", layers=[layer]), sources)
    for conversion in feeding[end]:
        converted(conversion, box_of(conversion.producer))

    boxes = []
    for box in list(order):
        boxes.append(box)
        if box is not start and not box.readers:
            boxes.append(add(Box("output"), [box]))
    for number, box in enumerate((box for box in boxes if box.layers), 1):
        box.number = number
    return boxes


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
