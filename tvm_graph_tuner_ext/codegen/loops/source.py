"""Stores as a function in C."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...graph.layouts import Shape
from ...graph.sizes import is_open, usual
from .expressions import NUMBER_TYPES, expression, number
from .terms import Lazy, Linear, Local, Store, Term

_WORTH_SHARING = 8  # positions of the axis that threads share
_COMBINING = {
    **dict(sum="add", mean="add", cumsum="add", prod="multiply", cumprod="multiply"),
    **dict(add="add", mul="multiply", max="maximum", min="minimum"),
}
_LAST_PARAMETERS = "const int64_t *sizes, int part, int parts"


class Function(NamedTuple):
    body: str
    sizes: tuple[int, ...]  # the open ones, in the order in which it takes them
    work: int  # about how many elements it visits, or 0 if threads cannot share them
    pointers: tuple[str, ...] = ()  # the declarations by which the body knows its tensors

    @property
    def symbol(self) -> str:
        text = "\n".join([*self.pointers, self.body])
        return f"loop_{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def source_file(functions: Iterable[Function]) -> str:
    distinct = {function.symbol: function for function in functions}
    texts = map(_definition, distinct.values())
    return "\n".join(['#include "loops.h"\n#include "procedures.h"\n', *texts])


def _definition(function: Function) -> str:
    head = f"void {function.symbol}(void *const *tensors, {_LAST_PARAMETERS})"
    if not function.pointers:
        return f"{head} {{\n{function.body}\n}}\n"
    # Compilers heed `restrict` only on parameters.
    inner = f"{function.symbol}_on"
    parameters = ", ".join([*function.pointers, _LAST_PARAMETERS])
    tensors = ", ".join(f"tensors[{i}]" for i in range(len(function.pointers)))
    return (
        f"static void {inner}({parameters}) {{\n{function.body}\n}}\n\n"
        f"{head} {{\n  {inner}({tensors}, sizes, part, parts);\n}}\n"
    )


def function_of(stores: Sequence[Store], dtype: str) -> tuple[Function, tuple[int, ...]]:
    """The function, and the graph's values that it reads. Its results come after those."""
    writer = _FunctionWriter(dtype)
    nests = [line for store in stores for line in writer.nest(_merged(store))]
    read = enumerate(writer.tensors.values())
    pointers = [f"const {_stored(kind)} *restrict t{i}" for i, kind in read]
    pointers += (f"{_stored(dtype)} *restrict {name}" for name in (*writer.results, "out"))
    lines = ["(void)sizes, (void)part, (void)parts;"]
    lines += (f"const int64_t s{i} = sizes[{i}];" for i in range(len(writer.sizes)))
    is_in_order = any(store.way.startswith("scatter") for store in stores)
    visits = (math.prod(store.source.shape) * (1 + len(store.earlier)) for store in stores)
    work = 0 if is_in_order else sum(visits)
    body = "\n".join(f"  {line}" for line in lines + nests)
    return Function(body, tuple(writer.sizes), work, tuple(pointers)), tuple(writer.tensors)


def _stored(dtype: str) -> str:
    return "uint16_t" if dtype == "float16" else NUMBER_TYPES[dtype]


def _merged(store: Store) -> Store:
    """The same with as few loops as will do, so that the innermost is long."""
    parts = store.source.term, store.target, *(local.term for local in store.earlier)
    parts += (store.counted,) if store.counted else ()
    whole = Lazy(store.source.shape, Term("parts", "", parts))
    inner = store.inner
    for axis in reversed(range(whole.rank - 1)):
        shape = whole.shape
        joined = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        last_outer = whole.rank - inner - 1
        if axis != last_outer and 0 not in shape and (fewer := whole.reshaped(joined)):
            inner -= axis > last_outer
            whole = fewer
    source, target, *others = whole.term.operands
    earlier = tuple(Local(term, old.is_stored) for term, old in zip(others, store.earlier))
    counted = others[-1] if store.counted else None
    return Store(Lazy(whole.shape, source), target, store.way, inner, counted, earlier)


