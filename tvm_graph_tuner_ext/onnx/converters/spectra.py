"""Fourier transforms, as products with a matrix."""

import numpy as np

from ...graph.builder import Tensor, stack
from ...graph.sizes import larger, surely
from ..draft import Unsupported, draft_of, integers, sizes_in
from .products import matmul
from .table import converts

_LONGEST = 1 << 13  # its matrix has a gigabyte


def _transformed(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """The last axis holds a real number or a complex one, and the one before it the signal."""
    if surely(length - _LONGEST - 1):
        raise Unsupported(f"it transforms over {_LONGEST} points", "do that outside the model")
    draft = draft_of(x)
    draft.require_at_least(_LONGEST, length)
    half = length // 2 + 1
    x = x.slice(-2, 0, half if inverse and onesided else length)
    points, parts = x.shape[-2:]
    outputs = half if onesided and not inverse else length
    rows = draft.arange(points)
    period = larger(length, 1)
    turns = (rows.along(0, 2) * draft.arange(outputs) % period).astype("float64") / period
    angles = turns * (2 * np.pi if inverse else -2 * np.pi)
    cos = angles.apply("cos")
    sin = angles.apply("sin")
    matrix = stack([stack([cos, sin], 2), stack([-sin, cos], 2)][:parts], 1)
    if inverse:
        matrix /= length
    if inverse and onesided:  # each frequency stands for its mirror image too
        mirrored = (rows * 2 % period > 0).astype("float64")
        matrix = matrix.slice(3, 0, 1) * (mirrored + 1).along(0, 4)
    weights = matrix.astype(x.dtype).reshape(points * parts, outputs * matrix.shape[3])
    y = matmul(x.resized(x.rank - 2, x.rank, points * parts), weights)
    return y.resized(y.rank - 1, y.rank, outputs, matrix.shape[3])


@converts("DFT")
def _fourier(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    along = x.axis(-2 if axis is None else integers(axis)[0])
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    y = _transformed(x.moveaxis(along, -2), sizes_in(length or usual)[0], inverse, onesided)
    return y.moveaxis(-2, along)


@converts("STFT")
def _short_time_fourier(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    (size,) = integers(length or (window.size if window else x.shape[1]))
    (hop,) = integers(step)
    starts = x.builder.arange(larger((x.shape[1] - size) // hop + 1, 0)) * hop
    frames = x.reshape(*x.shape[:2], -1).take(starts.along(0, 2) + np.arange(size), 1)
    return _transformed(frames * window.reshape(-1, 1) if window else frames, size, 0, onesided)
