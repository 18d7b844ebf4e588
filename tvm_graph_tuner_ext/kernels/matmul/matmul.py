"""The product of two batches of matrices, neither of which is known when the model is built."""

from collections.abc import Iterator, Sequence

from ...graph.sizes import smaller
from ...graph.workloads import Matmul
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share
from ..estimates import FROM_CACHE, Work
from ..family import Knobs
from ..product import SPLITS
from ..spec import Config, Cpu
from .batches import BatchedFamily, Block, Matrix, Product, each_block, lanes_for, row_tiles


class MatmulFamily(BatchedFamily[Matmul]):
    name = "matmul"
    ops = ("matmul",)
    versions = dict(sse=2, avx2=2, avx512=2, neon=2)
    knobs = dict(BatchedFamily.knobs, splits=SPLITS)

    def products(self, w: Matmul, config: Config) -> list[Product]:
        lanes = lanes_for(config["lanes"], w.channels)
        return [Product(config, w.shape[2], w.channels, lanes, self.dot)]

    def propose(self, w: Matmul, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        return self.tilings(w, cpu, w.shape[2])

    def _parts(self, w: Matmul, config: Config) -> tuple[int, int]:
        (product,) = self.products(w, config)
        tiles = row_tiles(w, config).count
        return smaller(config["splits"], product.panels.count), smaller(config["chunks"], tiles)

    def work(self, w: Matmul, config: Config, cpu: Cpu) -> Work:
        batch, rows, depth = w.shape
        splits, chunks = self._parts(w, config)
        moved = FROM_CACHE * batch * rows * (depth * splits + w.channels)
        return Work(self.cycles(w, config, cpu) + moved, batch * splits * chunks)

    def compute(self, b: Builder, w: Matmul, config: Config, arrays: Sequence[Array]) -> None:
        (product,) = self.products(w, config)
        splits, chunks = self._parts(w, config)
        with b.parallel(w.shape[0], splits, chunks) as (index, split, chunk):
            left, right, out = (
                Matrix.of(b, *each, index) for each in zip(arrays, w.views, w.tensor_shapes)
            )
            panels = share(b, product.panels.count, splits, split)
            packed = product.pack(b, right, panels)

            def write(block: Block) -> None:
                def store(i: Expr, column: Expr, value: Expr, remaining: Expr) -> None:
                    out.store(block.row(i), column, value, product.lanes, remaining)

                rows = block.gather(left, product)
                product.multiply(b, block, rows, packed, store, panels)

            each_block(b, w, config, chunk, write)
