"""Layout transforms for CUDA: through a tile in shared memory, or straight to the result.

Narrow numbers travel packed in words of up to 4 bytes, and words in vectors of up to four.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from ...graph.layouts import Transform
from ...kernels.transforms.cuda_grid import BANK, Sweep, grid_of
from ...kernels.transforms.nest import nest_of
from ...kernels.transforms.trials import ScheduledTransform
from .transform_axes import TransformWriter

Move = Callable[[Any, Any], Any]  # a statement, from a step and the index of its first element


def cuda_func(transform: Transform, plain: bool = False) -> tirx.PrimFunc:
    """Tiled where one side's accesses would be scattered. `plain` is what Relay runs."""
    return _CudaWriter(transform, plain).kernel()


def with_launcher(source: str, name: str, trial: ScheduledTransform) -> str:
    """TVM's CUDA for `trial`, with a host function `name(source, result, stream)` to launch it."""
    signature = re.search(rf"{name}_kernel\((.*?)\)", source)
    assert signature is not None
    parameters = re.findall(r"(\w+\*) __restrict__ (src|dst)", signature[1])
    arguments = ", ".join(f"({kind}){which}" for kind, which in parameters)
    grid = grid_of(trial.transform, trial.is_plain)
    launch = f"{name}_kernel<<<{grid.blocks}, {grid.threads}, 0, stream>>>({arguments});"
    return f"{source}void {name}(void* src, void* dst, cudaStream_t stream = 0) {{ {launch} }}\n"


class _CudaWriter:
    def __init__(self, transform: Transform, plain: bool) -> None:
        self._grid = grid = grid_of(transform, plain)
        self._plain = plain
        self._run = nest_of(transform).run
        self._bits = 8 * transform.item_size
        most = max(BANK // transform.item_size, 1)
        # These count the elements in a word.
        self._loaded = 1 if plain else min(grid.loads.width, most)
        self._stored = min(grid.stores.width, most)
        self._build = TransformWriter(transform, self._loaded, self._stored)

    def kernel(self) -> tirx.PrimFunc:
        build = self._build
        body = self._strided if self._plain else self._staged

        def one_block(block: Any) -> Any:
            return build.loop(self._grid.threads, lambda t: body(block, t), thread="threadIdx.x")

        return build.function(build.loop(self._grid.blocks, one_block, thread="blockIdx.x"))

    def _strided(self, block: Any, thread: Any) -> Any:
        """Each step loads what it stores."""
        build = self._build

        def move(_: Any, index: Any) -> Any:
            places = [self._grid.place(block, index + i, True) for i in range(self._stored)]
            word = self._joined(
                [tirx.BufferLoad(build.source, [build.index(p.src)]) for p in places]
            )
            store = tirx.BufferStore(build.result, word, [self._words(places[0].dst, self._stored)])
            return tirx.IfThenElse(tirx.all(*places[0].inside), store, None)

        return self._sweep(self._grid.stores, thread, move, tirx.ForKind.SERIAL)

    def _staged(self, block: Any, thread: Any) -> Any:
        """All loads start before any is used. Else nvcc makes guarded ones wait for each other."""
        build = self._build
        grid = self._grid
        dtype = str(build.source.dtype)
        lanes = grid.loads.width // self._loaded
        held = tirx.decl_buffer(
            [build.index(grid.loads.steps * lanes)], dtype, "held", scope="local"
        )
        slots = build.index(-(-grid.slots // self._loaded))
        tile = tirx.decl_buffer([slots], dtype, "tile", scope="shared")

        def load(step: Any, index: Any) -> Any:
            place = grid.place(block, index, True)
            value = tirx.BufferLoad(build.source, [self._words(place.src, self._loaded, lanes)])
            zero = tirx.const(0, dtype)
            nothing = tirx.Broadcast(zero, lanes) if lanes > 1 else zero
            guarded = tirx.if_then_else(tirx.all(*place.inside), value, nothing)
            return tirx.BufferStore(held, guarded, [self._words(step * lanes, 1, lanes)])

        def share(step: Any, index: Any) -> Any:
            place = grid.place(block, index, True)
            first = place.slot // self._loaded

            def one_word(lane: Any) -> Any:
                word = tirx.BufferLoad(held, [step * lanes + lane])
                return tirx.BufferStore(tile, word, [first + lane])

            moves = build.loop(lanes, one_word, tirx.ForKind.UNROLLED)
            return tirx.IfThenElse(place.inside[0], moves, None)

        def store(step: Any, index: Any) -> Any:
            place = grid.place(block, index, False)
            if grid.slots:
                value = self._gathered(tile, block, index)
            else:
                value = tirx.BufferLoad(held, [self._words(step * lanes, 1, lanes)])
            where = self._words(place.dst, self._stored, grid.stores.width // self._stored)
            move = tirx.BufferStore(build.result, value, [where])
            return tirx.IfThenElse(tirx.all(*place.inside), move, None)

        statements = [tirx.AllocBuffer(held), self._sweep(grid.loads, thread, load)]
        if grid.slots:
            barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
            statements += [tirx.AllocBuffer(tile), self._sweep(grid.loads, thread, share), barrier]
        return tirx.SeqStmt([*statements, self._sweep(grid.stores, thread, store)])

    def _gathered(self, tile: Any, block: Any, index: Any) -> Any:
        """The vector that a store takes from the tile."""
        piece = math.gcd(self._run, self._loaded, self._stored)  # elements that stay together

        def read(lane: int) -> Any:
            slot = self._grid.place(block, index + lane, False).slot
            word = tirx.BufferLoad(tile, [slot // self._loaded])
            if piece == self._loaded:
                return word
            shift = (slot % self._loaded * self._bits).astype("uint32")
            return (word.astype("uint32") >> shift).astype(f"uint{piece * self._bits}")

        words = [
            self._joined([read(first + lane) for lane in range(0, self._stored, piece)])
            for first in range(0, self._grid.stores.width, self._stored)
        ]
        return tirx.Shuffle(words, list(range(len(words)))) if len(words) > 1 else words[0]

    def _joined(self, pieces: Sequence[Any]) -> Any:
        """One word of the result, whose first piece is its lowest."""
        if len(pieces) == 1:
            return pieces[0]
        bits = self._stored * self._bits // len(pieces)
        shifted = (
            piece.astype("uint32") << tirx.const(position * bits, "uint32")
            for position, piece in enumerate(pieces)
        )
        return reduce(operator.or_, shifted).astype(str(self._build.result.dtype))

    def _words(self, element: Any, in_word: int, lanes: int = 1) -> Any:
        """The index of `lanes` words. It shows its alignment, or TVM would move them one by one."""
        first = self._build.index(element // (in_word * lanes) * lanes)
        return tirx.Ramp(first, self._build.index(1), lanes) if lanes > 1 else first

    def _sweep(
        self, sweep: Sweep, thread: Any, move: Move, kind: Any = tirx.ForKind.UNROLLED
    ) -> Any:
        def one_step(step: Any) -> Any:
            return move(step, (step * self._grid.threads + thread) * sweep.width)

        return self._build.loop(sweep.steps, one_step, kind)
