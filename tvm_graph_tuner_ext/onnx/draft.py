"""The builder of a graph that is read from ONNX.

It works constants out at once, so that shapes computed from shapes are known while reading.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.builder import GraphBuilder, Tensor
from ..graph.constants import Constants
from ..graph.graph import Graph
from ..graph.ops import OPS
from ..graph.ops.spec import TensorType
from .fallback import Fallback


class Unsupported(Exception):
    """The node cannot be read. The message says why, and `cure` what to do."""

    def __init__(self, reason: str, cure: str = "export the model without it") -> None:
        super().__init__(reason)
        self.cure = cure


class NotStatic(Unsupported):
    """What decides a shape is known only when the model runs."""

    def __init__(self, reason: str = "a shape or an axis depends on the data") -> None:
        super().__init__(reason, "make it a constant")


class Draft(GraphBuilder):
    def __init__(self, fallback: Fallback) -> None:
        super().__init__(Graph())
        self.fallback = fallback

    def tensor(self, value: int) -> Tensor:
        shape, dtype = self.graph.static_type(value)
        if 0 in shape:  # TVM's loops and buffers do not all take an empty tensor
            return self.constant(np.zeros(shape, dtype))
        return super().tensor(value)

    def evaluate(self, x: Tensor) -> np.ndarray:
        if not x.is_constant:
            raise NotStatic
        return Constants(self.graph, self.fallback.evaluate)[x.value]

    def apply(self, op: str, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        if (shape := _as_reshape(op, inputs, attrs)) is not None:
            return [inputs[0].reshape(*shape)]
        spec = OPS[op]
        arrays = [x.array for x in inputs if x.array is not None]
        if not (spec.numpy and spec.shape and len(arrays) == len(inputs)):
            return super().apply(op, *inputs, **attrs)
        attrs = {**spec.attrs, **attrs}
        types = spec.shape([TensorType(x.shape, x.dtype) for x in inputs], attrs)
        dtype = (types[0] if isinstance(types, list) else types).dtype
        return list(map(self.constant, spec.evaluate(arrays, attrs, dtype)))


def _as_reshape(op: str, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Sequence[int] | None:
    """The shape of the result, if the op leaves every element where it is."""
    if op == "broadcast_to" and math.prod(attrs["shape"]) == inputs[0].size:
        return list(attrs["shape"])
    if op == "transpose":
        shape = inputs[0].shape
        long = [axis for axis in attrs["axes"] if shape[axis] != 1]
        if long == sorted(long):
            return [shape[axis] for axis in attrs["axes"]]
    return None


def integers(given: Tensor | Sequence[int] | int) -> list[int]:
    """The numbers in a constant input, or in the attribute that it was in older opsets."""
    return [int(n) for n in np.ravel(given.known() if isinstance(given, Tensor) else given)]
