"""Scheduled layout transforms.

On a CPU, a tile is loaded as vectors along the source's rows, shuffled in registers, and stored
as vectors along the result's rows. Tiles are visited so that whole cache lines are used.
"""

import math
from typing import Any

from tvm import tirx

from ...core.targets import TargetInfo
from ...graph.layouts import Transform
from ...kernels.transforms.cpu_tiling import (
    LONGEST_VECTOR,
    SERIAL_BYTES,
    TASK_BYTES,
    Cut,
    floor_power,
    tiling_of,
)
from ...kernels.transforms.nest import Nest, offsets, unravel
from .transform_axes import TransformWriter
from .transforms_cuda import cuda_func


def transform_func(transform: Transform, info: TargetInfo, plain: bool = False) -> tirx.PrimFunc:
    """The function `(source, result)`, already scheduled. For `plain`, see `cuda_func`."""
    if info.kind == "cuda":
        return cuda_func(transform, plain)
    build = TransformWriter(transform)
    tiling = tiling_of(transform, info.lanes)
    nest, long, short = tiling
    reads, writes = tiling.sides

    def start(cut: Cut, tile: Any) -> Any:
        """A last tile that would overhang is moved back, and rewrites a few elements."""
        extent = cut.axis.extent
        side = cut.side
        return tile * side if extent % side == 0 else tirx.min(tile * side, extent - side)

    def tiles(cut: Cut, part: Any, body: Any) -> Any:
        total = cut.tiles
        share = cut.share
        extent = share if total % share == 0 else tirx.min(share, total - part * share)
        return build.loop(extent, lambda i: body(part * share + i))

    def one_task(index: Any) -> Any:
        *outer, short_part, long_part = unravel(index, tiling.extents)

        def one_tile(i: Any, j: Any) -> Any:
            corner = [*outer, start(long, i), start(short, j)]
            src, dst = offsets([*nest.others, long.axis, short.axis], corner)
            if reads * writes == 1:
                return _copy_run(build, nest.run, src, dst)
            return _transpose(build, nest, reads, writes, src, dst)

        return tiles(long, long_part, lambda i: tiles(short, short_part, lambda j: one_tile(i, j)))

    if nest.run == transform.elements:  # the two layouts are one order of memory
        return build.function(_copy_all(build, transform))
    return build.function(build.loop(math.prod(tiling.extents), one_task, _kind(transform)))


def _kind(transform: Transform) -> Any:
    return tirx.ForKind.PARALLEL if transform.nbytes >= SERIAL_BYTES else tirx.ForKind.SERIAL


def _vector(build: TransformWriter, start: Any, length: int) -> list[Any]:
    start = build.index(start)
    return [start if length == 1 else tirx.Ramp(start, build.index(1), length)]


def _copy_all(build: TransformWriter, transform: Transform) -> Any:
    total = transform.elements
    piece = min(total, TASK_BYTES // build.item)

    def copy(i: Any) -> Any:
        start = tirx.min(i * piece, total - piece)
        return _copy_run(build, piece, start, start)

    return build.loop(-(-total // piece), copy, _kind(transform))


def _copy_run(build: TransformWriter, length: int, src: Any, dst: Any) -> Any:
    width = floor_power(min(length, LONGEST_VECTOR))

    def move(at: Any) -> Any:
        value = tirx.BufferLoad(build.source, _vector(build, src + at, width))
        return tirx.BufferStore(build.result, value, _vector(build, dst + at, width))

    whole = build.loop(length // width, lambda i: move(i * width))
    return tirx.SeqStmt([whole, move(length - width)]) if length % width else whole


def _transpose(
    build: TransformWriter, nest: Nest, reads: int, writes: int, src: Any, dst: Any
) -> Any:
    """Move a tile that is `reads` runs long in the source's rows and `writes` in the result's."""
    run = nest.run
    statements = []

    def named(value: Any) -> Any:
        variable = tirx.Var("row", value.ty)
        statements.append(tirx.Bind(variable, value))
        return variable

    def shuffle(rows: list[Any], runs: list[int]) -> Any:
        lanes = [tirx.IntImm("int32", r * run + k) for r in runs for k in range(run)]
        return named(tirx.Shuffle(rows, lanes))

    rows = [
        named(tirx.BufferLoad(build.source, _vector(build, src + w * nest.write.src, reads * run)))
        for w in range(writes)
    ]
    if reads == writes == floor_power(reads):
        # Each round swaps one bit of the row's number with that bit of the column's.
        for bit in (1 << k for k in range(reads.bit_length() - 1)):
            low = [c if c & bit == 0 else reads + c - bit for c in range(reads)]
            high = [c + bit for c in low]
            rows = [
                shuffle([rows[r & ~bit], rows[r | bit]], high if r & bit else low)
                for r in range(reads)
            ]
    else:
        rows = [shuffle(rows, [w * reads + r for w in range(writes)]) for r in range(reads)]
    for r, row in enumerate(rows):
        at = _vector(build, dst + r * nest.read.dst, writes * run)
        statements.append(tirx.BufferStore(build.result, row, at))
    return tirx.SeqStmt(statements)
