"""Workloads on images. Their `shape` is N, C, H and W, whatever the layout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from ..layouts import Shape
from .base import BYTES, Count, Finite, Offset, Pair, Sides, Weighted, Workload, dimensions

# How a resize maps its pixels. The last is "half_pixel", but takes the first for a single output.
COORDINATES = ("asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel")


def _group_faults(workload: Workload, groups: int) -> Iterable[str]:
    if workload.shape[1] % groups or workload.channels % groups:
        yield f"{groups} groups do not divide the channels"


def _group_details(groups: int) -> str:
    return f" g{groups}" if groups > 1 else ""


@dataclass(frozen=True)
class Windowed(Workload):
    """An op that slides a window over each image."""

    window: Pair = (1, 1)
    strides: Pair = (1, 1)
    padding: Sides = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: Pair = (1, 1)

    @property
    def extents(self) -> Shape:
        """The rows and the columns of the input that one window spans."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.window, self.dilation))

    @property
    def padded_plane(self) -> Shape:
        top, left, bottom, right = self.padding
        return top + self.shape[2] + bottom, left + self.shape[3] + right

    @property
    def out_shape(self) -> Shape:
        axes = zip(self.padded_plane, self.extents, self.strides)
        plane = ((size - extent) // stride + 1 for size, extent, stride in axes)
        return (self.shape[0], self.channels, *plane)

    def _window_faults(self) -> Iterable[str]:
        if min(self.out_shape) < 1:
            yield "the window is larger than the padded input"

    @property
    def _reach(self) -> int:
        plane = map(max, self.padded_plane, self.strides, self.dilation)
        return max(self.largest_tensor, math.prod((*self.shape[:2], *plane)))

    @property
    def _details(self) -> str:
        return f" k{dimensions(self.window)} s{self.strides[0]}"


@dataclass(frozen=True)
class Conv(Windowed, Weighted):
    ops = ("conv2d",)

    groups: Count = 1

    @property
    def weight_shape(self) -> Shape:
        """The weight's sizes, in the order OIHW."""
        return (self.channels, self.shape[1] // self.groups, *self.window)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.shape[1]

    @property
    def is_channelwise(self) -> bool:
        """Whether each output channel reads only the input channel of its own number."""
        return self.groups == self.shape[1] == self.channels

    def _contradictions(self) -> Iterable[str]:
        yield from _group_faults(self, self.groups)
        yield from self._window_faults()
        yield from super()._contradictions()

    @property
    def _details(self) -> str:
        return super()._details + _group_details(self.groups)


@dataclass(frozen=True)
class Pool(Windowed):
    ops = ("max_pool2d", "avg_pool2d")

    counted_padding: Sides = (0, 0, 0, 0)  # the part of `padding` in an average's divisor

    @property
    def has_epilogue(self) -> bool:
        return self.op == "avg_pool2d" and self.dtypes[0] in BYTES

    @property
    def flops(self) -> int:
        return math.prod(self.out_shape) * math.prod(self.window)

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        yield from self._window_faults()
        if any(pad >= extent for pad, extent in zip(self.padding, self.extents * 2)):
            yield "a pool's window may hold nothing but padding"
        if any(counted > pad for counted, pad in zip(self.counted_padding, self.padding)):
            yield "an average can count only padding that it has"
        if self.op == "max_pool2d" and any(self.counted_padding):
            yield "only an average counts its padding"


@dataclass(frozen=True)
class Lrn(Workload):
    """x / (bias + alpha / size * the sum of the squares of `size` channels) ** beta."""

    ops = ("lrn",)

    size: Annotated[int, msgspec.Meta(ge=1, le=1 << 12)]  # kernels unroll it
    bias: Finite
    alpha: Finite
    beta: Finite


@dataclass(frozen=True)
class ChannelShuffle(Workload):
    ops = ("channel_shuffle",)

    groups: Count = 1

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        yield from _group_faults(self, self.groups)

    @property
    def _details(self) -> str:
        return _group_details(self.groups)


@dataclass(frozen=True)
class ChannelCopy(Workload):
    """A part of a concat that no other kernel writes in place."""

    ops = ("copy",)


@dataclass(frozen=True)
class GroupNorm(Workload):
    """A norm over groups of channels. Its scale and its shift are the epilogue."""

    ops = ("group_norm",)

    epsilon: Finite
    groups: Count = 1

    @property
    def has_epilogue(self) -> bool:
        return True

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        yield from _group_faults(self, self.groups)

    @property
    def _details(self) -> str:
        return _group_details(self.groups)


@dataclass(frozen=True)
class Resampling(Workload):
    """An op that gives images of another size."""

    plane: Pair  # the result's height and width

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def out_shape(self) -> Shape:
        return (self.shape[0], self.channels, *self.plane)

    @property
    def _details(self) -> str:
        return f"x{dimensions(self.plane)}"


@dataclass(frozen=True)
class Resize(Resampling):
    ops = ("resize_nearest", "resize_linear")

    coordinates: str  # one of COORDINATES

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        if self.coordinates not in COORDINATES:
            yield "a resize has no such coordinates"


@dataclass(frozen=True)
class DepthToSpace(Resampling):
    """The channels hold a block of pixels, then their channels. The result is cropped."""

    ops = ("depth_to_space",)

    block: Pair
    corner: Annotated[tuple[Offset, ...], msgspec.Meta(min_length=2, max_length=2)]  # of the crop

    def _contradictions(self) -> Iterable[str]:
        axes = zip(self.corner, self.plane, self.shape[2:], self.block)
        is_within = all(start + size <= inputs * block for start, size, inputs, block in axes)
        if not is_within or self.channels * math.prod(self.block) != self.shape[1]:
            yield "depth_to_space cannot make more than its input holds"
