"""Dot-product instructions: each lane adds up the products of two or four narrow numbers.

Those numbers fill a *unit* of 32 bits, so a product over units has the shape of one over floats.
The instructions are written in LLVM's own language, which both TVMs can import and inline.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .builder import Builder, Expr, vector_type

# From the lanes to the lines that compute %r from the sums %s, the inputs %a and the weights %w.
Body = Callable[..., str]
_LLVM_TYPES = {"uint8": "i8", "int8": "i8", "int16": "i16", "bfloat16": "bfloat"}


@dataclass(frozen=True)
class Dot:
    name: str
    data: str
    weight: str
    widths: tuple[int, ...]  # the lanes that it comes in
    body: Body
    cycles: float = 1.0  # as a multiple of a float multiply-add's
    anywhere: bool = False  # whether every target has it
    spare: int = 0  # registers that it needs beyond those of a float tile
    # Whether a vector of weights has every lane's first number, and then every lane's second.
    in_halves: bool = False
    most_bits: int = 8  # of its data, for which no sum saturates
    comes_with: str = ""  # the instruction whose name a CPU lists for it, if that is another
    in_pairs: bool = False  # whether a lane has two sums of 16 bits, which `add_pairs` adds up

    @property
    def count(self) -> int:
        """The numbers in a unit."""
        return 4 if self.data.endswith("int8") else 2

    @property
    def is_float(self) -> bool:
        return self.data == "bfloat16"

    @property
    def sums(self) -> str:
        return "float32" if self.is_float else "int32"

    def add(
        self, b: Builder, total: Expr, inputs: Expr, weights: Expr, lanes: int, *lane: int
    ) -> Expr:
        """One that is `in_halves` can take its input from a `lane`."""
        units = f"<{lanes} x i32>"
        sums = f"<{lanes} x {'float' if self.is_float else 'i32'}>"
        numbers = f"<{lanes * self.count} x {_LLVM_TYPES[self.data]}>"
        casts = "".join(f"%{x} = bitcast {units} %{x}32 to {numbers}\n" for x in "aw")
        text = f"({sums} %s, {units} %a32, {units} %w32) {{\n{casts}{self.body(lanes, *lane)}\n"
        operands = (b.bits(value, "int32", lanes) for value in (inputs, weights))
        name = "_".join(map(str, (self.name, lanes, *lane)))
        result = vector_type(lanes, self.sums)
        return b.call_llvm(name, sums, f"{text}ret {sums} %r\n}}", result, total, *operands)

    def shift(self, dtype: str) -> int:
        """What `units` adds to numbers of this type, so that they fit the instruction's."""
        return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((dtype, self.data), 0)

    def units(self, b: Builder, numbers: Expr, dtype: str, count: int) -> Expr:
        """A vector of `count` numbers as units, which have the type of floats."""
        size = count // self.count
        if self.is_float:
            whole = f"<{size} x i32>" if size > 1 else "i32"
            text = f"(<{count} x float> %x) {{\n{rounding(count)}\n"
            text += f"%r = bitcast <{count} x bfloat> %h to {whole}\nret {whole} %r\n}}"
            bits = b.call_llvm(f"round_{count}", whole, text, vector_type(size, "int32"), numbers)
        elif self.count == 2:
            bits = b.tir.Cast(vector_type(count, "int16"), numbers)
        else:
            bits = b.bits(numbers, "int32", size)
            bits = bits ^ b.splat(b.integer(-0x7F7F7F80), size) if self.shift(dtype) else bits
        return b.bits(bits, "float32", size)

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """An array whose last axis has `count` numbers, as units."""
        if self.is_float:
            bits = weights.astype("float32").view("uint32")
            nearest = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
            narrow = np.where(np.isnan(weights), 0x7FC0, nearest).astype("uint16", order="C")
        else:
            narrow = weights.astype(self.weight, order="C")
        return narrow.view("int32")[..., 0]

    def arranged(self, units: np.ndarray, lanes: int) -> np.ndarray:
        """Whole vectors of weights, in the order that the instruction takes."""
        if not self.in_halves:
            return units
        numbers = np.ascontiguousarray(units).view("int16").reshape(-1, lanes, 2)
        return numbers.swapaxes(1, 2).ravel().view("int32").reshape(units.shape)


def rounding(count: int) -> str:
    """The instructions that round the floats %x to the nearest bfloat16 numbers, %h."""
    return f"%h = fptrunc <{count} x float> %x to <{count} x bfloat>"


