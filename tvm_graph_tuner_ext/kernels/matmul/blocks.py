"""A dense layer whose weights are codes of 4 or 8 bits in blocks. They are widened in registers.

Where the file allows it, each block of the data is rounded to bytes with a scale of its own, and
its product is one of integers. Otherwise the codes become floats.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ...graph.sizes import ceil_div, smaller
from ...graph.workloads import Conv, Weighted
from .. import estimates
from ..emit.builder import LINE_FLOATS, Array, Builder, Expr, Register
from ..emit.dots import Dot, add_pairs
from ..emit.functions import WHOLE
from ..emit.gemm import Tiles, tiles_of
from ..emit.tensors import Output, View, as_image, copy_floats, odd_lines, share
from ..estimates import Work
from ..family import FLOAT32, LANES, Family, Knob, Knobs, doubling
from ..product import SPLITS
from ..spec import Config, Cpu
from ..streams import side_by_side, stream_count
from .block_panels import BlockPanels

_LARGEST_BYTE = 127
_CHAINS = 8  # of multiply-adds that keep a core busy
_WORDS_AT_ONCE = 4  # the products of more would overflow sums of 16 bits
_REGISTERS_EACH = 3  # that a vector of one row's results needs
_AHEAD = 512  # words between those that are read and those that are fetched

# The number of each unit of a block, and the vectors of codes that meet it.
Steps = Iterator[tuple[Expr, list[Expr]]]


class BlockDense(Family[Conv]):
    """Threads share the panels. Each copies the rows, `group` tiles at a time."""

    name = "blocks"
    ops = ("dense",)
    dtypes = (FLOAT32,)
    versions = dict(sse=(2, 3, 4), avx2=(2, 3, 4), avx512=(2, 3, 4), neon=(2, 3, 4))
    knobs = dict(
        lanes=LANES, vectors=Knob(4), pixels=Knob(12), group=Knob(256, doubling), splits=SPLITS
    )
    keeps_narrow = True

    def __init__(self, dot: Dot | None = None) -> None:
        if dot:
            self.name = f"{self.name}_{dot.name}"
            self.dot = dot

    def runs_on(self, cpu: Cpu) -> bool:
        return super().runs_on(cpu) and (not self.dot or cpu.lanes in self.dot.widths)

    def shape_refusal(self, w: Conv) -> str | None:
        if not w.storage or not w.storage.block or w.storage.block % LINE_FLOATS:
            return f"takes only weights in blocks of a multiple of {LINE_FLOATS}"
        if self.dot and not w.storage.rounds:
            return "rounds the data, which the file does not allow"
        if self.dot and w.storage.bits > self.dot.most_bits:
            return f"takes codes of {self.dot.most_bits} bits at most"
        return None

    def config_refusal(self, w: Conv, config: Config) -> str | None:
        return "needs at least 4 lanes" if config["lanes"] < 4 else None

    def suits(self, config: Config, cpu: Cpu) -> bool:
        return config["pixels"] <= self._most_pixels(config["vectors"], cpu)

    def _most_pixels(self, vectors: int, cpu: Cpu) -> int:
        """Integers need a sum for the block beside that for the row."""
        if self.dot:
            return (cpu.registers - 2 * vectors - 2 - self.dot.spare) // (2 * vectors)
        return min((cpu.registers - 4 * vectors - 2) // vectors, 8)

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        for vectors in (1, 2, 3):
            pixels = min(self._most_pixels(vectors, cpu), 8)
            if pixels > 0 and (vectors - 1) * cpu.lanes < w.channels:
                row = w.shape[1] // (self.dot.count if self.dot else 1)
                group = min(max(estimates.near_cache(cpu) // (2 * row * pixels), 2), 256)
                yield dict(vectors=vectors, pixels=pixels, group=group, splits=cpu.threads)

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        packing = self._packing(w, config)
        tiles = Tiles(w.shape[3], config["pixels"])
        vectors = config["vectors"]
        steps = packing.words * packing.steps
        products = steps * (self.dot.cycles if self.dot else 1) + (3 if self.dot else 0)
        widening = steps * (1.5 if self.dot else 3)
        block = (
            tiles.total * (products * vectors + steps / 2) + tiles.count * widening * vectors
        ) / 2
        words = packing.panels * packing.blocks * packing.shape[2] * packing.width
        passes = ceil_div(tiles.count, config["group"])
        moved = estimates.weights(words, passes, config["splits"], cpu)
        cycles = estimates.overlapped(packing.panels * packing.blocks * block, moved)
        return Work(cycles, min(config["splits"], packing.panels))

    def variety(self, config: Config) -> Hashable:
        return config["vectors"]

    def packing(self, workload: Weighted, config: Config) -> BlockPanels:
        return self._packing(as_image(workload), config)

    def _packing(self, w: Conv, config: Config) -> BlockPanels:
        assert w.storage is not None
        width = config["vectors"] * config["lanes"]
        count = self.dot.count if self.dot else 1
        is_signed = bool(self.dot and self.dot.data == "int8" and w.storage.bits == 8)
        return BlockPanels(w.channels, w.shape[1], w.storage, width, count, is_signed)

    def emit(
        self, b: Builder, w: Conv, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        packing = self._packing(w, config)
        lanes = config["lanes"]
        rows = w.shape[3]
        tiles = tiles_of(rows, config["pixels"], is_line=True)
        group = smaller(config["group"], tiles.count)
        splits = min(config["splits"], packing.panels)
        streams = stream_count(rows, packing.panels, _REGISTERS_EACH * config["vectors"], config)
        if not self.dot:  # widening to floats takes longer than reading
            streams = 1
        store = out.store_clipped if w.channels % packing.width else out.store
        with b.parallel(splits) as (split,), b.loop(ceil_div(tiles.count, config["group"])) as i:
            first_tile = b.index(i * config["group"])
            count = b.index(b.min(b.size(tiles.count) - first_tile, config["group"]))
            first_row = b.index(tiles.start(b, first_tile))
            product = _Product(b, packing, lanes, self.dot, weight)
            copies = b.allocate(group * tiles.size * product.stride)
            with b.loop(b.index(tiles.end(b, first_tile + count) - first_row)) as row:
                source = data.array, b.index((first_row + row) * packing.depth)
                product.copy_row(source, copies, b.index(row * product.stride))

            def write(panels: list[Expr], row: Expr = 0, size: int = 1) -> None:
                origin = b.index((row - first_row) * product.stride)
                columns = zip(*product.tile(copies, origin, size, panels))
                places = itertools.product(panels, range(0, packing.width, lanes))
                for (panel, offset), column in zip(places, columns):
                    store(0, b.index(panel * packing.width + offset), row, column, lanes)

            own = share(b, packing.panels, splits, split)
            first_panel, panels = side_by_side(b, rows, streams, own, write)
            with b.loop(panels, first_panel) as panel, b.loop(count, first_tile) as tile:
                tiles.visit(b, tile, partial(write, [panel]))


@dataclass(frozen=True)
class _Product:
    """A row's copy has its numbers in whole blocks. Rounded, each block's scale and sum follow."""

    b: Builder
    packing: BlockPanels
    lanes: int
    dot: Dot | None
    weight: Array

    @property
    def units(self) -> int:
        """The 32-bit units in a block of a row's copy."""
        return self.packing.storage.block // self.packing.count

    @property
    def stride(self) -> int:
        return odd_lines(self.packing.blocks * (self.units + (2 if self.dot else 0)))

    def copy_row(self, source: tuple[Array, Expr], copies: Array, start: Expr) -> None:
        b = self.b
        packing = self.packing
        padding = -packing.depth % packing.storage.block
        if padding or not self.dot:
            floats = (b.allocate(packing.depth + padding), 0) if self.dot else (copies, start)
            copy_floats(b, floats[0], floats[1], packing.depth, self.lanes, source)
            copy_floats(b, floats[0], floats[1] + packing.depth, padding, self.lanes, 0.0)
            source = floats
        if self.dot:
            with b.loop(packing.blocks) as block:
                first = b.index(source[1] + block * packing.storage.block)
                self._round(
                    self.dot, source[0], first, copies, b.index(start + block * (self.units + 2))
                )

    def _round(self, dot: Dot, source: Array, first: Expr, copies: Array, start: Expr) -> None:
        b = self.b
        lanes = self.lanes
        offsets = range(0, self.packing.storage.block, lanes)
        largest = b.splat(0, lanes)
        for offset in offsets:
            largest = b.let(
                b.maximum(largest, b.let(b.tir.abs(b.load(source, first + offset, lanes))))
            )
        largest = b.across(largest, lanes, b.maximum)
        most = b.splat(_LARGEST_BYTE, lanes)
        factor = b.let(most / b.max(largest, b.splat(1e-35, lanes)))
        total = b.splat(0, lanes)
        for offset in offsets:
            rounded = b.let(b.tir.nearbyint(b.load(source, first + offset, lanes) * factor))
            total = b.let(total + rounded)
            numbers = b.cast(b.bits(b.let(rounded + WHOLE), "int32", lanes), dot.weight, lanes)
            count = lanes // dot.count
            b.store(copies, start + offset // dot.count, b.bits(numbers, "float32", count), count)
        total = b.across(total, lanes, lambda x, y: x + y)
        scale = b.let(largest / most)
        if self.packing.storage.has_zeros:
            correction = b.let(total * scale)
        else:  # the integer with which the block's sums begin
            whole = b.cast(b.let(total * float(-self.packing.middle)), "int32", lanes)
            correction = b.let(b.bits(whole, "float32", lanes))
        for place, value in enumerate((scale, correction), self.units):
            b.store(copies, start + place, b.first_lane(value, lanes))

    def tile(self, copies: Array, origin: Expr, rows: int, panels: list[Expr]) -> list[list[Expr]]:
        """The results of some rows, each as the panels' vectors."""
        b = self.b
        packing = self.packing
        vectors = len(panels) * packing.width // self.lanes
        # Few rows of floats have several sums each, or every step would wait for the last.
        ways = 1 if self.dot else max(_CHAINS // (rows * vectors), 1)
        sums = [self._registers([b.splat(0, self.lanes)] * rows, vectors) for _ in range(ways)]
        length = packing.shape[2] * packing.width
        with b.loop(packing.blocks) as block:
            starts = [b.index((panel * packing.blocks + block) * length) for panel in panels]
            at = b.index(origin + block * (self.units + (2 if self.dot else 0)))
            places = [at + row * self.stride for row in range(rows)]
            if self.dot:
                self._integers(self.dot, sums[0], copies, places, starts)
            else:
                self._floats(sums, copies, places, starts)
        return [
            [b.let(sum((x.value for x in others), first.value)) for first, *others in zip(*row)]
            for row in zip(*sums)
        ]

    def _registers(self, values: Sequence[Expr], vectors: int) -> list[list[Register]]:
        return [[self.b.register(value) for _ in range(vectors)] for value in values]

    def _row(self, starts: list[Expr], row: int, element: str = "float32") -> list[Expr]:
        """The vectors of one row of each panel's block."""
        b = self.b
        width = self.packing.width
        firsts = [start + row * width for start in starts]
        is_asked_for = row % max(LINE_FLOATS // width, 1)  # with the row before it
        offsets = () if is_asked_for else range(0, width, LINE_FLOATS)
        for first, offset in itertools.product(firsts, offsets):
            b.prefetch(self.weight, first + (offset + _AHEAD))
        places = itertools.product(firsts, range(0, width, self.lanes))
        loads = (b.load(self.weight, first + offset, self.lanes) for first, offset in places)
        return [b.let(b.bits(value, element, self.lanes)) for value in loads]

    @contextmanager
    def _loop_of_steps(self, starts: list[Expr], unrolls: bool = True) -> Iterator[Steps]:
        """A loop through a block, by runs of words. Unless it `unrolls`, a run is a loop too."""
        b = self.b
        packing = self.packing
        together = min(packing.words, _WORDS_AT_ONCE)
        together = together if packing.words % together == 0 else 2

        def in_a_loop(first_word: Expr) -> Steps:
            with b.loop(together, first_word) as word:
                yield from self._steps(starts, word, 1)

        with b.loop(packing.words // together) as i:
            yield (
                self._steps(starts, i * together, together) if unrolls else in_a_loop(i * together)
            )

    def _steps(self, starts: list[Expr], first_word: Expr, count: int) -> Steps:
        b = self.b
        packing = self.packing
        bits = packing.storage.bits
        mask = sum((2**bits - 1) << slot * 32 // packing.count for slot in range(packing.count))
        firsts = [b.index(start + first_word * packing.width) for start in starts]
        unit = b.index(first_word * packing.steps)
        for word in range(count):
            words = self._row(firsts, word, "int32")
            for step in range(packing.steps):
                codes = words
                if packing.steps > 1:
                    shift = b.number(step * bits, "int32", self.lanes)
                    ones = b.number(mask, "int32", self.lanes)
                    codes = [b.let((x >> shift if step else x) & ones) for x in words]
                yield unit + (word * packing.steps + step), codes

    def _floats(
        self,
        sums: list[list[list[Register]]],
        copies: Array,
        places: list[Expr],
        starts: list[Expr],
    ) -> None:
        b = self.b
        packing = self.packing
        scales = self._row(starts, packing.words)
        if packing.storage.has_zeros:
            offsets = self._row(starts, packing.words + 1)
        else:
            offsets = [b.let(scale * float(-packing.middle)) for scale in scales]
        with self._loop_of_steps(starts) as steps:
            for number, (unit, codes) in enumerate(steps):
                parts = zip(codes, scales, offsets)
                weights = [
                    b.let(b.to_float(x, self.lanes) * scale + offset) for x, scale, offset in parts
                ]
                for row, place in zip(sums[number % len(sums)], places):
                    x = b.let(b.splat(b.load(copies, place + unit), self.lanes))
                    for total, weight in zip(row, weights):
                        b.assign(total, x * weight + total.value)

    def _integers(
        self,
        dot: Dot,
        sums: list[list[Register]],
        copies: Array,
        places: list[Expr],
        starts: list[Expr],
    ) -> None:
        b = self.b
        lanes = self.lanes
        packing = self.packing

        def spread(place: Expr) -> Expr:
            return b.let(b.splat(b.load(copies, place), lanes))

        zeros = [b.number(0, "int32", lanes)] * len(places)
        if packing.storage.has_zeros:
            firsts = zeros
        else:
            firsts = [b.bits(spread(place + self.units + 1), "int32", lanes) for place in places]
        block_sums = self._registers(firsts, len(sums[0]))
        # LLVM would put the rows' short sums one after another, and spill the codes.
        unrolls = len(places) == 1 or not dot.in_pairs
        with self._loop_of_steps(starts, unrolls) as steps:
            running = self._registers(zeros, len(sums[0])) if dot.in_pairs else block_sums
            for unit, codes in steps:
                for row, place in zip(running, places):
                    x = spread(place + unit)
                    for total, code in zip(row, codes):  # the codes are its unsigned operand
                        b.assign(total, dot.add(b, total.value, code, x, lanes))
            if dot.in_pairs:
                for total, pairs in zip(itertools.chain(*block_sums), itertools.chain(*running)):
                    b.assign(total, add_pairs(b, total.value, pairs.value, lanes))
        scales = self._row(starts, packing.words)
        offsets = self._row(starts, packing.words + 1) if packing.storage.has_zeros else []
        for totals, parts, place in zip(sums, block_sums, places):
            own = spread(place + self.units)
            for total, part, scale in zip(totals, parts, scales):
                b.assign(total, b.to_float(part.value, lanes) * b.let(scale * own) + total.value)
            for total, offset in zip(totals, offsets):
                b.assign(total, spread(place + self.units + 1) * offset + total.value)
