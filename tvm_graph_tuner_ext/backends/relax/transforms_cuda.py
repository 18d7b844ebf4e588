"""Layout transforms for CUDA: through a tile in shared memory, or straight to the result."""

import re
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ...graph.layouts import Transform
from ...kernels.transforms.cuda_grid import THREADS, Place, grid_of
from ...kernels.transforms.trials import ScheduledTransform
from .transform_axes import TransformWriter


def cuda_func(transform: Transform, plain: bool = False) -> tirx.PrimFunc:
    """Tiled where one side's accesses would be scattered. `plain` is a thread per element."""
    build = TransformWriter(transform)
    grid = grid_of(transform, plain)
    held = tirx.decl_buffer([build.index(grid.steps)], build.dtype, "held", scope="local")
    tile = tirx.decl_buffer([build.index(grid.slots)], build.dtype, "tile", scope="shared")

    def load(step: Any, place: Place) -> Any:
        value = tirx.BufferLoad(build.source, [build.index(place.src)])
        zero = tirx.const(0, build.dtype)
        return tirx.BufferStore(
            held, tirx.if_then_else(tirx.all(*place.inside), value, zero), [step]
        )

    def share(step: Any, place: Place) -> Any:
        move = tirx.BufferStore(tile, tirx.BufferLoad(held, [step]), [place.slot])
        return tirx.IfThenElse(place.inside[0], move, None)

    def store(step: Any, place: Place) -> Any:
        value = tirx.BufferLoad(tile, [place.slot]) if grid.slots else tirx.BufferLoad(held, [step])
        move = tirx.BufferStore(build.result, value, [build.index(place.dst)])
        return tirx.IfThenElse(tirx.all(*place.inside), move, None)

    def one_thread(block: Any, thread: Any) -> Any:
        def sweep(move: Callable[[Any, Place], Any]) -> Any:
            def one_step(step: Any) -> Any:
                return move(step, grid.place(block, step * THREADS + thread, move is not store))

            return build.loop(grid.steps, one_step, tirx.ForKind.UNROLLED)

        # All loads start before any is used. Else nvcc makes guarded ones wait for each other.
        statements = [tirx.AllocBuffer(held), sweep(load)]
        if grid.slots:
            barrier = tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")
            statements += [tirx.AllocBuffer(tile), sweep(share), tirx.Evaluate(barrier)]
        return tirx.SeqStmt([*statements, sweep(store)])

    def one_block(block: Any) -> Any:
        return build.loop(THREADS, lambda thread: one_thread(block, thread), thread="threadIdx.x")

    return build.function(build.loop(grid.blocks, one_block, thread="blockIdx.x"))


def with_launcher(source: str, name: str, trial: ScheduledTransform) -> str:
    """TVM's CUDA for `trial`, with a host function `name(source, result, stream)` to launch it."""
    signature = re.search(rf"{name}_kernel\((.*?)\)", source)
    assert signature is not None
    parameters = re.findall(r"(\w+\*) __restrict__ (src|dst)", signature[1])
    arguments = ", ".join(f"({kind}){which}" for kind, which in parameters)
    blocks = grid_of(trial.transform, trial.is_plain).blocks
    launch = f"{name}_kernel<<<{blocks}, {THREADS}, 0, stream>>>({arguments});"
    return f"{source}void {name}(void* src, void* dst, cudaStream_t stream = 0) {{ {launch} }}\n"
