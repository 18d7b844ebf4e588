"""Which values must be rounded as plain sums are, because a later op can blow an error up.

A Winograd conv's error follows the largest input near an output, and not that output's own terms.
So a result that should be exactly 0, a whole number or equal to its neighbour is not. That does no
harm until it is compared, truncated, divided by, or put under a root or a logarithm.
"""

import enum
import math
from collections import defaultdict

import numpy as np

from .graph import Graph, Node
from .margins import Margins
from .ops import OPS
from .ops.composites import CHOICE, NORM, TOP
from .ops.quantized import QUANTIZE
from .ops.spec import ELEMENTWISE

# The least distance from zero that guards a divisor, a root or a logarithm.
_SAFE_MARGIN = 0.1
_SAFE_MARGIN_OF_SQUARES = 0.99e-6  # the usual epsilon of a norm, as float32 holds it
_DEEPEST_CHOICE = 16  # ops between a test and the sides that it chooses among

_COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
_STEPPED = """
    floor ceil trunc round round_even sign floor_divide trunc_divide mod floor_mod
"""
_STEEP = ["tan", "asin", "acos", "acosh", "atanh", "atan2"]  # at places that no margin tells of
_SINGULAR_AT_ZERO = "sqrt", "rsqrt", "log", "log2", "log10"
_RANKINGS = TOP, "argmax", "argmin", "argsort", "topk"
_GLOBAL_MEANS = "nn.global_avg_pool2d", "mean"
# Smooth ops that a module may hold, and the op table lacks. Any other unknown op is fragile.
_SMOOTH = """
    squeeze expand_dims nn.batch_flatten flatten stack tile repeat reverse flip reshape_like
    slice_like nn.dropout nn.depth_to_space nn.space_to_depth nn.pixel_shuffle nn.mirror_pad
    nn.conv1d nn.conv3d nn.conv2d_transpose nn.batch_matmul nn.max_pool1d nn.avg_pool1d sort
"""


class Fragility(enum.IntEnum):
    NONE = 0
    LOCAL = 1  # a norm or a ranking of one pixel's values, which a mean over the plane guards
    FULL = 2


def fragile_values(graph: Graph) -> set[int]:
    """The values whose errors reach an op that blows them up, with nothing to guard it."""
    analysis = _Analysis(graph)
    found: dict[int, Fragility] = defaultdict(lambda: Fragility.NONE)
    for node in reversed(graph.nodes):
        later = max(found[value] for value in node.outputs)
        if later == Fragility.LOCAL and analysis.averages_a_plane(node):
            later = Fragility.NONE
        for place, value in enumerate(node.inputs):
            if graph.values[value].is_data:
                found[value] = max(found[value], later, analysis.of_operand(node, place))
    return {value for value, fragility in found.items() if fragility}


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.margins = Margins(graph)
        self.producers = {value: node for node in graph.nodes for value in node.outputs}

    def averages_a_plane(self, node: Node) -> bool:
        if node.op not in _GLOBAL_MEANS or not self.graph.has_shapes(node):
            return False
        before, after = map(self.graph.shape, (node.inputs[0], node.outputs[0]))
        return node.op != "mean" or (len(before) > 2 and math.prod(after) == math.prod(before[:2]))

    def of_operand(self, node: Node, place: int) -> Fragility:
        """What the node itself does to an error in that operand."""
        op = node.op
        value = node.inputs[place]
        if "float" not in self.graph.values[value].dtype:
            return Fragility.NONE
        if op in _RANKINGS or self._finds_an_extreme(node):
            return Fragility.LOCAL
        if op == NORM:
            is_guarded = node.attrs["epsilon"] >= _SAFE_MARGIN_OF_SQUARES
            return Fragility.NONE if is_guarded else Fragility.LOCAL
        if (op, place) == ("divide", 1) or op in _SINGULAR_AT_ZERO:
            return self._near_zero(op, value)
        if (op, place) == ("power", 0):
            exponent = self.margins.number(node.inputs[1])
            is_smooth = exponent is not None and exponent >= 1 and exponent % 1 == 0
            return Fragility.NONE if is_smooth else self._near_zero(op, value)
        return Fragility.FULL if self._is_abrupt(node, place) else Fragility.NONE

    def _finds_an_extreme(self, node: Node) -> bool:
        """The reader spells ArgMax as a test for the maximum."""
        sources = (self.producers.get(value) for value in node.inputs)
        return node.op == "equal" and any(x and x.op in ("max", "min") for x in sources)

    def _is_abrupt(self, node: Node, place: int) -> bool:
        op = node.op
        if op == CHOICE:
            return place < 2 and not self._sides_meet(node)
        if op == "cast":
            return "float" not in node.attrs["dtype"]
        if op in (*_COMPARISONS, *_STEPPED.split(), *_STEEP, QUANTIZE):
            return True
        return op not in OPS and op not in _SMOOTH.split()

    def _near_zero(self, op: str, value: int) -> Fragility:
        margin = self.margins.of(value)
        if margin is None:
            return Fragility.FULL
        if margin.size >= (_SAFE_MARGIN_OF_SQUARES if margin.is_square else _SAFE_MARGIN):
            return Fragility.NONE
        if op == "sqrt" and margin.is_square:
            return Fragility.NONE  # a length is off by no more than its parts are
        return Fragility.LOCAL if self._is_length(value) else Fragility.FULL

    def _is_length(self, value: int) -> bool:
        """Whether it is a sum or a mean of squares, perhaps under a root and a constant."""
        while node := self.producers.get(value):
            data = [x for x in node.inputs if self.graph.values[x].is_data]
            margin = self.margins.of(value)
            if node.op in ("sum", "mean"):
                return margin is not None and margin.is_square
            if len(data) != 1 or margin is None:
                break
            (value,) = data
        return False

    def _sides_meet(self, choice: Node) -> bool:
        """Whether both sides of a test against a number are equal there, as those of an ELU are."""
        a, b, *sides = choice.inputs
        tested = b
        threshold = self.margins.number(a)
        if threshold is None:
            tested = a
            threshold = self.margins.number(b)
        if threshold is None:
            return False
        crossings = [threshold]
        source = self.producers.get(tested)
        if source and source.op == "abs":
            tested = source.inputs[0]
            crossings = [threshold, -threshold]
        for crossing in crossings:
            known = {tested: np.array(crossing, "float64")}
            yes, no = (self._evaluate(side, known, _DEEPEST_CHOICE) for side in sides)
            if yes is None or no is None or not np.allclose(yes, no, 1e-4, 1e-7):
                return False
        return True

    def _evaluate(self, value: int, known: dict[int, np.ndarray], depth: int) -> np.ndarray | None:
        """An element-wise function of what is `known` and of constants, or else None."""
        if value in known:
            return known[value]
        if not self.graph.values[value].is_data:
            number = self.margins.number(value)
            return np.array(1.0 if number is None else number)  # a weight, such as a slope
        node = self.producers.get(value)
        spec = node and node.spec
        if not (depth and node and spec and spec.numpy and spec.role is ELEMENTWISE):
            return None
        operands = [self._evaluate(operand, known, depth - 1) for operand in node.inputs]
        arrays = [array for array in operands if array is not None]
        if len(arrays) < len(operands):
            return None
        (known[value],) = spec.evaluate(arrays, node.attrs, "float64")
        return known[value]
