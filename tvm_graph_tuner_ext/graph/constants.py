"""Compile-time values, computed with numpy: TVM would compile a kernel for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import TunerError
from .graph import Graph, Node, Type

# How a backend runs one node that numpy has no counterpart for.
Evaluator = Callable[[Node, Sequence[np.ndarray]], Sequence[np.ndarray]]

_KEPT_BYTES = 256 << 20
# Relay ops that are outside the table, and common on weights.
_RESHAPES = {"expand_dims", "squeeze", "nn.batch_flatten", "copy"}


def parameter(name: str, value: Any, type_: Type) -> Callable[[], np.ndarray]:
    """The loader of a caller's parameter: an array, a TVM tensor or constant, or None."""
    value = value if hasattr(value, "shape") else getattr(value, "data", value)
    if value is not None and not hasattr(value, "shape"):
        value = np.asarray(value, type_[1])
    if value is not None and (given := (tuple(value.shape), str(value.dtype))) != type_:
        raise TunerError(f"the parameter {name!r} is {given}, but the model declares {type_}")

    def load() -> np.ndarray:
        if value is None:
            raise TunerError(f"the parameter {name!r} has no value; pass it in params")
        return value.numpy() if hasattr(value, "numpy") else np.asarray(value)

    return load


class Constants:
    """The arrays behind a graph's constant values, each computed when it is asked for."""

    def __init__(self, graph: Graph, evaluate: Evaluator) -> None:
        self._graph = graph
        self._evaluate = evaluate
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        self._arrays: dict[int, np.ndarray] = {}
        self._bytes = 0

    def __getitem__(self, wanted: int) -> np.ndarray:
        stack = [wanted]
        while stack:
            value = stack[-1]
            if value in self._arrays:
                stack.pop()
            elif value in self._graph.constants:
                self._keep(value, self._graph.constants[value]())
            elif missing := [v for v in self._producers[value].inputs if v not in self._arrays]:
                stack += missing
            else:
                node = self._producers[value]
                for output, array in zip(node.outputs, self._run(node)):
                    if output not in self._arrays:
                        self._keep(output, np.asarray(array))
        array = self._arrays[wanted]
        self._forget_oldest()
        return array

    def _keep(self, value: int, array: np.ndarray) -> None:
        self._bytes += array.nbytes
        self._arrays[value] = array

    def _forget_oldest(self) -> None:
        """Drop old arrays, or all the folded weights would be in memory beside the model's own."""
        while self._bytes > _KEPT_BYTES:
            self._bytes -= self._arrays.pop(next(iter(self._arrays))).nbytes

    def _run(self, node: Node) -> Sequence[np.ndarray]:
        args = [self._arrays[value] for value in node.inputs]
        if node.op in _RESHAPES:
            return [args[0].reshape(self._graph.shape(node.outputs[0]))]
        if (spec := node.spec) and spec.numpy:
            return spec.evaluate(args, node.attrs, self._graph.values[node.outputs[0]].dtype)
        return self._evaluate(node, args)
