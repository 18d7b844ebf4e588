"""Winograd convolution: fewer multiplications for each tile of `rows` by `columns` outputs.

A chunk of tiles goes through three stages while it is in cache: the input transform, one matrix
product for each point of the transformed tile, and the output transform with the epilogue.
`group` panels of output channels are multiplied before any is transformed back.

A strided conv is first rewritten as an unstrided one with a smaller window, whose channels are the
original ones at each phase of the stride.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ...graph.layouts import Shape
from ...graph.sizes import at_most, ceil_div, is_open, larger, may_reach, most_usual, smaller
from ...graph.workloads import Conv
from .. import estimates
from ..emit.builder import Array, Builder, Expr
from ..emit.gemm import Accumulators, largest_divisor, prefetch_share
from ..emit.tensors import Output, View, channel_block, copy_floats, share, vector_width
from ..estimates import FROM_CACHE, Work, near_cache
from ..family import CHUNKS, FLOAT32, LANES, PIXELS, Knob, Knobs, doubling
from ..product import CHUNK_TILES, SPLITS, VECTORS, ProductFamily, divisions, register_tiles
from ..spec import Config, Cpu
from . import cook_toom
from .winograd_geometry import WinogradGeometry, unstrided_window
from .winograd_repair import Repair

_UNROLL = 4
_LARGEST_TILE = 6
# From a pixel to where it lies, and where it goes.
Places = Callable[[Expr], tuple[Expr, Expr]]
# Copies a first pixel and a count of them to an array, as NHWC.
Copier = Callable[[Array, Places, tuple[Expr, Expr]], None]


class Winograd(ProductFamily[Conv]):
    name = "winograd"
    ops = ("conv2d",)
    dtypes: tuple[tuple[str, ...], ...] = (FLOAT32,)
    versions = dict(sse=(5, 6, 7), avx2=(5, 6, 7), avx512=(5, 6, 7), neon=(6, 7, 8))
    knobs = dict(
        lanes=LANES,
        rows=Knob(_LARGEST_TILE),
        columns=Knob(_LARGEST_TILE),
        vectors=VECTORS,
        pixels=PIXELS,
        group=Knob(1 << 12, doubling),
        chunks=CHUNKS,
        splits=SPLITS,
    )
    open_knobs = dict(chunk_tiles=CHUNK_TILES)
    rounds_more = True

    def shape_refusal(self, w: Conv) -> str | None:
        if w.groups > 1 or w.dilation != (1, 1):
            return "takes no groups and no dilation"
        taps = unstrided_window(w)
        if max(taps) > cook_toom.LARGEST or not any(1 < n < cook_toom.LARGEST for n in taps):
            return f"needs a window of 2 to {cook_toom.LARGEST - 1} strides"
        return None

    def geometry(self, w: Conv, config: Config) -> WinogradGeometry:
        return WinogradGeometry(w, config)

    def copier(self, b: Builder, w: Conv, g: WinogradGeometry, data: View) -> Copier:
        def copy(to: Array, places: Places, pixels: tuple[Expr, Expr]) -> None:
            with b.loop(w.shape[1] // data.block) as plane, b.loop(pixels[1], pixels[0]) as x:
                source, target = places(x)
                origin = data.array, source + plane * data.plane
                copy_floats(
                    b, to, target + plane * data.block, data.block, g.config["lanes"], origin
                )

        return copy

    def config_refusal(self, w: Conv, config: Config) -> str | None:
        g = self.geometry(w, config)
        if max(g.tile) == 1 or any(size > 1 == taps for size, taps in zip(g.tile, g.window)):
            return "needs a tile that extends along the window, and only along it"
        if max(g.patch) > cook_toom.LARGEST:
            return f"needs a tile and its window to span {cook_toom.LARGEST} inputs at most"
        return super().config_refusal(w, config)

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        taps = unstrided_window(w)
        near = near_cache(cpu)
        if max(taps) < 3 or w.is_channelwise:
            return
        # Of the sizes that need as many tiles, only the smallest is of use.
        sizes = [
            sorted(
                {m if is_open(size) else ceil_div(size, ceil_div(size, m)) for m in _tile_sizes(r)}
            )
            for size, r in zip(w.out_shape[2:], taps)
        ]
        for rows, columns in itertools.product(*sizes):
            if rows < columns and sizes[0] == sizes[1] or min(taps) > 1 and abs(rows - columns) > 2:
                continue
            tiles = ceil_div(w.out_shape[2], rows) * ceil_div(w.out_shape[3], columns)
            points = (rows + taps[0] - 1) * (columns + taps[1] - 1)
            inputs = w.shape[1] * math.prod(w.strides)
            for vectors, pixels in register_tiles(w, tiles, cpu, self.dot)[-3:]:
                width = vectors * cpu.lanes
                fitting = max(near // (points * (inputs + width) * pixels), 1)
                usual_tiles = max(most_usual(tiles), 1)
                count = ceil_div(usual_tiles, pixels)
                lengths = [fitting, max(fitting, 4)]
                if points * inputs * w.channels > near:  # the weights are read for each chunk
                    lengths.append(max(fitting, 12))
                ways = {(ceil_div(count, n), n if is_open(tiles) else 0) for n in lengths}
                for chunks, length in sorted(ways):
                    for division in divisions(w, cpu, chunks, count, length):
                        longest = ceil_div(usual_tiles, max(division["chunks"], min(chunks, count)))
                        spilled = points * inputs * longest > near
                        panels = ceil_div(w.channels, width) // division["splits"]
                        group = min(max(panels, 1), 4) if spilled else 1
                        tile = {
                            "rows": rows,
                            "columns": columns,
                            "vectors": vectors,
                            "pixels": pixels,
                        }
                        yield {**tile, "group": group, **division}

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        g = self.geometry(w, config)
        batch = w.shape[0]
        lanes = config["lanes"]
        w = g.workload
        splits = g.splits
        panels = g.blocks * g.group
        compute = panels * g.points * g.cycles(g.inputs) * (self.dot.cycles if self.dot else 1)
        compute *= 1 + 0.15 / g.tiles.size + 0.1 / ceil_div(g.tiles.count, g.chunks)
        compute = math.prod(g.imbalances(cpu.threads), start=compute)
        vectors = g.tiles.total * g.points / lanes
        compute += vectors * (4.0 * g.depth * splits + 2.5 * panels * g.width)
        if g.staged:
            block = channel_block(config.in_layout, w.shape[1])
            compute += 1.5 * splits * math.prod(w.shape[1:]) / vector_width(lanes, block)
        # Transformed inputs and products that overflow the near caches travel further.
        transformed = g.points * g.tiles.total
        spilled = g.points * g.capacity * (g.depth + g.group * g.width) > near_cache(cpu)
        moved = math.prod(w.shape[1:]) + math.prod(w.out_shape[1:])
        moved += spilled * transformed * (g.depth * (g.blocks + 1) + 2 * panels * g.width)
        weights = estimates.weights(
            g.points * g.inputs * panels * g.width, batch * g.chunks, splits, cpu
        )
        cycles = estimates.overlapped(batch * compute, batch * moved * FROM_CACHE + weights)
        return Work(cycles + estimates.stores(w, config), g.items)

    def variety(self, config: Config) -> Hashable:
        return config["rows"], config["columns"]

    def effect(self, w: Conv, config: Config) -> Hashable:
        g = self.geometry(w, config)
        return g.tile, g.width, g.tiles.count, g.group, g.chunks, g.splits

    def weight_shape(self, w: Conv, config: Config) -> Shape:
        g = self.geometry(w, config)
        return (g.blocks, g.points, g.group, g.inputs, g.width)

    def pack(self, w: Conv, config: Config, weight: np.ndarray) -> np.ndarray:
        g = self.geometry(w, config)
        down, across = w.strides
        outputs, channels, height, width = weight.shape
        shape = (g.blocks * g.group * g.width, channels, g.window[0] * down, g.window[1] * across)
        padded = np.zeros(shape, np.float32)
        padded[:outputs, :, :height, :width] = weight
        phases = padded.reshape(g.blocks, g.group, g.width, channels, -1, down, g.window[1], across)
        taps = phases.transpose(0, 4, 6, 1, 5, 7, 3, 2).reshape(g.blocks, math.prod(g.window), -1)
        transform = np.kron(g.matrices(0).weight, g.matrices(1).weight).astype(np.float32)
        return (transform @ taps).reshape(g.blocks, g.points, g.group, -1, g.width)

    def emit(
        self, b: Builder, w: Conv, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        g = self.geometry(w, config)
        with b.parallel(w.shape[0], g.splits, g.chunks) as (image, split, chunk):
            first_tile, tiles = share(b, g.tiles.count, g.chunks, chunk)
            first_group, groups = share(b, g.blocks, g.splits, split)
            first = b.index(g.tiles.start(b, first_tile))
            count = b.index(g.tiles.end(b, first_tile + tiles) - first)
            inputs = b.allocate(g.points * g.stride(g.depth))
            products = b.allocate(g.points * g.stride(g.group * g.width))
            half = b.allocate(g.points * config["lanes"])
            copy = self.copier(b, w, g, data)
            _transform_input(b, g, data, copy, image, first, count, half, inputs)
            with b.loop(groups, first_group) as group:
                with b.loop(g.points) as point, b.loop(g.group) as panel, b.loop(tiles) as tile:
                    panel_index = b.index((group * g.points + point) * g.group + panel)

                    def write(start: Expr, size: int) -> None:
                        row = b.index(point * g.stride(g.depth) + (start - first) * g.depth)
                        sums = Accumulators(
                            b, size, config["vectors"], config["lanes"], g.by_lane, self.dot
                        )
                        _multiply(b, g, inputs, row, sums, weight, panel_index, tile)
                        place = (panel * g.capacity + start - first) * g.width
                        place = b.index(point * g.stride(g.group * g.width) + place)
                        for v in range(sums.vectors):
                            for i, value in enumerate(sums.column(v)):
                                offset = i * g.width + v * sums.lanes
                                _put(b, g, products, place + offset, value)

                    g.tiles.visit(b, first_tile + tile, write)
                _transform_output(b, g, products, half, out, image, group, first, count)
            if not self.dot:
                repair = Repair(b, g, data, weight, out, image, first_group, groups)
                repair.run(products, first, count)


def _tile_sizes(taps: int) -> Sequence[int]:
    return range(2, min(_LARGEST_TILE, cook_toom.LARGEST + 1 - taps) + 1) if taps > 1 else [1]


def _multiply(
    b: Builder,
    g: WinogradGeometry,
    inputs: Array,
    row: Expr,
    sums: Accumulators,
    weight: Array,
    panel: Expr,
    tile: Expr,
) -> None:
    unroll = largest_divisor(g.inputs, _UNROLL)
    steps = g.inputs // unroll
    run = unroll * g.width
    fetch = ceil_div(run, larger(g.tiles.count // g.chunks, 1))
    start = b.index(panel * (steps * run))
    ahead = max(steps * run, 2048)
    following = b.index(start + ahead + tile * b.size(steps * fetch))
    rows = [r * g.depth for r in range(len(sums.sums))]
    with b.loop(steps) as step:
        prefetch_share(b, weight, following, step, fetch)
        at = b.index(row + step * unroll)
        base = b.index(start + step * run)
        sums.multiply(inputs, at, rows, range(unroll), weight, base)


def _get(b: Builder, g: WinogradGeometry, array: Array, at: Expr, element: str) -> Expr:
    """A whole vector. Scratch has the type of floats, whatever it holds."""
    lanes = g.config["lanes"]
    return b.bits(b.load(array, at, lanes), element, lanes * 4 // np.dtype(element).itemsize)


def _put(b: Builder, g: WinogradGeometry, array: Array, at: Expr, value: Expr) -> None:
    b.store(array, at, b.bits(value, "float32", g.config["lanes"]), g.config["lanes"])


def _stage(
    b: Builder, g: WinogradGeometry, data: View, copy: Copier, image: Expr, top: Expr, rows: Expr
) -> View:
    """Rows of tiles from `top` on, padded, with the phases of the stride as channels."""
    w = g.workload
    down, across = g.workload.strides
    most = smaller(g.grid[0], ceil_div(g.capacity - 1, g.grid[1]) + 1)
    height, width = (
        n * size + taps - 1 for n, size, taps in zip((most, g.grid[1]), g.tile, g.window)
    )
    staged = View(b, b.allocate(height * width * g.depth), (1, g.depth, height, width), g.depth)
    channels = w.shape[1]
    lanes = g.config["lanes"]
    with b.loop(rows * g.tile[0] + g.window[0] - 1) as y:
        start = b.index(y * b.size(width * g.depth))
        copy_floats(b, staged.array, start, width * g.depth, lanes, 0.0)
        with b.loop(down) as i, b.loop(across) as j:
            row = b.index((top * g.tile[0] + y) * down + i - b.size(w.padding[0]))
            low = b.index(b.div(b.size(w.padding[1] + across - 1) - j, across))
            high = b.min(b.div(b.size(w.shape[3] + w.padding[1] + across - 1) - j, across), width)
            pixel = row * b.size(w.shape[3]) + j - b.size(w.padding[1])
            source = b.index(data.offset(image, 0) + pixel * data.block)
            target = b.index(start + (i * across + j) * channels)

            def places(x: Expr) -> tuple[Expr, Expr]:
                return source + x * (across * data.block), target + x * g.depth

            with b.when(b.within(row, w.shape[2])):
                copy(staged.array, places, (low, b.index(high - low)))
    return staged


def _edges(g: WinogradGeometry) -> list[int]:
    """The columns of a tile's input that may lie outside the image."""
    w = g.workload
    last_start = (g.grid[1] - 1) * g.tile[1] - w.padding[1]
    return [
        x
        for x in range(g.patch[1])
        if x < at_most(w.padding[1]) or may_reach(last_start + x - w.shape[3], 0)
    ]


