"""The places of each line's first few elements in sorted order, or of them all.

Each lane keeps a sorted list of the best that it has seen. A vector that could enter one waits in
a second list, and a full second list is sorted and merged in by Batcher's bitonic network, whose
comparisons are the same in every lane. Equal elements keep their order, and a NaN is the largest.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...graph.sizes import ceil_div
from ...graph.workloads import NUMBERS, Top, Workload
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share, vector_width
from ..estimates import Work, words
from ..family import BareFamily, Knob, Knobs
from ..spec import Config, Cpu

MOST_PLACES = 1 << 16  # of a line; its lists then take 8 MB with AVX2


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class _Shape:
    """With `along`, a vector holds neighbours in one line. Else each lane has a line of its own."""

    w: Top
    along: bool
    lanes: int

    @staticmethod
    def of(w: Top, config: Config) -> "_Shape":
        batch, length, columns = w.shape
        along = bool(config["along"])
        lanes = max(config["lanes"] // words(w), 1)
        return _Shape(w, along, vector_width(lanes, length if along else batch * columns))

    @property
    def steps(self) -> int:
        return ceil_div(self.w.shape[1], self.lanes) if self.along else self.w.shape[1]

    @property
    def size(self) -> int:
        """The length of a lane's list."""
        return _power_of_two(min(self.w.count, self.steps))

    @property
    def lie_together(self) -> bool:
        return self.along or self.w.channels >= self.lanes

    @property
    def groups(self) -> int:
        batch, _, columns = self.w.shape
        if self.lie_together:
            return batch * ceil_div(columns, self.lanes)
        return ceil_div(batch * columns, self.lanes)


class TopFamily(BareFamily[Top]):
    name = "top"
    ops = ("top",)
    dtypes = tuple((dtype, dtype, index) for dtype in NUMBERS for index in ("int32", "int64"))
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    takes_open_sizes = False
    knobs = dict(BareFamily.knobs, along=Knob(1, least=0))

    def shape_refusal(self, w: Top) -> str | None:
        return f"gives {MOST_PLACES} places of a line at most" if w.count > MOST_PLACES else None

    def config_refusal(self, w: Top, config: Config) -> str | None:
        if config["along"] and w.channels > 1:
            return "runs along a line only if that is the last axis"
        return super().config_refusal(w, config)

    def propose(self, w: Top, in_layout: str, out_layout: str, cpu: Cpu) -> Iterable[Knobs]:
        return [{"chunks": cpu.threads, "along": along} for along in (0, 1)]

    def variety(self, config: Config) -> Hashable:
        return config["along"]

    def usual_operands(self, workload: Workload, rng: np.random.Generator) -> dict[int, np.ndarray]:
        return {0: rng.integers(1 << 24, size=math.prod(workload.shape))}

    def work(self, w: Top, config: Config, cpu: Cpu) -> Work:
        s = _Shape.of(w, config)
        # In a line of no order, the nth element is among the best so far about count times in n.
        enter = w.count * (2 if s.along else s.lanes)
        merges = min(s.steps, s.size + enter * math.log(1 + s.steps / enter)) / s.size
        levels = s.size.bit_length()
        longest = _power_of_two(w.count)
        exchanges = merges * (s.size / 2 * levels * (levels + 1) / 2 + 4 * levels)
        exchanges += s.along * longest * longest.bit_length() * 1.5
        reading = s.steps * (8 if s.lie_together else 8 + s.lanes)
        writing = w.count * (1 if s.along else s.lanes)
        cycles = s.groups * (reading + 7 * exchanges + 2 * writing)
        return Work(cycles, min(config["chunks"], s.groups))

    def compute(self, b: Builder, w: Top, config: Config, arrays: Sequence[Array]) -> None:
        data, out = arrays
        s = _Shape.of(w, config)
        chunks = min(config["chunks"], s.groups)
        with b.parallel(chunks) as (chunk,):
            lists = _Lists(b, s.lanes, words(w), 2 * _power_of_two(w.count))
            first, count = share(b, s.groups, chunks, chunk)
            with b.loop(count, first) as group:
                lines = _lines(b, s, group)
                _keep_best(b, s, lists, _reader(b, s, lists, data, lines))
                if s.along:
                    lists.join_lanes(s.size, _power_of_two(w.count))
                starts = [b.index(i * (w.count * w.channels) + column) for i, column in lines]
                with b.loop(w.count) as rank:
                    for lane, start in enumerate(starts):
                        place = b.cast(lists.place(rank, lane), out.dtype, 1)
                        b.store(out, start + rank * w.channels, place)


