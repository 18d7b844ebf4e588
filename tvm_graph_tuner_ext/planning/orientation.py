"""Which axis of each tensor is N, C, H and W, as the model is written.

Ops that name a layout settle it, and it spreads through ops that keep axes where they are. Any
answer is safe: an op whose tensors disagree with it stays as written.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from ..graph.graph import Graph, Node
from ..graph.layouts import PLAIN, block_of, is_layout
from ..graph.ops.spec import LayoutRule

LAYOUT_TRANSPOSES = {(0, 2, 3, 1): (PLAIN, "NHWC"), (0, 3, 1, 2): ("NHWC", PLAIN)}


def named_layouts(node: Node) -> tuple[str, str] | None:
    """The layouts of a node's first input and output, where the node itself says."""
    attrs = node.attrs
    if node.op == "transpose":
        return LAYOUT_TRANSPOSES.get(tuple(a + 4 * (a < 0) for a in attrs["axes"] or ()))
    src = attrs.get("src_layout") or attrs.get("data_layout") or attrs.get("layout")
    dst = attrs.get("dst_layout") or attrs.get("out_layout") or src
    known = isinstance(src, str) and isinstance(dst, str) and is_layout(src) and is_layout(dst)
    return (str(src), str(dst)) if known and node.inputs else None


def written_layouts(graph: Graph, rule_of: Callable[[Node], LayoutRule | None]) -> dict[int, str]:
    """The layout of every data tensor that has one: those with four axes, and blocked ones."""
    nodes = [node for node in graph.nodes if graph.is_data(node)]
    alike = defaultdict(list)
    for node in nodes:
        rule = rule_of(node)
        operands = node.inputs[rule.operands] if rule else node.inputs[: node.op == "nn.lrn"]
        for value in (*operands, *node.outputs[1:]) if operands else ():
            alike[value].append(node.outputs[0])
            alike[node.outputs[0]].append(value)

    layouts: dict[int, str] = {}

    def spread(seeds: Iterable[tuple[int, str]]) -> None:
        queue = deque(seeds)
        while queue:
            value, layout = queue.popleft()
            shape, _, is_data = graph.values[value]
            block = block_of(layout)
            if value in layouts or not is_data or not shape or 0 in shape:
                continue
            if len(shape) >= 4 and shape[4:] == ((block,) if block else ()):
                layouts[value] = layout
                queue.extend((other, layout) for other in alike[value])

    # A transpose only suggests a layout, so the ops that state one go first.
    for transposes in (False, True):
        seeds: list[tuple[int, str]] = []
        for node in nodes:
            if (node.op == "transpose") == transposes and (named := named_layouts(node)):
                seeds += zip((node.inputs[0], node.outputs[0]), named)
        spread(seeds)
    spread((value, PLAIN) for value in range(len(graph.values)))
    return layouts
