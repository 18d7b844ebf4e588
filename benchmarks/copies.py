"""Whether a copy beside a product pays: in place, over a copy and the product in plain order.

python -m benchmarks.copies

Each kernel is the best of its first proposals, on one thread, with its tensors in the cache. A
figure is the median of the rounds, and under 1 where it is faster to make no copy.
"""

import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.serving import seconds
from tests.support.workloads import (
    attention_of,
    matmul_of,
    transpose_of,
)
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.runner import load_runtime
from tvm_graph_tuner_ext.backends.thread_pool import configure
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.codegen.objects import link_kernels, write_kernel
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.strided import Strided
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.arguments import signature
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel

PROPOSALS = 4
ROUNDS = 11
HEADS = (3, 197, 64), (12, 128, 32), (6, 1500, 64), (8, 49, 32), (4, 1024, 16)
MATMULS = (512, 512, 512), (1024, 64, 16), (64, 4096, 64), (4096, 256, 8)
DENSES = (512, 196, 256), (768, 196, 384), (1024, 64, 64), (256, 1024, 1024), (3136, 32, 32)


def runs(workload, layouts=(MATRIX, MATRIX)):
    toolchain = load_toolchain()
    found = []
    info = toolchain.target()
    for config in proposals(workload, *layouts, Cpu(info.lanes, info.registers, 1))[:PROPOSALS]:
        kernel = Kernel(Task(workload), config)
        with tempfile.TemporaryDirectory() as folder:
            name = write_kernel(load_backend(), kernel, info, Path(folder))
            library = link_kernels([name], info, Path(folder))
            function = load_runtime().load_module(str(library))[name]
        found.append(partial(function, *(toolchain.tensor(np.ones(*t)) for t in signature(kernel))))
    return found


def ratio(in_place, plain, moves):
    copies = [runs(transpose_of(*move, "float32")) for move in moves]
    sides = in_place, plain, *copies
    times = np.array([[min(map(seconds, side)) for side in sides] for _ in range(ROUNDS)])
    return np.median(times[:, 0] / times[:, 1:].sum(1))


def through_views(workload, moves):
    """`moves` gives the shape that an operand is held in and its transpose, by its place."""
    whole = [Strided.whole(math.prod(shape)) for shape in workload.tensor_shapes]
    views = [view.transposed(*moves[i]) if i in moves else view for i, view in enumerate(whole)]
    sides = (runs(replace(workload, views=tuple(each))) for each in (views, whole))
    return ratio(*sides, moves.values())


def attention(from_tokens, heads, tokens, depth):
    workload = attention_of(heads, tokens, depth, tokens, depth)
    if not from_tokens:
        return through_views(workload, dict.fromkeys((0, 2), ((heads, depth, tokens), (0, 2, 1))))
    orders = enumerate([(1, 0, 2), (1, 2, 0), (1, 0, 2)])
    return through_views(workload, {i: ((tokens, heads, depth), order) for i, order in orders})


def matmul(place, *sizes):
    held = sizes[place : place + 2][::-1]
    return through_views(matmul_of(1, *sizes), {place: (held, (1, 0))})


def dense(before, rows, inputs, outputs):
    """In place it is a 1x1 conv with one side in NCHW."""
    layouts = ("NCHW", "NHWC") if before else ("NHWC", "NCHW")
    in_place = runs(Workload("conv2d", (1, inputs, 1, rows), outputs), layouts)
    move = (inputs, rows) if before else (rows, outputs), (1, 0)
    return ratio(in_place, runs(Workload("dense", (rows, inputs), outputs)), [move])


def main():
    configure(1)
    print(f"On {this_machine()}")
    for name, case, side, sizes in [
        ("attention, heads split from tokens", attention, True, HEADS),
        ("attention, heads split from planes", attention, False, HEADS),
        ("matmul, left operand transposed", matmul, 0, MATMULS),
        ("matmul, right operand transposed", matmul, 1, MATMULS),
        ("dense, input transposed", dense, True, DENSES),
        ("dense, result transposed", dense, False, DENSES),
    ]:
        print(f"{name}:", *(f"{case(side, *each):.2f}" for each in sizes), flush=True)


if __name__ == "__main__":
    main()
