"""Winograd convolution on bytes, which is exact.

The transformed inputs and weights are whole numbers of 16 bits. Their sums may wrap around: they
give a known multiple of the result modulo 2**32, which tells a result that is small enough.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...graph.workloads import BYTES, Conv, Workload
from ..emit.builder import Array, Builder, Expr
from ..emit.dots import Dot
from ..emit.tensors import View
from ..estimates import Work
from ..family import Knobs
from ..spec import Config, Cpu
from . import cook_toom
from .narrow import conversion_cycles, convert_pixels, in_units
from .winograd import Copier, Places, Winograd
from .winograd_geometry import WinogradGeometry

_LARGEST_INPUT = 255  # a byte less its zero point


class _Geometry(WinogradGeometry):
    types = "int16", "int32"
    staged = True

    @cached_property
    def largest_weight(self) -> int:
        return 128 if self.workload.dtypes[1] == "int8" else 255

    @cached_property
    def axes(self) -> list[tuple[cook_toom.Matrices, int]]:
        """The matrices of the axes that can be transformed in 16 bits, with their multiples."""
        most = math.sqrt(np.iinfo("int16").max / self.largest_weight)
        found = (cook_toom.whole_matrices(*sizes, most) for sizes in zip(self.tile, self.window))
        return list(filter(None, found))

    @cached_property
    def multiple(self) -> tuple[int, int]:
        """The factor that the transforms put on a result, as its odd part and its power of two."""
        multiple = math.prod(multiple for _, multiple in self.axes)
        bits = (multiple & -multiple).bit_length() - 1
        return multiple >> bits, bits

    def matrices(self, axis: int) -> cook_toom.Matrices:
        return self.axes[axis][0]

    def finished(self, b: Builder, value: Expr) -> Expr:
        odd, bits = self.multiple
        lanes = self.config["lanes"]
        inverse = (pow(odd, -1, 1 << 32) + (1 << 31)) % (1 << 32) - (1 << 31)
        return b.let(value) * b.splat(b.integer(inverse), lanes) >> b.splat(b.integer(bits), lanes)


class IntegerWinograd(Winograd):
    dot: Dot
    dtypes = tuple(itertools.product(BYTES, (*BYTES, "int16"), ["int32"]))
    versions = dict(sse=(1, 2, 3), avx2=(1, 2, 3), avx512=(1, 2, 3), neon=(1, 2, 3))
    rounds_more = False

    def __init__(self, dot: Dot) -> None:
        self.name = f"winograd_{dot.name}"
        self.dot = dot

    def shape_refusal(self, w: Conv) -> str | None:
        if w.dtypes[1] == "int16" and not w.has_zero_point:
            return "takes only weights that are bytes, or bytes less their zero point"
        return super().shape_refusal(w)

    def geometry(self, w: Conv, config: Config) -> _Geometry:
        return _Geometry(in_units(w, self.dot), config)

    def config_refusal(self, w: Conv, config: Config) -> str | None:
        if reason := super().config_refusal(w, config):
            return reason
        g = self.geometry(w, config)
        if len(g.axes) < 2:
            return "needs a tile whose transforms fit in 16 bits"
        largest = math.prod(w.weight_shape[1:]) * _LARGEST_INPUT * g.largest_weight
        return "needs a smaller tile for so long a sum" if largest << g.multiple[1] >> 31 else None

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        return super().propose(in_units(w, self.dot), in_layout, out_layout, cpu)

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        cycles, items = super().work(w, replace(config, in_layout="NHWC"), cpu)
        return Work(cycles + conversion_cycles(w, self.dot, config) * math.prod(w.shape), items)

    def weight_type(self, workload: Workload) -> str:
        return "int32"

    def pack(self, w: Conv, config: Config, weight: np.ndarray) -> np.ndarray:
        pairs = np.pad(weight, [(0, 0), (0, weight.shape[1] % 2), (0, 0), (0, 0)])
        panels = super().pack(w, config, pairs)
        numbers = panels.reshape(*panels.shape[:3], -1, 2, panels.shape[4]).swapaxes(4, 5)
        return self.dot.arranged(self.dot.packed(numbers), config["lanes"])

    def copier(self, b: Builder, w: Conv, g: WinogradGeometry, data: View) -> Copier:
        def copy(to: Array, places: Places, pixels: tuple[Expr, Expr]) -> None:
            convert_pixels(b, w, self.dot, g.config["lanes"], data, to, places, pixels, data.zero)

        return copy