def _intrinsic(name: str, sums: str, numbers: str, count: int, order: str = "wa") -> Body:
    """ARM's take a lane of their last operand, so the inputs go there."""

    def body(lanes: int) -> str:
        total = f"<{lanes} x {sums}>"
        factors = ", ".join(f"<{lanes * count} x {numbers}> %{x}" for x in order)
        return f"%r = call {total} @llvm.{name.format(bits=32 * lanes)}({total} %s, {factors})"

    return body


def _added(result: str, before: str, products: str, lanes: int, bits: int = 32) -> str:
    """LLVM would regroup whole numbers' sums, which spills them. The fence costs nothing."""
    total = f"<{lanes * 32 // bits} x i{bits}>"
    floats = f"<{lanes} x float>"
    return f"""
        %{result}.sum = add {total} %{before}, %{products}
        %{result}.in = bitcast {total} %{result}.sum to {floats}
        %{result}.out = call {floats} @llvm.arithmetic.fence.v{lanes}f32({floats} %{result}.in)
        %{result} = bitcast {floats} %{result}.out to <{lanes} x i32>"""


def _pmaddwd(lanes: int) -> str:
    narrow = f"<{2 * lanes} x i16>"
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    product = f"%p = call <{lanes} x i32> @llvm.x86.{name}({narrow} %a, {narrow} %w)"
    return product + _added("r", "s", "p", lanes)


def _pmaddubsw(lanes: int) -> str:
    pairs = f"<{2 * lanes} x i16>"
    narrow = f"<{4 * lanes} x i8>"
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    products = f"""
        %t = bitcast <{lanes} x i32> %s to {pairs}
        %p = call {pairs} @llvm.x86.{name}({narrow} %a, {narrow} %w)"""
    return products + _added("r", "t", "p", lanes, bits=16)


def _by_halves(lanes: int, lane: int = 0) -> str:
    """On AArch64 it becomes smlal and smlal2, by lane."""
    total = f"<{lanes} x i32>"
    narrow = f"<{2 * lanes} x i16>"
    lines = []
    for half, (before, after) in enumerate([("s", "t"), ("t", "r")]):
        for x, places in (
            ("a", [2 * lane + half] * lanes),
            ("w", range(half * lanes, (half + 1) * lanes)),
        ):
            mask = ", ".join(f"i32 {place}" for place in places)
            lines += [
                f"%{x}_{half} = shufflevector {narrow} %{x}, {narrow} poison, {total} <{mask}>",
                f"%{x}{half} = sext <{lanes} x i16> %{x}_{half} to {total}",
            ]
        lines += [f"%p{half} = mul {total} %a{half}, %w{half}"]
        lines += [_added(after, before, f"p{half}", lanes)]
    return "\n".join(lines)


_VPDPBUSD = _intrinsic("x86.avx512.vpdpbusd.{bits}", "i32", "i8", 4, "aw")
_SDOT = _intrinsic("aarch64.neon.sdot.v4i32.v16i8", "i32", "i8", 4)
_BFDOT = _intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", "float", "bfloat", 2)
_VDPBF16PS = _intrinsic("x86.avx512bf16.dpbf16ps.{bits}", "float", "bfloat", 2)
_PMADDWD = Dot("pmaddwd", "int16", "int16", (4, 8, 16), _pmaddwd, cycles=1.25, spare=1)

# None of them saturates, which rules out x86's pmaddubsw.
DOTS = [
    Dot("vpdpbusd", "uint8", "int8", (4, 8, 16), _VPDPBUSD),
    Dot("sdot", "int8", "int8", (4,), _SDOT),
    _PMADDWD,
    Dot("int16", "int16", "int16", (4, 8, 16), _by_halves, 2.0, anywhere=True, in_halves=True),
    Dot("vdpbf16ps", "bfloat16", "bfloat16", (4, 8, 16), _VDPBF16PS),
    # LLVM spreads each of its inputs over a register of its own.
    Dot("bfdot", "bfloat16", "bfloat16", (4,), _BFDOT, spare=8),
]
# For codes in blocks, which are the first operand. With those of 4 bits, eight results of pmaddubsw
# add up to 8 * 2 * 15 * 127 at most, which fits in 16 bits.
BLOCK_DOTS = [
    *(dot for dot in DOTS if dot.name in ("vpdpbusd", "sdot", "pmaddwd")),
    Dot(
        "pmaddubsw",
        "uint8",
        "int8",
        (8, 16),
        _pmaddubsw,
        1.25,
        spare=2,
        most_bits=4,
        comes_with="pmaddwd",
        in_pairs=True,
    ),
]


def add_pairs(b: Builder, total: Expr, pairs: Expr, lanes: int) -> Expr:
    """Add both 16-bit halves of each lane to the total."""
    return _PMADDWD.add(b, total, pairs, b.number(0x10001, "int32", lanes), lanes)