def _transform_input(
    b: Builder,
    g: WinogradGeometry,
    data: View,
    copy: Copier,
    image: Expr,
    first: Expr,
    count: Expr,
    half: Array,
    inputs: Array,
) -> None:
    lanes = g.config["lanes"]
    height, width = g.patch
    top, left = map(b.size, g.workload.padding[:2])
    edges = _edges(g)
    if g.staged:
        first_row = b.index(b.div(first, g.grid[1]))
        rows = b.index(b.div(first + count - 1, g.grid[1]) + 1 - first_row)
        data = _stage(b, g, data, copy, image, first_row, rows)
        image = 0
        top = first_row * g.tile[0]
        left = 0
        edges = []
    planes = data.shape[1] // data.block
    vectors = ceil_div(data.block, lanes)
    element = g.types[0]
    zero = b.splat(0, lanes)
    if element == "int16":
        zero = b.splat(b.tir.IntImm(element, 0), 2 * lanes)
    with b.loop(planes) as plane, b.loop(count) as tile:
        y0 = b.index(b.div(first + tile, g.grid[1]) * g.tile[0] - top)
        x0 = b.index(b.mod(first + tile, g.grid[1]) * g.tile[1] - left)
        with b.loop(vectors) as vector:
            inner = (
                b.min(vector * lanes, data.block - lanes) if data.block % lanes else vector * lanes
            )
            origin = b.index(data.offset(image, 0) + plane * data.plane + inner)
            with b.loop(height) as y:
                start = b.index(origin + ((y0 + y) * b.size(data.shape[3]) + x0) * data.block)
                values = [b.register(zero) for _ in range(width)]
                with b.when(g.staged or b.within(y0 + y, data.shape[2])):
                    for x, value in enumerate(values):
                        with b.when(x not in edges or b.within(x0 + x, data.shape[3])):
                            b.assign(value, _get(b, g, data.array, start + x * data.block, element))
                results = combine(b, g.matrices(1).data, [value.value for value in values])
                for x, result in enumerate(results):
                    _put(b, g, half, (y * width + x) * lanes, result)
            target = b.index(tile * g.depth + plane * data.block + inner)
            with b.loop(width) as x:
                column = [
                    b.let(_get(b, g, half, (y * width + x) * lanes, element)) for y in range(height)
                ]
                for y, result in enumerate(combine(b, g.matrices(0).data, column)):
                    _put(b, g, inputs, target + (y * width + x) * g.stride(g.depth), result)


