"""Layout transforms for CUDA: a transpose through shared memory, or a thread per element."""

import re
from typing import Any

from tvm import tirx

from ...core.cuda_grid import THREADS, grid_of
from ...core.layouts import Transform
from .transform_axes import TransformWriter


def cuda_func(transform: Transform, plain: bool = False) -> tirx.PrimFunc:
    """Tiled where one side's accesses would be scattered, unless `plain`."""
    build, grid = TransformWriter(transform), grid_of(transform, plain)
    tile = tirx.decl_buffer([build.index(grid.slots)], build.dtype, "tile", scope="shared")

    def move(block: Any, index: Any, source: Any, result: Any) -> Any:
        src, dst, slot, inside = grid.place(block, index, loading=result is tile)
        value = tirx.BufferLoad(source, [slot if source is tile else build.index(src)])
        store = tirx.BufferStore(result, value, [slot if result is tile else build.index(dst)])
        return tirx.IfThenElse(tirx.all(*inside), store, None)

    def one_thread(block: Any, thread: Any) -> Any:
        def sweep(*ends: Any) -> Any:
            return build.loop(grid.steps, lambda step: move(block, step * THREADS + thread, *ends))

        if not grid.slots:
            return move(block, thread, build.source, build.result)
        barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
        load, store = sweep(build.source, tile), sweep(tile, build.result)
        return tirx.SeqStmt([tirx.AllocBuffer(tile), load, barrier, store])

    def one_block(block: Any) -> Any:
        return build.loop(THREADS, lambda thread: one_thread(block, thread), thread="threadIdx.x")

    return build.function(build.loop(grid.blocks, one_block, thread="blockIdx.x"))


def with_launcher(source: str, name: str, function: tirx.PrimFunc) -> str:
    """TVM's CUDA for `function`, with a host function `name(source, result)` that launches it."""
    signature = re.search(rf"{name}_kernel\((.*?)\)", source)
    assert signature is not None
    parameters = re.findall(r"(\w+\*) __restrict__ (src|dst)", signature[1])
    arguments = ", ".join(f"({kind}){which}" for kind, which in parameters)
    launch = f"{name}_kernel<<<{int(function.body[-1].extent)}, {THREADS}>>>({arguments});"
    return f"{source}void {name}(void* src, void* dst) {{ {launch} }}\n"
