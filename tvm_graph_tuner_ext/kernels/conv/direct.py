"""Direct convolution, and dense: a matrix product over the pixels of the flattened plane.

A register tile is `pixels` output pixels by `vectors` vectors of output channels. Its input is read
one float at a time from an offset per pixel, so any layout, stride and width takes the same path.
The weights of one tile's channels form a panel.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...graph.sizes import ceil_div, is_open, larger, may_reach, most_usual, smaller
from ...graph.workloads import Conv, Weighted
from .. import estimates
from ..emit.builder import LINE_FLOATS, Array, Builder, Expr, Register
from ..emit.dots import Dot
from ..emit.gemm import Accumulators, largest_divisor, prefetch_share
from ..emit.tensors import (
    Output,
    View,
    as_image,
    channel_block,
    copy_floats,
    odd_lines,
    share,
    stage_rows,
    vector_width,
)
from ..estimates import FROM_CACHE, Work, near_cache
from ..family import CHUNKS, FLOAT32, LANES, PIXELS, Knob, Knobs, doubling, has_neon
from ..packing import Packing
from ..product import CHUNK_TILES, SPLITS, VECTORS, ProductFamily, divisions, register_tiles
from ..provider import Versions
from ..spec import Config, Cpu
from ..streams import side_by_side
from .direct_geometry import DirectGeometry, has_streams, is_pointwise
from .panels import Span

_FEW_WEIGHTS = 4096  # stay in the first cache
_FEW_ROWS = 2
_SMALL_BATCH = 4
_FEW_CHANNELS = 4
_LONGEST_STEP = 8  # input channels; with more, LLVM spills the sums of a large AVX-512 tile
_MOST_SPLITS = 16  # for the cache's sake; each copies its chunks' padding again
_INPUT_AHEAD = 32  # channels
_MOST_ADDRESSES = 9  # that stay in registers, one for each pixel of a tile
_FEWEST_SUMS = 8  # in a tile, to hide the latency of a multiply-add
_LANES_WITH_MASKS = 16
_STREAMS_STEP = 4  # input channels


class Direct(ProductFamily[Conv]):
    name = "direct"
    ops = ("conv2d", "dense")
    dtypes = (FLOAT32,)
    versions: Versions = dict(
        sse=(5, 6, 7, 8), avx2=(5, 6, 7, 8), avx512=(5, 6, 7, 8), neon=(6, 7, 8, 9)
    )
    knobs = dict(
        lanes=LANES,
        vectors=VECTORS,
        pixels=PIXELS,
        unroll=Knob(16, doubling),
        chunks=CHUNKS,
        splits=SPLITS,
        gather=Knob(1, least=0),
    )
    open_knobs = dict(chunk_tiles=CHUNK_TILES)
    prefetches = True  # the next panel of weights

    def config_refusal(self, w: Conv, config: Config) -> str | None:
        if config["gather"] and not (is_pointwise(w) or _is_line(w)):
            return "gathers only for a 1x1 conv with no padding, or along one line"
        return super().config_refusal(w, config)

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        if not w.is_channelwise:  # there all but one lane of a vector would multiply zeros
            yield from self.tilings(w, in_layout, cpu)

    def tilings(self, w: Conv, in_layout: str, cpu: Cpu, dot: Dot | None = None) -> Iterator[Knobs]:
        block = channel_block(in_layout, w.shape[1])
        rows = math.prod(w.out_shape[2:])
        usual_rows = max(most_usual(rows), 1)
        inputs = most_usual(math.prod(w.shape[1:]))
        pointwise = is_pointwise(w)
        # A longer step gains a little, and takes longer to compile.
        unroll = 16 if pointwise and cpu.registers <= 16 and w.weight_shape[1] >= 256 else 8
        if cpu.lanes == 16 and w.shape[1] <= _FEW_CHANNELS:
            unroll = 16  # the whole window of a first layer
        if has_neon(cpu):
            unroll = 12  # a row of a first layer; `Geometry` cuts others down to one vector
        gather = int(pointwise and (w.strides != (1, 1) or block < min(cpu.lanes, w.shape[1])))
        # Padding is otherwise staged in whole lines, which each chunk would copy again.
        gather |= _is_line(w) and not pointwise and rows != 1
        thinning = math.prod(w.strides) if gather and pointwise else 1
        near = near_cache(cpu)
        weights = math.prod(w.weight_shape)
        # The share of the cache for a chunk's input, and the least splits. Weights that overflow
        # the cache are read for each chunk: so make the chunks few, or the splits fit.
        blockings = [(2, 1), (6, 1)]
        if weights > near:
            blockings += [(1, 1), (6, ceil_div(2 * weights, near))]
        tiles = register_tiles(w, rows, cpu, dot)
        if is_open(rows) and usual_rows == 1 and has_streams(w):
            # Streams make a narrow panel as fast on one row, and a batch reads it less often.
            tiles = [tile for tile in tiles if tile[1] >= _SMALL_BATCH] or tiles
        if not (pointwise or is_open(rows) or has_neon(cpu)):
            even = [(vectors, largest_divisor(w.out_shape[3], most)) for vectors, most in tiles]
            tiles += [
                tile for tile in even if tile not in tiles and math.prod(tile) >= _FEWEST_SUMS
            ]
        for (vectors, pixels), (part, splits) in itertools.product(tiles, blockings):
            chunks = ceil_div(inputs * part // thinning, near)
            length = 0
            if is_open(rows):
                length = max(near * thinning * usual_rows // (max(inputs, 1) * part * pixels), 1)
            for division in divisions(w, cpu, chunks, ceil_div(usual_rows, pixels), length):
                tile = {"vectors": vectors, "pixels": pixels, "unroll": unroll}
                if splits > 1 and (division["chunks"] > 1 or (length and chunks > 1)):
                    division["splits"] *= min(ceil_div(splits, division["splits"]), _MOST_SPLITS)
                yield {**tile, **division, "gather": gather}

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        g = DirectGeometry(w, config)
        batch = w.shape[0]
        chunks = g.chunks
        splits = g.splits
        depth = sum(last - first + 1 for _, first, last in g.spans) * math.prod(w.weight_shape[1:])
        depth = depth // g.panels
        last = estimates.product(g.tiles, g.last_vectors, depth, depth * g.width, g.by_lane)
        compute = batch * ((g.panels - 1) * g.cycles(depth) + last)
        if g.last_vectors < config["vectors"]:
            compute *= 1.01  # it has twice the code
        compute *= 1 + 0.25 / (g.unroll * g.taps)
        if g.tiles.size > _MOST_ADDRESSES and not (is_pointwise(w) or g.keeps_to_rows):
            compute *= 1.15
        if cpu.lanes == 16 and g.unroll > _LONGEST_STEP and g.tiles.size > _MOST_ADDRESSES:
            compute *= 2
        compute *= math.prod(g.imbalances(cpu.threads))
        inputs = math.prod(w.shape)
        block = channel_block(config.in_layout, w.shape[1])
        if config["gather"]:
            inputs //= math.prod(w.strides) if is_pointwise(w) else 1
            compute += 2.0 * inputs * splits / vector_width(config["lanes"], block)
        elif block < min(LINE_FLOATS, w.shape[1]) and w.shape[1] > 4:
            compute *= 1.03 if block >= config["lanes"] else 1.3
        if any(w.padding):
            compute += 0.3 * inputs * splits
        passes = g.panels / w.groups if inputs / batch / chunks > near_cache(cpu) else splits
        moved = FROM_CACHE * (inputs * passes + math.prod(w.out_shape))
        moved += estimates.weights(g.panels * depth * g.width, batch * chunks, splits, cpu)
        return Work(estimates.overlapped(compute, moved) + estimates.stores(w, config), g.items)

    def variety(self, config: Config) -> Hashable:
        return config["vectors"]

    def effect(self, w: Conv, config: Config) -> Hashable:
        g = DirectGeometry(w, config)
        return config["gather"], g.width, g.tiles.count, g.unroll, g.taps, g.chunks, g.splits

    def packing(self, workload: Weighted, config: Config) -> Packing:
        return DirectGeometry(as_image(workload), config).packing

    def emit(
        self, b: Builder, w: Conv, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        g = DirectGeometry(w, config)
        chunks = g.chunks
        splits = g.splits
        with b.parallel(w.shape[0], splits, chunks) as (image, split, chunk):
            first_tile, tiles = share(b, g.tiles.count, chunks, chunk)
            origin = b.index(data.offset(image, 0))
            reader = w
            if config["gather"] and not is_pointwise(w):
                data, origin = _gather_line(b, g, data, origin, first_tile, tiles)
                # As if a next line followed with no gap, so that no offset allows for one.
                reader = replace(w, strides=(1, w.strides[1]))
                data = replace(data, shape=(*data.shape[:3], w.out_shape[3] * w.strides[1]))
            elif config["gather"]:
                data, origin = _gather(b, g, data, origin, first_tile, tiles)
                reader = replace(w, strides=(1, 1), shape=data.shape)
            elif any(w.padding):
                data, origin = _stage(b, g, data, origin, first_tile, tiles, chunks)
            source = ChunkInput(reader, data, origin)
            item = (image, split, first_tile, tiles)

            def sums(_: Span, rows: int, vectors: int) -> Accumulators:
                return Accumulators(b, rows, vectors, config["lanes"], g.by_lane, width=g.width)

            multiply_chunk(b, g, source, weight, out, item, sums, self.prefetches)


class Streaming(Direct):
    """A row or two use each weight as it comes, so prefetches would only add loads."""

    name = "direct_streaming"
    versions = dict(sse=(1, 2, 3, 4), avx2=(1, 2, 3, 4), avx512=(1, 2, 3, 4), neon=(1, 2, 3, 4))
    prefetches = False

    def shape_refusal(self, w: Conv) -> str | None:
        has_more_rows = may_reach(math.prod(w.out_shape[2:]), _FEW_ROWS + 1)
        few = not has_more_rows and math.prod(w.weight_shape) > _FEW_WEIGHTS
        return None if few else f"takes {_FEW_ROWS} pixels at most, and many weights"

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        cycles, items = super().work(w, config, cpu)
        return Work(0.8 * cycles, items)


class ChunkInput(NamedTuple):
    """Where a chunk reads its input: as `reader` would, from `data` with pixel 0 at `origin`."""

    reader: Conv
    data: View
    origin: Expr


def multiply_chunk(
    b: Builder,
    g: DirectGeometry,
    source: ChunkInput,
    weight: Array,
    out: Output,
    item: tuple[Expr, ...],
    new_sums: Callable[[Span, int, int], Accumulators],
    prefetches: bool = True,
) -> None:
    """`item` is the image, the split, the chunk's first tile and its number of tiles.

    `new_sums` takes a panel's span, and a tile's pixels and vectors.
    """
    image, split, first_tile, tiles = item
    lanes = g.config["lanes"]
    one_row = partial(_multiply_row, b, g, source, weight, out, image, new_sums)
    own = share(b, g.panels, g.splits, split)
    first_panel, panels = side_by_side(b, g.rows, g.streams, own, one_row)
    # LLVM gives registers to the deepest loops first. Where stores go lane by lane, two
    # loops of one iteration put the product deeper than those.
    in_loops = out.channels % lanes or not out.takes_vectors(lanes)
    once = b.hidden_zero + 1 if g.by_lane and in_loops else 1
    with b.loop(panels, first_panel) as panel, b.loop(tiles) as tile:
        span = g.locate(b, panel)

        def write(vectors: int, pixel: Expr, size: int) -> None:
            if out.takes_vectors(lanes):
                for offset in range(0, vectors * lanes, min(out.line, max(lanes, out.view.block))):
                    out.prefetch(image, span.channel + offset, pixel, size)
            rows = _input_offsets(b, *source, pixel, size, g.keeps_to_rows)
            sums = new_sums(span, size, vectors)
            place = panel, span, tile
            fetches = prefetches and not (is_open(g.rows) and size <= _FEW_ROWS)  # as in Streaming

            def multiply(group: Expr) -> None:
                _multiply(b, g, sums, source.data, rows, weight, place, group, once, fetches)

            _each_group(b, g, span, sums, multiply)
            last = g.spans[-1 if vectors == g.last_vectors else -2]  # that this code is for
            for v in range(vectors):
                to = out
                if g.per_group and v == 0:
                    to = replace(out, keep=span.first * (out.channels // g.workload.groups))
                inside = last.channel + (v + 1) * lanes <= out.channels
                store = to.store if inside else to.store_clipped
                store(image, span.channel + v * lanes, pixel, sums.column(v), lanes)

        b.branch(
            g.last_vectors == g.config["vectors"] or (g.panels > 1 and panel < g.panels - 1),
            lambda: g.tiles.visit(b, first_tile + tile, partial(write, g.config["vectors"])),
            lambda: g.tiles.visit(b, first_tile + tile, partial(write, g.last_vectors)),
        )


def _multiply_row(
    b: Builder,
    g: DirectGeometry,
    source: ChunkInput,
    weight: Array,
    out: Output,
    image: Expr,
    new_sums: Callable[[Span, int, int], Accumulators],
    panels: list[Expr],
) -> None:
    """The only row of a dense layer, by several panels at once."""
    lanes = g.config["lanes"]
    vectors = g.config["vectors"]
    depth = g.workload.weight_shape[1]
    unroll = largest_divisor(g.unroll, _STREAMS_STEP)
    spans = [g.locate(b, panel) for panel in panels]
    tiles = [new_sums(span, 1, vectors) for span in spans]
    origin, rows = _input_offsets(b, *source, 0, 1)
    with b.loop(depth // unroll) as step:
        at = b.index(origin + source.data.offset(0, step * unroll))
        for panel, sums in zip(panels, tiles):
            start = b.index((panel * depth + step * unroll) * g.width)
            sums.multiply(source.data.array, at, rows, range(unroll), weight, start)
    store = out.store_clipped if out.channels % g.width else out.store
    for span, sums in zip(spans, tiles):
        for v in range(vectors):
            store(image, b.index(span.channel + v * lanes), 0, sums.column(v), lanes)


def _each_group(
    b: Builder, g: DirectGeometry, span: Span, sums: Accumulators, multiply: Callable[[Expr], None]
) -> None:
    """Multiply by the inputs of each group in a panel.

    A lane has weights of zero for the other groups, which do not cancel a NaN or an infinity. So
    AVX-512 masks those lanes, which costs it nothing. Elsewhere each group's float sums begin
    afresh, and those of the groups before it wait in memory.
    """
    if all(each.first == each.last for each in g.spans):
        return multiply(span.first)
    groups = b.index(span.last + 1 - span.first)
    if sums.dot and not sums.dot.is_float:
        with b.loop(groups, span.first) as group:
            return multiply(group)
    lanes = sums.lanes
    size = g.workload.channels // g.workload.groups

    def places(group: Expr, vector: int) -> Expr:
        """The positions of a vector's lanes among the group's channels."""
        return b.let(b.ramp(b.index(span.channel + vector * lanes - group * size), 1, lanes))

    if lanes == _LANES_WITH_MASKS:
        with b.loop(groups, span.first) as group:
            unsigned = (b.bits(places(group, v), "uint32", lanes) for v in range(sums.vectors))
            sums.masks = [place < b.number(size, "uint32", lanes) for place in unsigned]
            return multiply(group)
    finished = b.allocate(len(sums.sums) * g.width)

    def merge(group: Expr, take: Callable[[Register, int, Expr], None]) -> None:
        """Give `take` each vector, with its lanes before the group's taken from memory."""
        for v in range(sums.vectors):
            lane = places(group, v)
            for r, row in enumerate(sums.sums):
                at = r * g.width + v * lanes
                # Or LLVM would make a masked store of this, which is slow on AMD.
                earlier = b.load(finished, at + b.hidden_zero, lanes)
                take(row[v], at, b.tir.Select(lane >= 0, row[v].value, earlier))

    def set_aside(total: Register, at: int, value: Expr) -> None:
        b.store(finished, at, value, lanes)
        b.assign(total, b.splat(0, lanes))

    with b.loop(groups, span.first) as group:
        multiply(group)
        with b.when(group < span.last):
            merge(group, set_aside)
    with b.when(span.first < span.last):
        merge(span.last, lambda total, _, value: b.assign(total, value))


