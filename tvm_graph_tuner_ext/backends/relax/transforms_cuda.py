"""Layout transforms for CUDA: a transpose through shared memory, or a thread per element."""

import math
import re
from typing import Any

from tvm import tirx

from ...core.layouts import Transform
from .transform_axes import Nest, TransformWriter, axes_of, nest_of, offsets, unravel

_THREADS = 256
_TILE = 2048  # elements
_WARP = 32
_SECTOR = 32  # bytes that the memory system moves at once; runs this long are coalesced already


def cuda_func(transform: Transform, plain: bool = False) -> tirx.PrimFunc:
    """Tiled where one side's accesses would be scattered, unless `plain`."""
    build, nest = TransformWriter(transform), nest_of(transform)
    if plain or not nest.is_transpose or nest.run * build.item >= _SECTOR:
        return build.function(_plain(build, transform))
    return build.function(_tiled(build, nest))


def with_launcher(source: str, name: str, function: tirx.PrimFunc) -> str:
    """TVM's CUDA for `function`, with a host function `name(source, result)` that launches it."""
    signature = re.search(rf"{name}_kernel\((.*?)\)", source)
    assert signature is not None
    parameters = re.findall(r"(\w+\*) __restrict__ (src|dst)", signature[1])
    arguments = ", ".join(f"({kind}){which}" for kind, which in parameters)
    launch = f"{name}_kernel<<<{int(function.body[-1].extent)}, {_THREADS}>>>({arguments});"
    return f"{source}void {name}(void* src, void* dst) {{ {launch} }}\n"


def _plain(build: TransformWriter, transform: Transform) -> Any:
    axes = axes_of(transform)

    def move(index: Any) -> Any:
        src, dst = map(build.index, offsets(axes, unravel(index, [axis.extent for axis in axes])))
        store = tirx.BufferStore(build.result, tirx.BufferLoad(build.source, [src]), [dst])
        return tirx.IfThenElse(index < transform.elements, store, None)

    def block(b: Any) -> Any:
        return build.loop(_THREADS, lambda t: move(b * _THREADS + t), thread="threadIdx.x")

    return build.loop(-(-transform.elements // _THREADS), block, thread="blockIdx.x")


def _tiled(build: TransformWriter, nest: Nest) -> Any:
    """A block reads a tile along the source's rows, and writes it along the result's."""
    run, read, write, others = nest
    # A side is a warp wide if it can be, and a short side leaves its room to the other.
    writes = min(write.extent, max(-(-_WARP // run), _TILE // run // read.extent))
    reads = min(read.extent, _TILE // run // writes)
    pitch = (reads | 1) * run  # odd, so that a column is spread over the memory banks
    shared = tirx.decl_buffer([build.index(writes * pitch)], build.dtype, "tile", scope="shared")
    grid = [*(axis.extent for axis in others), -(-read.extent // reads), -(-write.extent // writes)]
    size = reads * writes * run

    def sweep(block: Any, thread: Any, loading: bool) -> Any:
        *outer, read_tile, write_tile = unravel(block, grid)

        def move(step: Any) -> Any:
            index = step * _THREADS + thread
            if loading:
                w, r, k = unravel(index, [writes, reads, run])
            else:
                r, w, k = unravel(index, [reads, writes, run])
            row, column = read_tile * reads + r, write_tile * writes + w
            src, dst = offsets([*others, read, write], [*outer, row, column])
            slot = [w * pitch + r * run + k]
            if loading:
                store = tirx.BufferStore(shared, tirx.BufferLoad(build.source, [src + k]), slot)
            else:
                store = tirx.BufferStore(build.result, tirx.BufferLoad(shared, slot), [dst + k])
            inside = tirx.all(index < size, row < read.extent, column < write.extent)
            return tirx.IfThenElse(inside, store, None)

        return build.loop(-(-size // _THREADS), move)

    def one_block(block: Any) -> Any:
        def one_thread(thread: Any) -> Any:
            barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
            load, store = sweep(block, thread, True), sweep(block, thread, False)
            return tirx.SeqStmt([tirx.AllocBuffer(shared), load, barrier, store])

        return build.loop(_THREADS, one_thread, thread="threadIdx.x")

    return build.loop(math.prod(grid), one_block, thread="blockIdx.x")
