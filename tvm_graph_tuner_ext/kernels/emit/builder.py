"""Writes low-level TIR statement by statement, for whichever TVM the subclass belongs to.

Expressions are TVM's own, or Python numbers where the value is known, and combine with the usual
operators. Arrays are flat. The methods also take open sizes, but an operator needs `size` first.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ...graph.sizes import Size, Symbol, larger, surely
from .sizes import SizeExpressions

Expr = Any
Stmt = Any
LINE_FLOATS = 16  # in a cache line
MOST_ELEMENTS = 1 << 30  # in an array, since indices have 32 bits
# TVM lets arrays of like size share memory, and a register that shares is no longer a register.
_SMALLEST_SCRATCH = 512
_TOO_MUCH_SCRATCH = 1 << 56  # floats, which no system grants


class Array(NamedTuple):
    buffer: Any
    start: int = 0

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)


class Register(NamedTuple):
    buffer: Any
    value: Expr
    recast: str  # the type that the buffer holds, if that is not the value's


def vector_type(lanes: int, element: str = "float32") -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


class Builder(ABC):
    def __init__(self, tir: Any) -> None:
        self.tir = tir
        self.neon = False  # whether the kernel being written is in its form for AArch64
        self._zero = self.integer(0)
        self._origin: Any = [self._zero]  # a register's index
        self._imports: dict[str, str] = {}
        self._sizes: dict[Size, Expr] = {}
        # An entry of a block is a statement, or a function that wraps the rest of the block.
        self._blocks: list[list[tuple[bool, Any]]] = [[]]

    @abstractmethod
    def dtype(self, value: Expr) -> str: ...

    @abstractmethod
    def _bind(self, variable: Expr, value: Expr, body: Stmt) -> Stmt: ...

    @abstractmethod
    def _single(self, dtype: str) -> tuple[Any, Callable[[Stmt], Stmt]]:
        """A new buffer of one element, and what allocates it around a body."""

    @abstractmethod
    def _reserve(self, buffer: Any, size: Expr, body: Stmt) -> Stmt:
        """Give a buffer `size` elements, whatever its shape says."""

    @abstractmethod
    def _prefetch(self, address: Expr, *hints: Expr) -> Expr: ...

    @abstractmethod
    def _string(self, text: str) -> Expr: ...

    @abstractmethod
    def _masked_load(self, buffer: Any, index: Expr, mask: Expr, dtype: str) -> Expr: ...

    @abstractmethod
    def _masked_store(self, buffer: Any, index: Expr, mask: Expr, value: Expr) -> Stmt: ...

    def take_sizes(self, symbols: Sequence[Symbol], array: Array) -> None:
        """The array has the values of the kernel's open sizes."""
        self._wide_cell = self.register(self.tir.IntImm("int64", 0))
        values = {symbol: self._before_all(self.load(array, i)) for i, symbol in enumerate(symbols)}
        self._wide_sizes = SizeExpressions(self.tir, values.__getitem__, self._before_all)

    def size(self, value: Expr) -> Expr:
        """An open size as an integer, computed once before the kernel. Anything else as it is."""
        if not isinstance(value, Size):
            return value
        if value not in self._sizes:
            self._sizes[value] = self._before_all(self._wide_sizes.of(value), "int32")
        return self._sizes[value]

    def _before_all(self, value: Expr, dtype: str = "int64") -> Expr:
        """Name a 64-bit integer as `index` does, but in the function's outermost block."""
        if isinstance(value, self.tir.IntImm):
            return self.cast(value, dtype, 1)
        buffer, held, _ = self._wide_cell
        variable = self.tir.Var("size", dtype)
        self._blocks[0].append((False, self.tir.BufferStore(buffer, value, self._origin)))
        self._blocks[0].append((True, partial(self._bind, variable, self.cast(held, dtype, 1))))
        return variable

    def finish(self) -> Stmt:
        """Close the innermost block."""
        rest: list[Stmt] = []
        for wraps, entry in reversed(self._blocks.pop()):
            rest = [entry(self._sequence(rest))] if wraps else [entry, *rest]
        return self._sequence(rest)

    def _sequence(self, statements: list[Stmt]) -> Stmt:
        if len(statements) > 1:
            return self.tir.SeqStmt(statements)
        return statements[0] if statements else self.tir.Evaluate(self.integer(0))

    def _emit(self, statement: Stmt) -> None:
        self._blocks[-1].append((False, statement))

    @contextmanager
    def loop(self, extent: Expr, start: Expr = 0, parallel: bool = False) -> Iterator[Expr]:
        extent = self.size(extent)
        start = self.size(start)
        self._blocks.append([])
        if isinstance(extent, int) and extent == 1:
            yield start
            self._emit(self.finish())
            return
        if self.neon and not parallel:
            # There LLVM also unrolls a loop that it can bound at 8 iterations, and addresses spill.
            extent = self.hidden_zero * -64 + extent
        elif isinstance(extent, int) and not parallel:
            # With every trip count known, LLVM unrolls for a long time and to no purpose.
            extent = self.hidden_zero + extent
        counter = self.tir.Var("i", "int32")
        yield counter + start
        kind = self.tir.ForKind.PARALLEL if parallel else self.tir.ForKind.SERIAL
        body = self.finish()
        self._emit(self.tir.For(counter, self.integer(0), self.integer(extent), kind, body))

    @contextmanager
    def parallel(self, *extents: int) -> Iterator[list[Expr]]:
        """A nest of loops, whose iterations the threads share in consecutive runs."""
        total = math.prod(extents)
        # TVM drops a loop of one iteration, and then mixes up the registers of a concat's parts.
        with (
            self.loop(larger(total, 2), parallel=True) as item,
            self.when(surely(total - 2) or item < self.size(total)),
        ):
            self._cell = self.register(self._zero)
            self._scratch = self.tir.decl_buffer((MOST_ELEMENTS,), "float32", scope="global")
            self._used = 0
            # A zero that LLVM cannot see through.
            self.hidden_zero = self.index(self.index(item) // MOST_ELEMENTS)
            indices = []
            for axis, extent in enumerate(extents):
                outer = self.div(item, math.prod(extents[axis + 1 :]))
                indices.append(0 if extent == 1 else self.index(self.mod(outer, extent)))
            yield indices
            while self._imports:
                text = self._string(self._imports.popitem()[1])
                attribute = partial(self.tir.AttrStmt, self._zero, "pragma_import_llvm", text)
                self._blocks[-1].insert(0, (True, attribute))
            if self._used:
                size = self._scratch_size(larger(self._used, _SMALLEST_SCRATCH))
                self._blocks[-1].insert(0, (True, partial(self._reserve, self._scratch, size)))

    def _scratch_size(self, size: int) -> Expr:
        """Where it passes what indices reach, the call fails for want of memory."""
        if not isinstance(size, Size):
            return size
        wide = self._before_all(self._wide_sizes.of(size))
        refused = self.tir.IntImm("int64", _TOO_MUCH_SCRATCH)
        return self._before_all(self.tir.Select(wide > MOST_ELEMENTS, refused, wide))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self.finish()
        if condition is not False:
            self._emit(body if condition is True else self.tir.IfThenElse(condition, body, None))

    def branch(
        self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None
    ) -> None:
        if isinstance(condition, bool):
            if taken := then if condition else otherwise:
                taken()
            return
        bodies = []
        for write in (then, otherwise):
            if write:
                self._blocks.append([])
                write()
            bodies.append(self.finish() if write else None)
        self._emit(self.tir.IfThenElse(condition, *bodies))

    def select(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        """Choose one of two integers."""
        if isinstance(condition, bool):
            return self.size(a if condition else b)
        return self.tir.Select(condition, self.integer(a), self.integer(b))

    def call_llvm(self, name: str, result: str, text: str, dtype: str, *arguments: Expr) -> Expr:
        """Call a function in LLVM's language, inside `parallel`. `text` follows its name."""
        self._imports[name] = f"define {result} @graph_tuner_{name}{text}"
        return self.tir.call_pure_extern(dtype, f"graph_tuner_{name}", *arguments)

    def bits(self, value: Expr, element: str, lanes: int) -> Expr:
        """The same bits as another type."""
        return self._as(value, vector_type(lanes, element))

    def _as(self, value: Expr, dtype: str) -> Expr:
        return value if self.dtype(value) == dtype else self.tir.reinterpret(dtype, value)

    def cast(self, value: Expr, element: str, lanes: int) -> Expr:
        dtype = vector_type(lanes, element)
        return value if self.dtype(value) == dtype else self.tir.Cast(dtype, value)

    def index(self, value: Expr) -> Expr:
        """Name an integer, inside `parallel`.

        TVM would inline a plain binding into every use and simplify each copy at length. It
        leaves alone a value that went through memory, and LLVM removes the detour.
        """
        if isinstance(value, int | Size):
            return self.size(value)
        self.assign(self._cell, value)
        variable = self.tir.Var("v", "int32")
        cell = self._cell.value
        self._blocks[-1].append((True, lambda body: self._bind(variable, cell, body)))
        return variable

    def let(self, value: Expr) -> Expr:
        """Name a float or a vector. TVM 0.19 gives a binding of one invalid debug information."""
        return self.register(value).value

    def register(self, initial: Expr) -> Register:
        element, _, lanes = (dtype := self.dtype(initial)).partition("x")
        # TVM mixes up registers that have different lanes, so 16-bit numbers are held in pairs.
        recast = f"int32x{int(lanes) // 2}" if element == "int16" else ""
        buffer, allocate = self._single(recast or dtype)
        self._blocks[-1].append((True, allocate))
        value = self.tir.BufferLoad(buffer, self._origin)
        register = Register(buffer, self._as(value, dtype) if recast else value, recast)
        self.assign(register, initial)
        return register

    def assign(self, register: Register, value: Expr) -> None:
        value = self._as(value, register.recast) if register.recast else value
        self._emit(self.tir.BufferStore(register.buffer, value, self._origin))

    def allocate(self, size: int) -> Array:
        """Scratch floats for one iteration of `parallel`, all cut from one allocation."""
        array = Array(self._scratch, start=self._used)
        self._used += -(-size // LINE_FLOATS) * LINE_FLOATS
        return array

    def load(self, array: Array, index: Expr, lanes: int = 1) -> Expr:
        return self.tir.BufferLoad(array.buffer, self._indices(array, index, lanes))

    def store(self, array: Array, index: Expr, value: Expr, lanes: int = 1) -> None:
        self._emit(self.tir.BufferStore(array.buffer, value, self._indices(array, index, lanes)))

    def lanes_below(self, count: Expr, lanes: int) -> Expr:
        """The mask of a vector's first `count` lanes."""
        return self.ramp(0, 1, lanes) < self.splat(self.integer(count), lanes)

    def load_first(self, array: Array, index: Expr, lanes: int, count: Expr) -> Expr:
        """A vector of which only `count` lanes are read. The rest are 0."""
        mask = self.lanes_below(count, lanes)
        (indices,) = self._indices(array, index, lanes)
        value = self._masked_load(array.buffer, indices, mask, vector_type(lanes, array.dtype))
        # Within the choice, TVM would take the mask for true and read every lane.
        if array.dtype == "int16":  # it would also mix up a register of half the lanes
            wide = self.let(self.tir.Cast(vector_type(lanes, "int32"), value))
            value = self.tir.Cast(vector_type(lanes, "int16"), wide)
        else:
            value = self.let(value)
        return self.tir.Select(mask, value, self.number(0, array.dtype, lanes))

    def store_first(self, array: Array, index: Expr, value: Expr, lanes: int, count: Expr) -> None:
        (indices,) = self._indices(array, index, lanes)
        self._emit(self._masked_store(array.buffer, indices, self.lanes_below(count, lanes), value))

    def _indices(self, array: Array, index: Expr, lanes: int) -> list[Expr]:
        first = self.size(index) + self.size(array.start) if array.start else index
        return [self.ramp(first, 1, lanes)]

    def prefetch(self, array: Array, index: Expr, soon: bool = True) -> None:
        """Ask for a line in the first cache, or else the second. It may lie past the array."""
        address = self.tir.address_of(self.load(array, index))
        # Given a Python number, TVM 0.19 first throws and catches an error, with a backtrace.
        hints = map(self.integer, (0, 3 if soon else 2, 1))
        self._emit(self.tir.Evaluate(self._prefetch(address, *hints)))

    def fenced(self, value: Expr, lanes: int) -> Expr:
        """The same floats. LLVM merges nothing that comes before with what comes after."""
        floats = f"<{lanes} x float>"
        call = f"call {floats} @llvm.arithmetic.fence.v{lanes}f32({floats} %x)"
        text = f"({floats} %x) {{\n%r = {call}\nret {floats} %r\n}}"
        return self.call_llvm(f"fence_{lanes}", floats, text, self.dtype(value), value)

    def integer(self, value: Expr) -> Expr:
        return self.tir.IntImm("int32", value) if isinstance(value, int) else self.size(value)

    def wide(self, value: Expr) -> Expr:
        """An integer in 64 bits. LLVM makes pointers of sums of these, and steps them in a loop."""
        return value if isinstance(value, int) else self.tir.Cast("int64", self.size(value))

    def ramp(self, start: Expr, step: int, lanes: int) -> Expr:
        start = self.integer(start)
        if lanes == 1:
            return start
        return self.tir.Ramp(start, self.tir.IntImm(self.dtype(start), step), lanes)

    def splat(self, value: Expr, lanes: int) -> Expr:
        """A float, or a Python number as a float, in every lane."""
        if isinstance(value, int | float):
            value = self.tir.FloatImm("float32", float(value))
        return value if lanes == 1 else self.tir.Broadcast(value, lanes)

    def number(self, value: float, element: str, lanes: int) -> Expr:
        """A Python number as any number type, in every lane."""
        if "int" in element:
            return self.splat(self.tir.IntImm(element, int(value)), lanes)
        return self.splat(self.tir.FloatImm(element, float(value)), lanes)

    def shuffle(self, vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
        """The given lanes of the vectors laid end to end."""
        return self.tir.Shuffle(list(vectors), [self.integer(lane) for lane in lanes])

    def transposed(self, vectors: Sequence[Expr]) -> Sequence[Expr]:
        """A square, by swapping its corner blocks at each size."""
        lanes = len(vectors)
        for half in (1 << bit for bit in range(lanes.bit_length() - 1)):
            low = [i if not i & half else lanes + i - half for i in range(lanes)]
            high = [i + half for i in low]
            pairs = [(vectors[i & ~half], vectors[i | half]) for i in range(lanes)]
            vectors = [
                self.let(self.shuffle(pair, high if i & half else low))
                for i, pair in enumerate(pairs)
            ]
        return vectors

    def gathered(self, array: Array, indices: Sequence[Expr]) -> Expr:
        """A vector of elements that lie apart."""
        elements = [self.load(array, index) for index in indices]
        return self.shuffle(elements, range(len(elements))) if elements[1:] else elements[0]

    def across(self, vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """All the lanes combined, in every lane."""
        for bit in range(lanes.bit_length() - 1):
            other = self.shuffle([vector], [lane ^ (1 << bit) for lane in range(lanes)])
            vector = self.let(combine(vector, self.let(other)))
        return vector

    def first_lane(self, vector: Expr, lanes: int) -> Expr:
        return self.shuffle([vector], [0]) if lanes > 1 else vector

    def widen(self, value: Expr, size: int, lanes: int) -> Expr:
        """`size` floats, repeated. TVM mixes up registers that hold vectors of different widths."""
        if size == 1:
            return self.splat(value, lanes)
        return value if size == lanes else self.shuffle([value] * (lanes // size), range(lanes))

    def to_float(self, value: Expr, lanes: int = 1) -> Expr:
        if isinstance(value, int):
            return self.splat(value, lanes)
        if isinstance(value, Size):
            return self.splat(self.cast(self.size(value), "float32", 1), lanes)
        return self.cast(value, "float32", lanes)

    def inverse(self, count: int, lanes: int) -> Expr:
        """One over a count, as a factor for a vector."""
        if not isinstance(count, Size):
            return 1 / count
        return self.splat(self.splat(1, 1) / self.to_float(count), lanes)

    def div(self, a: Expr, divisor: int) -> Expr:
        """Divide an `a` of at least 0. TVM's floor division overflows if it knows no range."""
        if isinstance(divisor, Size):
            return self.tir.truncdiv(self.integer(a), self.size(divisor))
        if isinstance(a, int | Size) or divisor.bit_count() == 1:
            return self.size(a // divisor)
        return self.tir.truncdiv(a, divisor)

    def mod(self, a: Expr, divisor: int) -> Expr:
        if isinstance(divisor, Size):
            return self.tir.truncmod(self.integer(a), self.size(divisor))
        if isinstance(a, int | Size) or divisor.bit_count() == 1:
            return self.size(a % divisor)
        return self.tir.truncmod(a, divisor)

    def min(self, a: Expr, b: Expr) -> Expr:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.tir.min(self.size(a), self.size(b))

    def max(self, a: Expr, b: Expr) -> Expr:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.tir.max(self.size(a), self.size(b))

    def is_nan(self, value: Expr) -> Expr:
        """TVM's simplifier takes floats for reals, so no comparison can stand in for this."""
        return self.tir.isnan(value)

    def maximum(self, a: Expr, b: Expr) -> Expr:
        """The larger, or NaN if either is. `max` alone gives its second operand then."""
        return self._or_nan(a, self.max, b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return self._or_nan(a, self.min, b)

    def _or_nan(self, a: Expr, choose: Callable[[Expr, Expr], Expr], b: Expr) -> Expr:
        if "float" not in self.dtype(a):
            return choose(a, b)
        return self.tir.Select(self.is_nan(a), a, choose(a, b))

    def within(self, value: Expr, size: int) -> Expr:
        """Whether 0 <= value < size."""
        if isinstance(value, int) and isinstance(size, int):
            return 0 <= value < size
        value = self.integer(value)
        return self.tir.all(value >= 0, value < self.size(size))