class _FunctionWriter:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.tensors: dict[int, str] = {}  # the number type of each value that is read
        self.results: list[str] = []  # the names of those before the last
        self.sizes: list[int] = []

    def nest(self, store: Store) -> list[str]:
        shape = store.source.shape
        outer = len(shape) - store.inner
        shared = _shared_axis(shape[:outer])
        loops = [self._loop(axis, size, axis == shared) for axis, size in enumerate(shape)]
        if any(term.op == "guarded" for term in store.source.term.walk()):
            # GCC 12 gives wrong vectors for the conditional loads of a loop that it has unrolled.
            loops = [f'_Pragma("GCC unroll 1") {loop}' for loop in loops]
        head = loops[:outer] or ["if (part == 0)"]
        body = [*self._locals(store), *self._body(store, " ".join(loops[outer:]))]
        return [*head[:-1], f"{head[-1]} {{", *(f"  {line}" for line in body), "}"]

    def _loop(self, axis: int, size: int, is_shared: bool) -> str:
        count = self._size(size)
        start, end = (f"{count} * part / parts", f"{count} * (part + 1) / parts")
        if not is_shared:
            start, end = "0", count
        return f"for (int64_t i{axis} = {start}, end = {end}; i{axis} < end; i{axis}++)"

    def _locals(self, store: Store) -> list[str]:
        lines = []
        for i, local in enumerate(store.earlier):
            lines.append(f"const {NUMBER_TYPES[self.dtype]} v{i} = {self._text(local.term)};")
            if local.is_stored:
                self.results.append(f"out{i}")
                lines.append(self._assignment(f"out{i}[{self._text(store.target)}]", f"v{i}"))
        return lines

    def _body(self, store: Store, inner_loops: str) -> list[str]:
        value = self._text(store.source.term)
        place = f"out[{self._text(store.target)}]"
        way = store.way.removeprefix("scatter_")
        if way in ("assign", "update"):
            return [self._assignment(place, value)]
        if way.startswith("argsort"):
            return self._sort(store, place, value)
        if way != store.way:
            old = f"of_half({place})" if self.dtype == "float16" else place
            new = expression(_COMBINING[way], [old, value], self.dtype, self.dtype, {})
            return [self._assignment(place, new)]
        wide = "float64" if "float" in self.dtype else self.dtype
        step = f"total = {expression(_COMBINING[way], ['total', value], wide, wide, {})};"
        lines = [f"{NUMBER_TYPES[wide]} total = {number(_identity(way, wide), wide)};"]
        if way.startswith("cum"):
            return [*lines, f"{inner_loops} {{ {step} {self._assignment(place, 'total')} }}"]
        if way != "mean":
            return [*lines, f"{inner_loops} {step}", self._assignment(place, "total")]
        counted = self._text(store.counted) if store.counted else "1"
        divisor = "count" if wide == "float64" and not store.counted else "(count ? count : 1)"
        return [
            *lines,
            "int64_t count = 0;",
            f"{inner_loops} {{ {step} count += {counted}; }}",
            self._assignment(place, f"total / {divisor}"),
        ]

    def _sort(self, store: Store, place: str, key: str) -> list[str]:
        line = f"i{store.source.rank - 1}"
        count = self._size(store.source.shape[-1])
        return [
            f"#define PLACE({line}) {place}",
            f"#define KEY({line}) {key}",
            f"SORT_PLACES({count}, {int(store.way == 'argsort_down')});",
            "#undef PLACE",
            "#undef KEY",
        ]

    def _assignment(self, place: str, value: str) -> str:
        return f"{place} = to_half({value});" if self.dtype == "float16" else f"{place} = {value};"

    def _text(self, term: Term) -> str:
        if term.op == "linear":
            return self._linear(term.detail)
        if term.op == "local":
            return f"v{term.detail}"
        if term.op == "number":
            return f"({number(term.detail, term.dtype)})"
        operands = list(map(self._text, term.operands))
        if term.op != "read":
            attrs = {name: x for name, x in term.detail or () if name != "dtype"}
            return expression(term.op, operands, term.operands[-1].dtype, term.dtype, attrs)
        self.tensors.setdefault(term.detail, term.dtype)
        element = f"t{list(self.tensors).index(term.detail)}[{operands[0]}]"
        wrappers = {"float16": "of_half({})", "bool": "({} != 0)"}
        return wrappers.get(term.dtype, "{}").format(element)

    def _linear(self, function: Linear) -> str:
        parts = [self._size(function.offset)] if function.offset else []
        for axis, stride in enumerate(function.strides):
            if stride:
                parts.append(f"(i{axis})" if stride == 1 else f"(i{axis}) * {self._size(stride)}")
        return f"({' + '.join(parts) or 0})"

    def _size(self, size: int) -> str:
        if not is_open(size):
            return f"{size}LL"
        if size not in self.sizes:
            self.sizes.append(size)
        return f"s{self.sizes.index(size)}"


def _shared_axis(shape: Shape) -> int:
    sizes = usual(shape)
    long = (axis for axis, size in enumerate(sizes) if size >= _WORTH_SHARING)
    return next(long, max(range(len(sizes)), key=sizes.__getitem__, default=-1))


def _identity(way: str, dtype: str) -> float:
    if way not in ("max", "min"):
        return int(_COMBINING[way] == "multiply")
    if dtype == "bool":
        return way == "min"
    least, greatest = -math.inf, math.inf
    if "int" in dtype:
        least = np.iinfo(dtype).min
        greatest = np.iinfo(dtype).max
    return least if way == "max" else greatest