class _Entry(NamedTuple):
    """Vectors of integers. No two entries of a line are equal, so any sort is a stable one."""

    key: Expr
    place: Expr


class _Lists:
    """A list of entries for each lane."""

    def __init__(self, b: Builder, lanes: int, words: int, size: int) -> None:
        self.b = b
        self.lanes = lanes
        self._words = words
        self.element = f"int{32 * words}"
        self._memory = b.allocate(2 * size * lanes * words)
        self.most = b.number(np.iinfo(self.element).max, self.element, lanes)
        self.worst = _Entry(self.most, self.most)

    def __getitem__(self, i: Expr) -> _Entry:
        b = self.b
        floats = self.lanes * self._words
        held = (b.load(self._memory, (2 * i + part) * floats, floats) for part in (0, 1))
        return _Entry(*(b.let(b.bits(part, self.element, self.lanes)) for part in held))

    def __setitem__(self, i: Expr, entry: _Entry) -> None:
        b = self.b
        floats = self.lanes * self._words
        for part, value in enumerate(entry):
            b.store(self._memory, (2 * i + part) * floats, b.bits(value, "float32", floats), floats)

    def place(self, i: Expr, lane: int) -> Expr:
        at = ((2 * i + 1) * self.lanes + lane) * self._words
        return self.b.bits(self.b.load(self._memory, at, self._words), self.element, 1)

    def _exchange(self, start: int, size: int, half: Expr, mirrored: bool) -> None:
        """Put pairs in order: those `half` apart, or else the ends of each run of twice that."""
        b = self.b
        tir = self.b.tir
        with b.loop(size // 2) as pair:
            low = b.index(pair + (pair & -half))
            i = b.index(start + low)
            j = b.index(start + (low ^ (2 * half - 1 if mirrored else half)))
            x = self[i]
            y = self[j]
            stays = tir.Or(x.key < y.key, tir.And(tir.EQ(x.key, y.key), x.place < y.place))
            self[i] = _Entry(b.min(x.key, y.key), tir.Select(stays, x.place, y.place))
            self[j] = _Entry(b.max(x.key, y.key), tir.Select(stays, y.place, x.place))

    def _finish(self, start: int, size: int, levels: Expr) -> None:
        """Sort runs of 2 ** levels that rise and then fall."""
        b = self.b
        with b.loop(levels) as level:
            self._exchange(start, size, b.index(b.integer(1) << (levels - 1 - level)), False)

    def sort(self, start: int, size: int) -> None:
        b = self.b
        with b.loop(size.bit_length() - 1) as level:
            self._exchange(start, size, b.index(b.integer(1) << level), True)
            self._finish(start, size, level)

    def merge(self, size: int, kept: int) -> None:
        """Merge the first two sorted runs of `size`. Only the first `kept` end up in order."""
        self._exchange(0, 2 * size, size, True)
        self._finish(0, kept, size.bit_length() - 1)

    def join_lanes(self, size: int, wanted: int) -> None:
        """Give every lane the best of them all."""
        b = self.b
        for bit in range(self.lanes.bit_length() - 1):
            others = [lane ^ (1 << bit) for lane in range(self.lanes)]
            with b.loop(size) as i:
                self[size + i] = _Entry(*(b.shuffle([part], others) for part in self[i]))
            self.merge(size, size := min(2 * size, wanted))


def _lines(b: Builder, s: _Shape, group: Expr) -> list[tuple[Expr, Expr]]:
    """The matrix and the column of each of a group's lines. The last group may overlap."""
    batch, _, columns = s.w.shape
    lanes = s.lanes
    if s.along:
        return [(group, 0)]
    if s.lie_together:
        vectors = ceil_div(columns, lanes)
        column = b.index(b.min(b.mod(group, vectors) * lanes, columns - lanes))
        return [(b.div(group, vectors), column + lane) for lane in range(lanes)]
    first = b.index(b.min(group * lanes, batch * columns - lanes))
    return [(b.div(first + lane, columns), b.mod(first + lane, columns)) for lane in range(lanes)]


def _reader(
    b: Builder, s: _Shape, lists: _Lists, data: Array, lines: list[tuple[Expr, Expr]]
) -> Callable[[Expr], _Entry]:
    _, length, columns = s.w.shape
    lanes = s.lanes
    starts = [b.index(matrix * (length * columns) + column) for matrix, column in lines]

    def read(step: Expr) -> _Entry:
        row = b.index(b.min(step * lanes, length - lanes) if s.along else step)
        if s.lie_together:
            value = b.load(data, starts[0] + row * columns, lanes)
        else:
            value = b.gathered(data, [start + row * columns for start in starts])
        places = b.ramp(row, 1, lanes) if s.along else b.splat(b.integer(row), lanes)
        entry = _Entry(_key(b, s, lists, value), b.let(b.cast(places, lists.element, lanes)))
        if not (s.along and length % lanes):
            return entry
        is_new = b.let(b.ramp(b.index(row - step * lanes), 1, lanes)) >= 0
        return _Entry(*(b.let(b.tir.Select(is_new, part, lists.most)) for part in entry))

    return read


def _key(b: Builder, s: _Shape, lists: _Lists, value: Expr) -> Expr:
    """An integer that is least for what comes first."""
    dtype = s.w.dtypes[0]
    element = lists.element
    select = b.tir.Select
    key = b.let(b.bits(value, element, s.lanes))
    zero = b.number(0, element, s.lanes)
    if "float" in dtype:
        size = b.let(key & lists.most)
        infinite = b.number(int(np.array(np.inf, dtype).view(element)), element, s.lanes)
        key = b.let(select(size > infinite, lists.most, select(key < zero, zero - size, size)))
    return b.let(~key) if s.w.largest_first else key


def _keep_best(b: Builder, s: _Shape, lists: _Lists, read: Callable[[Expr], _Entry]) -> None:
    size = s.size
    lanes = s.lanes
    with b.loop(size) as i:
        lists[i] = lists.worst
    waiting = b.register(b.integer(0))
    bound = b.register(lists.most)
    with b.loop(s.steps) as step:
        entry = read(step)
        no, yes = (b.number(n, lists.element, lanes) for n in (0, 1))
        beats = b.across(b.let(b.tir.Select(entry.key < bound.value, yes, no)), lanes, b.max)
        enters = b.cast(b.first_lane(beats, lanes), "int32", 1) > 0
        lists[b.index(size + waiting.value)] = entry
        b.assign(waiting, waiting.value + b.select(b.tir.Or(enters, b.integer(step) < size), 1, 0))
        with b.when(b.tir.Or(waiting.value >= size, b.integer(step) >= s.steps - 1)):
            filled = b.index(waiting.value)
            with b.loop(size - filled, size + filled) as i:
                lists[i] = lists.worst
            lists.sort(size, size)
            lists.merge(size, size)
            b.assign(waiting, b.integer(0))
            if s.along:  # the lanes together have enough that are no worse than this
                last = lists[ceil_div(s.w.count, lanes) - 1].key
                b.assign(bound, b.across(last, lanes, b.max))
            else:
                b.assign(bound, lists[s.w.count - 1].key)