def _transform_output(
    b: Builder,
    g: WinogradGeometry,
    products: Array,
    half: Array,
    out: Output,
    image: Expr,
    group: Expr,
    first: Expr,
    count: Expr,
) -> None:
    lanes = g.config["lanes"]
    height, width = g.patch
    channels, out_height, out_width = g.workload.out_shape[1:]
    store = out.store if channels % g.width == 0 else out.store_clipped
    stride = g.stride(g.group * g.width)
    # Where a row's last tile may end.
    last = out_width % g.tile[1]
    cuts = range(1, g.tile[1] + 1) if is_open(last) else sorted({last or g.tile[1], g.tile[1]})
    with b.loop(g.group) as panel, b.loop(count) as tile, b.loop(g.config["vectors"]) as vector:
        y0 = b.index(b.div(first + tile, g.grid[1]) * g.tile[0])
        x0 = b.index(b.mod(first + tile, g.grid[1]) * g.tile[1])
        channel = b.index((group * g.group + panel) * g.width + vector * lanes)
        start = b.index((panel * g.capacity + tile) * g.width + vector * lanes)
        with b.loop(width) as x:
            places = [start + (y * width + x) * stride for y in range(height)]
            column = [b.let(_get(b, g, products, place, g.types[1])) for place in places]
            for y, result in enumerate(combine(b, g.matrices(0).result, column)):
                _put(b, g, half, (y * width + x) * lanes, result)
        rows = b.min(b.size(out_height) - y0, g.tile[0]) if out_height % g.tile[0] else g.tile[0]
        with b.loop(rows) as y:
            places = [(y * width + x) * lanes for x in range(width)]
            row = [b.let(_get(b, g, half, place, g.types[1])) for place in places]
            values = [
                b.let(g.finished(b, value)) for value in combine(b, g.matrices(1).result, row)
            ]
            pixel = b.index((y0 + y) * b.size(out_width) + x0)
            store(image, channel, pixel, values[: cuts[0]], lanes)
            for start, end in itertools.pairwise(cuts):
                with b.when(x0 < b.size(out_width - start)):
                    store(image, channel, pixel + start, values[start:end], lanes)


