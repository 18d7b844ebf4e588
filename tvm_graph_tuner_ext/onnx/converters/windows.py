"""How a conv's or a pool's window moves along each axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...graph.sizes import is_open, larger, one_if_negative, surely
from .table import choose

Sizes = Sequence[int] | None


class Window(NamedTuple):
    """A sliding window along one axis."""

    size: int  # of the input
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    rounds_up: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        room = self.size + self.before + self.after - self.span
        count = (-(-room // self.stride) if self.rounds_up else room // self.stride) + 1
        if surely(-count):
            raise ValueError(f"a window of {self.span} does not fit in {self.size}")
        # No window starts in the padding at the far end.
        past_end = one_if_negative(self.size + self.before - 1 - (count - 1) * self.stride)
        return count - past_end if self.rounds_up else count

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the padding."""
        end = (self.outputs - 1) * self.stride + self.span
        if not self.rounds_up:
            return 0
        if is_open(self.size) and self.after + self.stride <= self.span:
            return self.stride - 1  # as far as it may, so that the padding is not open too
        return larger(end - self.size - self.before - self.after, 0)

    @property
    def places(self) -> np.ndarray:
        """For each output and tap, the position in the input. It may lie outside."""
        starts = np.arange(self.outputs) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.taps) * self.dilation)


def windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    choose("auto_pad", auto_pad, dict.fromkeys(("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")))
    count = len(sizes)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * count
    columns = sizes, kernel, strides or [1] * count, dilations or [1] * count
    if (
        {*map(len, columns), len(pads) / 2} != {count}
        or any(surely(-size) for column in columns for size in column)
        or min(pads) < 0
    ):
        raise ValueError(f"its kernel_shape, strides, dilations or pads do not suit {sizes}")
    found = list(map(Window, *columns, pads, pads[count:], [bool(ceil_mode)] * count))
    if not auto_pad.startswith("SAME"):
        return found
    totals = (larger((-(-w.size // w.stride) - 1) * w.stride + w.span - w.size, 0) for w in found)
    return [split_padding(w, total, auto_pad) for w, total in zip(found, totals)]


def split_padding(window: Window, total: int, auto_pad: str) -> Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before, rounds_up=False)


def planar(rows: Window, columns: Window) -> dict[str, tuple[int, ...]]:
    """The attributes of a two-dimensional op."""
    padding = rows.before, columns.before, *(w.after + w.overhang for w in (rows, columns))
    strides = (rows.stride, columns.stride)
    dilation = (rows.dilation, columns.dilation)
    return {"strides": strides, "padding": padding, "dilation": dilation}
