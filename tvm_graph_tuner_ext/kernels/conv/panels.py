"""The packed weights of a direct conv: a panel for the output channels of each register tile."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...graph.layouts import Shape
from ..emit.builder import Expr
from ..emit.dots import Dot
from ..packing import Packing


class Span(NamedTuple):
    """A panel's first output channel, and the first and last group whose inputs it reads."""

    channel: Expr
    first: Expr
    last: Expr


@dataclass(frozen=True)
class Panels(Packing):
    """A panel goes by steps of `unroll` input channels, then by taps, then by those channels."""

    weight_shape: Shape  # output channels, the input channels of a group, and taps
    groups: int
    width: int  # the output channels of a panel
    spans: tuple[Span, ...]
    unroll: int

    @property
    def shape(self) -> Shape:
        _, inputs, taps = self.weight_shape
        most_groups = max(span.last - span.first + 1 for span in self.spans)
        return len(self.spans), most_groups * inputs // self.unroll, taps, self.unroll, self.width

    @property
    def dtype(self) -> str:
        return "float32"

    def pack(self, weight: np.ndarray) -> np.ndarray:
        outputs, _, taps = self.weight_shape
        packed = np.zeros(self.shape, weight.dtype)
        weight = weight.reshape(outputs, -1, self.unroll, taps).transpose(1, 3, 2, 0)
        steps = len(weight)
        group_size = outputs // self.groups
        for panel, (base, first, last) in enumerate(self.spans):
            for i, group in enumerate(range(first, last + 1)):
                low = max(base, group * group_size)
                high = min(base + self.width, (group + 1) * group_size)
                part = packed[panel, i * steps : (i + 1) * steps]
                if low < high:
                    part[..., low - base : high - base] = weight[..., low:high]
        return packed


@dataclass(frozen=True)
class HalfPanels(Packing):
    """Panels of the bits of float16 numbers."""

    panels: Panels

    @property
    def shape(self) -> Shape:
        return self.panels.shape

    @property
    def dtype(self) -> str:
        return "uint16"

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return self.panels.pack(weight.astype("float16")).view("uint16")


@dataclass(frozen=True)
class NarrowPanels(Packing):
    """Panels of 32-bit units, which hold two or four weights. Each channel's sum follows them."""

    panels: Panels  # their input channels are units
    dot: Dot
    lanes: int

    @property
    def sums_offset(self) -> int:
        return math.prod(self.panels.shape)

    @property
    def shape(self) -> Shape:
        return (self.sums_offset + self.panels.spans[-1].channel + self.panels.width,)

    @property
    def dtype(self) -> str:
        return "int32"

    def pack(self, weight: np.ndarray) -> np.ndarray:
        outputs, _, taps = self.panels.weight_shape
        weight = weight.reshape(outputs, -1, taps)
        weight = np.pad(weight, [(0, 0), (0, -weight.shape[1] % self.dot.count), (0, 0)])
        numbers = weight.reshape(outputs, -1, self.dot.count, taps).swapaxes(2, 3)
        panels = self.panels.pack(self.dot.packed(numbers))
        packed = np.zeros(self.shape, "int32")
        packed[: self.sums_offset] = self.dot.arranged(panels, self.lanes).ravel()
        if not self.dot.is_float:
            packed[self.sums_offset :][:outputs] = weight.sum((1, 2), "int32")
        return packed