def combine(b: Builder, matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """matrix @ values. Neighbouring rows or columns that differ only in signs share their work."""
    matrix = matrix.copy()
    values = list(values)
    for j in range(len(values) - 1):
        left = matrix[:, j].copy()
        right = matrix[:, j + 1].copy()
        if np.array_equal(abs(left), abs(right)) and len(matrix) > 1 and len(matrix) < len(values):
            values[j : j + 2] = b.let(values[j] + values[j + 1]), b.let(values[j] - values[j + 1])
            matrix[:, j] = (left + right) / 2
            matrix[:, j + 1] = (left - right) / 2
    results: list[Expr] = []
    while len(results) < len(matrix):
        row, *rest = matrix[len(results) :]
        if rest and np.array_equal(abs(row), abs(rest[0])) and (row == rest[0])[row != 0].any():
            same, opposite = (b.let(_dot(b, (row + s * rest[0]) / 2, values)) for s in (1, -1))
            results += [same + opposite, same - opposite]
        else:
            results.append(_dot(b, row, values))
    return results


def _dot(b: Builder, row: np.ndarray, values: Sequence[Expr]) -> Expr:
    element, _, lanes = b.dtype(values[0]).partition("x")

    def times(value: Expr, factor: float) -> Expr:
        if element == "float32":
            return value * factor
        return value * b.splat(b.tir.IntImm(element, int(factor)), int(lanes))

    # Starting from a factor of one saves a multiplication.
    terms = sorted(((float(c), v) for c, v in zip(row, values) if c), key=lambda t: t[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else times(terms[0][1], terms[0][0])
    for factor, value in terms[1:]:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = times(value, factor) + total
    return total
