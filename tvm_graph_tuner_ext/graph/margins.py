"""How far each value of a graph is known to stay above zero, whatever its inputs are."""

import math
from typing import NamedTuple

import numpy as np

from .graph import Graph, Node

# They give some of their first operand's elements, or means or sums of them.
_KEEP_MARGIN = """
    reshape transpose broadcast_to strided_slice split take copy layout_transform squeeze
    expand_dims nn.batch_flatten sum mean max min cumsum nn.max_pool2d nn.avg_pool2d
    nn.global_avg_pool2d nn.global_max_pool2d nn.adaptive_avg_pool2d nn.adaptive_max_pool2d
    graph_tuner.stretch
"""
_POSITIVE = "exp", "sigmoid", "nn.softmax", "cosh"
_NEVER_NEGATIVE = "abs", "nn.relu"


class Margin(NamedTuple):
    """How far from zero a value stays that is never negative."""

    # How far it is from zero. It is infinite where an error in an operand only scales the value.
    size: float = 0.0
    # Whether it is made of squares, so that an error at zero enters it squared.
    is_square: bool = False


class Margins:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._found: dict[int, Margin | None] = {}
        for node in graph.nodes:
            margin = self._of_node(node) if node.inputs else None
            self._found.update(dict.fromkeys(node.outputs, margin))

    def of(self, value: int) -> Margin | None:
        """The value's margin, or None if it may be negative."""
        number = self.number(value)
        if number is None:
            return self._found.get(value)
        return Margin(number) if number >= 0 else None

    def number(self, value: int) -> float | None:
        """The value of a constant with one element. A plan does not see larger ones."""
        shape = self._graph.values[value].shape
        if value not in self._graph.constants or shape is None or math.prod(shape) != 1:
            return None
        if not shape:
            return self._graph.number(value)
        return float(np.ravel(self._graph.constants[value]())[0])

    def _of_node(self, node: Node) -> Margin | None:
        op = node.op
        first = node.inputs[0]
        if op in _POSITIVE:
            return Margin(math.inf)
        if op in _NEVER_NEGATIVE:
            return self.of(first) or Margin()
        if op in _KEEP_MARGIN.split() or (op == "cast" and "float" in node.attrs["dtype"]):
            return self.of(first)
        if op == "sqrt":
            return self._root(self.of(first) or Margin())
        if op == "clip":
            return self._at_least(node.attrs["a_min"], self.of(first))
        if len(node.inputs) != 2:
            return None
        if op == "multiply" and first == node.inputs[1]:
            return Margin((self.of(first) or Margin()).size ** 2, is_square=True)
        if op == "power" and (self.number(node.inputs[1]) or 1) % 2 == 0:
            return Margin(is_square=True)
        return self._of_pair(op, *sorted(node.inputs, key=lambda v: self.number(v) is not None))

    def _of_pair(self, op: str, a: int, b: int) -> Margin | None:
        """If either is a number, `b` is."""
        margin = self.of(a)
        other = self.of(b)
        number = self.number(b)
        if op == "maximum" and number is not None:
            return self._at_least(number, margin)
        if margin is None or other is None:
            return None
        is_square = margin.is_square and (other.is_square or number is not None)
        if op == "add":
            return Margin(margin.size + other.size, is_square)
        if op == "multiply":
            return Margin(margin.size * other.size if margin.size and other.size else 0, is_square)
        if op == "minimum":
            return Margin(min(margin.size, other.size), is_square)
        return None

    @staticmethod
    def _at_least(least: float, margin: Margin | None) -> Margin | None:
        if margin is None:
            return Margin(least) if least >= 0 else None
        return margin._replace(size=max(margin.size, least))

    @staticmethod
    def _root(margin: Margin) -> Margin:
        """The root of squares and a constant is as flat at zero as they are."""
        return margin if margin.is_square and margin.size else Margin(math.sqrt(margin.size))
