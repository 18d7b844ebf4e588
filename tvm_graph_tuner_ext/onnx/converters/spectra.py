"""Fourier transforms, as products with a constant matrix."""

import numpy as np

from ...graph.builder import Tensor
from ..draft import Unsupported, integers
from .products import matmul
from .table import converts

_LONGEST = 1 << 13  # its matrix has a gigabyte


def _transformed(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """The last axis holds a real number or a complex one, and the one before it the signal."""
    if length > _LONGEST:
        raise Unsupported(f"it transforms over {_LONGEST} points", "do that outside the model")
    half = length // 2 + 1
    x = x.slice(-2, 0, half if inverse and onesided else length)
    points, parts = x.shape[-2:]
    outputs = half if onesided and not inverse else length
    turns = np.outer(np.arange(points), np.arange(outputs)) % length / length
    matrix = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    matrix = np.stack([matrix, 1j * matrix][:parts], 1)
    if inverse and onesided:  # each frequency stands for its mirror image too
        mirrored = 2 * np.arange(points) % length > 0
        real = (matrix.real * (1 + mirrored)[:, None, None])[..., None]
    else:
        real = np.stack([matrix.real, matrix.imag], -1)
    y = matmul(x.resized(x.rank - 2, x.rank, -1), x.like(real.reshape(points * parts, -1)))
    return y.resized(y.rank - 1, y.rank, outputs, -1)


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
    y = _transformed(x.moveaxis(along, -2), integers(length or usual)[0], inverse, onesided)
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
    starts = np.arange(0, x.shape[1] - size + 1, integers(step)[0])
    frames = x.reshape(*x.shape[:2], -1).take(np.add.outer(starts, np.arange(size)), 1)
    return _transformed(frames * window.reshape(-1, 1) if window else frames, size, 0, onesided)
