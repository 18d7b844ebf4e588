"""Which values the inputs that serve as indices may have."""

from .graph import Graph
from .ops.dynamic import BRANCHES, LOOP_END
from .ops.open_sizes import STRETCH
from .sizes import is_open

_KEEP_EVERY_VALUE = ("reshape", "transpose", "broadcast_to", "cast", STRETCH)


def index_ranges(graph: Graph) -> dict[str, tuple[int, int]]:
    """The least and the greatest value, for each input that a lookup reads whole in every run."""
    if not graph.output_names:
        return {}  # only a model from ONNX promises that a wrapped index is a negative one
    always = set(graph.outputs)
    lengths = dict[int, int]()

    def limit(value: int, length: int) -> None:
        if "int" in graph.values[value].dtype and not is_open(length):
            lengths[value] = min(length, lengths.get(value, length))

    for node in reversed(graph.nodes):
        if always.isdisjoint(node.outputs):
            continue
        if node.op == LOOP_END:  # there may be no step, so only the way to its start counts
            always.add(node.inputs[1])
        else:
            always.update(node.inputs[:1] if node.op in BRANCHES else node.inputs)
        if node.op in _KEEP_EVERY_VALUE and node.outputs[0] in lengths:
            limit(node.inputs[0], lengths[node.outputs[0]])
        elif node.op == "take" and node.attrs["mode"] == "wrap" and graph.has_shapes(node):
            limit(node.inputs[1], graph.shape(node.inputs[0])[node.attrs["axis"] or 0])
    return {n: (-lengths[v], lengths[v] - 1) for n, v in graph.inputs.items() if v in lengths}