def _is_line(w: Conv) -> bool:
    """Whether it is a conv1d."""
    return w.shape[2] == w.window[0] == 1 and not w.padding[0] + w.padding[2]


def _gather_line(
    b: Builder, g: DirectGeometry, data: View, origin: Expr, first_tile: Expr, tiles: Expr
) -> tuple[View, Expr]:
    """Like `_gather`, for the span of a padded line that a chunk reads."""
    w = g.workload
    lanes = g.config["lanes"]
    size = odd_lines(w.shape[1])
    stride = w.strides[1]
    span = (w.window[1] - 1) * w.dilation[1] + 1
    most = (ceil_div(g.tiles.count, g.chunks) * g.tiles.size - 1) * stride + span
    gathered = View(b, b.allocate(most * size), (1, size, 1, most), size)
    first = b.index(g.tiles.start(b, first_tile) * stride)
    count = b.index((g.tiles.end(b, first_tile + tiles) - 1) * stride + span - first)
    with b.loop(w.shape[1] // data.block) as plane, b.loop(count) as i:
        x = b.index(first + i - b.size(w.padding[1]))
        target = b.index(i * size + plane * data.block)
        source = (data.array, b.index(origin + plane * data.plane + x * data.block))
        b.branch(
            b.within(x, w.shape[3]),
            lambda: copy_floats(b, gathered.array, target, data.block, lanes, source),
            lambda: copy_floats(b, gathered.array, target, data.block, lanes, 0.0),
        )
    return gathered, b.index(first * -size)


def _gather(
    b: Builder, g: DirectGeometry, data: View, origin: Expr, first_tile: Expr, tiles: Expr
) -> tuple[View, Expr]:
    """Copy the pixels that a chunk reads, as NHWC. Returns them, and where pixel 0 would be."""
    w = g.workload
    # An odd number of lines apart, the pixels of a tile fall in different sets of the cache.
    size = odd_lines(w.shape[1])
    most = ceil_div(g.tiles.count, g.chunks) * g.tiles.size
    gathered = View(b, b.allocate(most * size), (1, size, 1, most), size)
    first = b.index(g.tiles.start(b, first_tile))
    count = b.index(g.tiles.end(b, first_tile + tiles) - first)
    with b.loop(w.shape[1] // data.block) as plane, b.loop(count) as i:
        start, (own,) = _input_offsets(b, w, data, origin + plane * data.plane, first + i, 1)
        target = b.index(i * size + plane * data.block)
        source = (data.array, start + own)
        copy_floats(b, gathered.array, target, data.block, g.config["lanes"], source)
    return gathered, b.index(first * -size)


def _stage(
    b: Builder,
    g: DirectGeometry,
    data: View,
    origin: Expr,
    first_tile: Expr,
    tiles: Expr,
    chunks: int,
) -> tuple[View, Expr]:
    """Copy the rows that a chunk reads, padded. Returns them, and where row 0 would be."""
    w = g.workload
    out_height, out_width = w.out_shape[2:]
    span = (w.window[0] - 1) * w.dilation[0] + 1
    pixels = ceil_div(g.tiles.count, chunks) * g.tiles.size
    most = smaller(out_height - 1, ceil_div(pixels - 1, out_width)) * w.strides[0] + span
    shape = (1, w.shape[1], most, w.shape[3] + w.padding[1] + w.padding[3])
    array = b.allocate(g.spare + math.prod(shape))
    staged = View(b, Array(array.buffer, array.start + g.spare), shape, data.block)
    top = b.index(b.div(g.tiles.start(b, first_tile), out_width) * w.strides[0])
    last = b.div(g.tiles.end(b, first_tile + tiles) - 1, out_width)
    rows = b.index(last * w.strides[0] + span - top)
    with b.loop(w.shape[1] // data.block) as plane:
        start = origin + plane * data.plane
        row = top - b.size(w.padding[0])
        stage_rows(b, data, start, staged, plane, row, rows, w.padding[1], g.config["lanes"])
    return staged, b.index(top * b.size(-shape[3] * data.block))


def _input_offsets(
    b: Builder, w: Conv, data: View, origin: Expr, pixel: Expr, size: int, is_in_row: bool = False
) -> tuple[Expr, list[Expr]]:
    """Where the windows of a tile's pixels start: a common part, and each one's own."""
    width = w.out_shape[3]
    across = w.strides[1] * data.block
    down = w.strides[0] * data.shape[3] * data.block
    start = b.index(origin + pixel * across)
    gap = down - across * width
    if gap == 0:
        return start, [i * across for i in range(size)]
    row = b.index(b.div(pixel, width))
    gap = b.size(gap)
    start = b.index(start + row * gap)
    if is_in_row:
        return start, [i * across for i in range(size)]
    column = b.index(pixel - row * b.size(width))
    if is_open(width):
        wraps: list[Expr] = []
        ends = b.size(width) - column  # the pixel of the tile with which the next row begins
        for i in range(1, size):
            is_next = b.index(b.tir.Cast("int32", ends <= i))
            ends = b.index(ends + is_next * b.size(width))
            wraps.append(b.index(wraps[-1] + is_next) if wraps else is_next)
    elif width < size:
        wraps = [b.div(column + i, width) for i in range(1, size)]
    else:
        wraps = [b.tir.Cast("int32", column + i >= width) for i in range(1, size)]
    return start, [0, *(b.index(n * gap + i * across) for i, n in enumerate(wraps, 1))]


def _multiply(
    b: Builder,
    g: DirectGeometry,
    sums: Accumulators,
    data: View,
    offsets: tuple[Expr, list[Expr]],
    weight: Array,
    place: tuple[Expr, Span, Expr],
    group: Expr,
    once: Expr,
    prefetches: bool,
) -> None:
    """One tile's sums over one group. Each tile of a chunk fetches a share of the next panel."""
    w = g.workload
    unroll = g.unroll
    origin, rows = offsets
    panel, span, tile = place
    height, width = w.window
    steps = w.weight_shape[1] // unroll
    first = b.index(group * steps)
    done = b.index((group - span.first) * steps) if g.steps > steps else 0
    taps = g.taps
    height = 1 if taps > width else height
    width = ceil_div(width, taps)
    run = taps * unroll * g.width
    runs = g.steps * height * width
    start = b.index(panel * (runs * run))
    fetch = ceil_div(run, larger(g.tiles.count // g.chunks, 1))
    following = b.index(start + runs * run + tile * b.size(runs * fetch))
    across = w.dilation[1] * data.block
    down = w.dilation[0] * data.shape[3] * data.block
    with b.loop(once), b.loop(once), b.loop(steps) as step, b.loop(height) as y, b.loop(width) as x:
        at = origin + data.offset(0, (first + step) * unroll) + y * b.size(down)
        at = b.index(at + x * across)
        count = b.index(((done + step) * height + y) * width + x)
        if prefetches and g.panels * runs * run > _FEW_WEIGHTS:
            prefetch_share(b, weight, following, count, fetch)
        base = b.index(start + count * run)
        if w.window == (1, 1) and w.groups == 1:
            _prefetch_input(b, data, step * unroll, origin, rows, unroll)
        places = (divmod(tap, w.window[1]) for tap in range(taps))
        if g.keeps_to_rows and taps > 1:
            across += b.hidden_zero  # or LLVM keeps what neighbouring windows share, and spills
        floats = [b.size(y * down) + x * across + i for y, x in places for i in range(unroll)]
        sums.multiply(data.array, at, rows, floats, weight, base, g.spare)


def _prefetch_input(
    b: Builder, data: View, channel: Expr, origin: Expr, rows: list[Expr], unroll: int
) -> None:
    """Ask for the tile's later channels, then the next tile's, which the CPU cannot foresee."""
    channels = data.shape[1]
    if data.block == channels or channels < 2 * _INPUT_AHEAD or unroll < 4:
        return
    ahead = ceil_div(_INPUT_AHEAD, data.block) * data.block
    wrap = rows[-1] + data.block - channels // data.block * data.plane
    start = origin + data.offset(0, channel + ahead)
    start = b.index(start + b.tir.Select(channel + ahead < channels, b.integer(0), b.integer(wrap)))
    packed = isinstance(rows[-1], int) and rows[-1] < LINE_FLOATS * (len(rows) - 1)
    for row in range(0, rows[-1] + LINE_FLOATS, LINE_FLOATS) if packed else rows:
        b.prefetch(data.array, start + row)
