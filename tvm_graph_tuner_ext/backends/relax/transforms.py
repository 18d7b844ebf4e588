"""Scheduled layout transforms.

On a CPU, a tile is loaded as vectors along the source's rows, shuffled in registers, and stored
as vectors along the result's rows. Tiles are visited so that whole cache lines are used.
"""

import math
from typing import Any

from tvm import tirx

from ...core.layouts import Transform
from ...core.targets import TargetInfo
from ...core.transform_nest import Axis, Nest, nest_of, offsets, unravel
from .transform_axes import TransformWriter
from .transforms_cuda import cuda_func

_SERIAL_BYTES = 16 << 10  # less than this is moved before other threads would wake
_STRIP_BYTES = 128  # of the shorter axis, moved for each step along the longer one
_STREAMS = 16  # at most this many places are read or written in turn
_TASK_BYTES = 8 << 10
_LONGEST_VECTOR = 32


def transform_func(transform: Transform, info: TargetInfo, plain: bool = False) -> tirx.PrimFunc:
    """The function `(source, result)`, already scheduled. For `plain`, see `cuda_func`."""
    if info.kind == "cuda":
        return cuda_func(transform, plain)
    build, nest = TransformWriter(transform), nest_of(transform)
    run_bytes = nest.run * build.item
    side = max(1, min(info.lanes, 8) // nest.run) if nest.is_transpose else 1
    long, short = sorted((nest.read, nest.write), key=lambda axis: -axis.extent)
    long_side, short_side = (_floor_power(min(side, axis.extent)) for axis in (long, short))
    if short.extent < side:
        short_side = short.extent
    long_tiles, short_tiles = -(-long.extent // long_side), -(-short.extent // short_side)
    strip = _even_share(short_tiles, min(_STRIP_BYTES // run_bytes, _STREAMS) // short_side)
    task = _even_share(long_tiles, _TASK_BYTES // (run_bytes * long_side * short_side * strip))
    extents = [
        *(axis.extent for axis in nest.others),
        -(-short_tiles // strip),
        -(-long_tiles // task),
    ]

    def start(axis: Axis, side: int, tile: Any) -> Any:
        """A last tile that would overhang is moved back, and rewrites a few elements."""
        return tile * side if axis.extent % side == 0 else tirx.min(tile * side, axis.extent - side)

    def tiles(total: int, share: int, part: Any, body: Any) -> Any:
        extent = share if total % share == 0 else tirx.min(share, total - part * share)
        return build.loop(extent, lambda i: body(part * share + i))

    def one_task(index: Any) -> Any:
        *outer, short_part, long_part = unravel(index, extents)

        def one_tile(i: Any, j: Any) -> Any:
            corner = [*outer, start(long, long_side, i), start(short, short_side, j)]
            src, dst = offsets([*nest.others, long, short], corner)
            reads, writes = (
                (long_side, short_side) if long is nest.read else (short_side, long_side)
            )
            if reads * writes == 1:
                return _copy_run(build, nest.run, src, dst)
            return _transpose(build, nest, reads, writes, src, dst)

        def across(i: Any) -> Any:
            return tiles(short_tiles, strip, short_part, lambda j: one_tile(i, j))

        return tiles(long_tiles, task, long_part, across)

    if nest.run == transform.elements:  # the two layouts are one order of memory
        return build.function(_copy_all(build, transform))
    return build.function(build.loop(math.prod(extents), one_task, _kind(transform)))


def _kind(transform: Transform) -> Any:
    return tirx.ForKind.PARALLEL if transform.nbytes >= _SERIAL_BYTES else tirx.ForKind.SERIAL


def _floor_power(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest near-equal parts of at most `most`."""
    return -(-total // -(-total // max(most, 1)))


def _vector(build: TransformWriter, start: Any, length: int) -> list[Any]:
    start = build.index(start)
    return [start if length == 1 else tirx.Ramp(start, build.index(1), length)]


def _copy_all(build: TransformWriter, transform: Transform) -> Any:
    total = transform.elements
    piece = min(total, _TASK_BYTES // build.item)

    def copy(i: Any) -> Any:
        start = tirx.min(i * piece, total - piece)
        return _copy_run(build, piece, start, start)

    return build.loop(-(-total // piece), copy, _kind(transform))


def _copy_run(build: TransformWriter, length: int, src: Any, dst: Any) -> Any:
    width = _floor_power(min(length, _LONGEST_VECTOR))

    def move(at: Any) -> Any:
        value = tirx.BufferLoad(build.source, _vector(build, src + at, width))
        return tirx.BufferStore(build.result, value, _vector(build, dst + at, width))

    whole = build.loop(length // width, lambda i: move(i * width))
    return tirx.SeqStmt([whole, move(length - width)]) if length % width else whole


def _transpose(
    build: TransformWriter, nest: Nest, reads: int, writes: int, src: Any, dst: Any
) -> Any:
    """Move a tile that is `reads` runs long in the source's rows and `writes` in the result's."""
    run, statements = nest.run, []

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
    if reads == writes == _floor_power(reads):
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
