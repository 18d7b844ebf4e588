"""What choices that span layers could gain, tried by hand. Each figure is an upper bound.

python -m benchmarks.across_layers [MODEL.onnx ...]

- A chain in bands: a block of MobileNetV2 on the whole picture, against the same block on a band of
  its rows, whose tensors all stay in the cache. The band pays nothing for the rows that it shares
  with its neighbours, and its input and output are in the cache too.
- Q, K and V as three products, against one.
- For each MODEL, on two threads: the gain if each layer ran on one thread where that is faster.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from benchmarks.models import print_table
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.measure.models import example_inputs

# The side of the picture; the channels before, within and after; the stride.
BLOCKS = (112, 16, 96, 24, 2), (56, 24, 144, 24, 1), (56, 24, 144, 32, 2), (28, 32, 192, 32, 1)
BAND = 14  # rows
ROUNDS = 40


def tuned(nodes, shape, weights, outputs, folder):
    rng = np.random.default_rng(0)
    arrays = [
        numpy_helper.from_array(rng.normal(0, 0.1, sizes).astype("float32"), name)
        for name, sizes in weights.items()
    ]
    ends = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
    start = helper.make_tensor_value_info("x", 1, shape)
    graph = helper.make_graph(nodes, "block", [start], ends, arrays)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / "block.onnx")
    return library(folder / "block.onnx", folder, threads=1)


def library(file, folder, threads):
    gt.tune(file, budget=0, threads=threads, output=folder)
    return gt.load(folder)


def call_seconds(*models):
    """Each model's median time of each call, from runs in turns."""
    inputs = [example_inputs(model.plan.inputs) for model in models]
    traces = [[] for _ in models]
    for _ in range(ROUNDS):
        for model, arrays, rows in zip(models, inputs, traces):
            rows += [[call.seconds for call in model.trace(arrays)] for _ in range(4)][1:]
    return [np.median(rows, axis=0) for rows in traces]


def block(rows, side, before, within, after, stride, folder):
    """A conv at each end, which is not counted, keeps the block in its own layouts."""
    channels = [(before, 4), (within, before), (within, 1), (after, within), (4, after)]
    nodes = []
    weights = {}
    for i, sizes in enumerate(channels):
        window = dict(group=within, pads=[1] * 4, strides=[stride] * 2) if i == 2 else {}
        weights[f"w{i}"] = (*sizes, 3, 3) if window else (*sizes, 1, 1)
        nodes.append(
            helper.make_node("Conv", [f"y{i - 1}" if i else "x", f"w{i}"], [f"c{i}"], **window)
        )
        nodes.append(helper.make_node("Relu", [f"c{i}"], [f"y{i}"]))
    return tuned(nodes, [1, 4, rows, side], weights, ["y4"], folder)


def chains(folder):
    rows = []
    for sizes in BLOCKS:
        side = sizes[0]
        whole, band = call_seconds(block(side, *sizes, folder), block(BAND, *sizes, folder))
        times = whole[1:4].sum(), band[1:4].sum() * side / BAND
        rows.append([sizes, *(f"{seconds * 1e6:.0f}" for seconds in times)])
    print_table(["side, channels, stride", "whole, µs", "in bands, µs"], rows)


def products(folder):
    rows = []
    for tokens, width in (16, 384), (128, 384), (128, 768):
        three = [helper.make_node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"]
        weights = {f"w{name}": (width, width) for name in "qkv"}
        apart = tuned(three, [tokens, width], weights, "qkv", folder)
        joined = tuned(three[:1], [tokens, width], {"wq": (width, 3 * width)}, "q", folder)
        times = (calls.sum() for calls in call_seconds(apart, joined))
        rows.append([f"{tokens} x {width}", *(f"{seconds * 1e6:.0f}" for seconds in times)])
    print_table(["tokens x width", "three products, µs", "one, µs"], rows)


def threads(files, folder):
    rows = []
    for file in files:
        both = library(file, folder, threads=2)
        alone, shared = call_seconds(gt.load(folder, threads=1), both)
        gain = 1 - np.minimum(alone, shared).sum() / shared.sum()
        rows.append([Path(file).stem, f"{shared.sum() / alone.sum():.2f}", f"{gain:.1%}"])
    print_table(["model", "two threads over one", "gain from layers on one thread"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mobilenet-v2"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chains(Path(scratch))
        products(Path(scratch))
        threads(options.models, Path(scratch))
    print(f"Measured on {this_machine()}.")


if __name__ == "__main__":
    main()
