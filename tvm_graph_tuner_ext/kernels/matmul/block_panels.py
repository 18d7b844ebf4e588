"""A dense layer's codes of 4 or 8 bits, packed with their scales."""

from dataclasses import dataclass

import numpy as np

from ...graph.layouts import Shape
from ...graph.ops.quantized import unpacked
from ...graph.sizes import ceil_div
from ...graph.workloads import Storage
from ..packing import Packing


@dataclass(frozen=True)
class BlockPanels(Packing):
    """A panel has `width` outputs, and goes block by block: rows of words, scales, and offsets.

    A word has 32 bits of one output's codes. It is read in `steps`, each of which shifts it, and
    masks out `count` neighbouring codes that lie evenly apart. A weight is its code times the
    scale, plus the offset. Without zero points, the offsets follow from the scales.
    """

    outputs: int
    depth: int
    storage: Storage
    width: int
    count: int  # the numbers that one lane of the product's instruction takes
    is_signed: bool = False  # whether codes are stored less their middle

    @property
    def panels(self) -> int:
        return ceil_div(self.outputs, self.width)

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.storage.block)

    @property
    def words(self) -> int:
        """Those of one output's block."""
        return self.storage.block * self.storage.bits // 32

    @property
    def steps(self) -> int:
        return 32 // (self.storage.bits * self.count)

    @property
    def middle(self) -> int:
        """The stored code that stands for 0, where there are no zero points."""
        return 0 if self.is_signed else 2 ** (self.storage.bits - 1)

    @property
    def shape(self) -> Shape:
        return self.panels, self.blocks, self.words + 1 + self.storage.has_zeros, self.width

    @property
    def dtype(self) -> str:
        return "int32"

    def pack(self, weight: np.ndarray) -> np.ndarray:
        raise TypeError("codes cannot be told from their products; use pack_codes")

    def pack_codes(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """It takes the operands of a WIDEN."""
        bits = self.storage.bits
        shift = 2 ** (bits - 1) - self.middle
        fields = unpacked(codes, bits).reshape(self.outputs, self.blocks, self.words, -1)
        words = np.zeros(fields.shape[:3], "uint32")
        for place in range(fields.shape[3]):
            step, slot = divmod(place, self.count)
            field = (fields[..., place] ^ np.uint8(shift)).astype("uint32")
            words |= field << (slot * 32 // self.count + step * bits)
        floats = [scales, (shift - zeros) * scales][: 1 + self.storage.has_zeros]
        rows = np.concatenate([words, np.stack(floats, 2).astype("float32").view("uint32")], 2)
        rows = np.pad(rows, [(0, -self.outputs % self.width), (0, 0), (0, 0)])
        rows = rows.reshape(self.panels, self.width, *rows.shape[1:]).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(rows).view("int32")
