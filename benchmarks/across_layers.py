"""What choices that span layers could gain, tried by hand. Each figure is an upper bound.

python -m benchmarks.across_layers [MODEL.onnx ...]

- A chain in bands: a block of MobileNetV2 on the whole picture, against the same block on a band of
  its rows, whose tensors all stay in the cache. The band pays nothing for the rows that it shares
  with its neighbours, and its input and output are in the cache too.
- A conv and its pool, in the same way.
- Q, K and V as three products, against one.
- For each MODEL, on two threads: the gain if each layer ran on one thread where that is faster,
  and if the threads never met between layers. On one thread: the share of its squeeze-and-excite
  blocks' multiplications, which the next conv could do, and that of its pools after convs.
- The first ResNet-50, whose stages begin with strided 1x1 convs, with its strides moved up and not.
  The tuner does move them, so this figure is no bound.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from benchmarks.models import print_table
from tests.support import zoo
from tvm_graph_tuner_ext import rewrites
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.measure.models import example_inputs

# The side of the picture; the channels before, within and after; the stride.
BLOCKS = (112, 16, 96, 24, 2), (56, 24, 144, 24, 1), (56, 24, 144, 32, 2), (28, 32, 192, 32, 1)
POOLED = (111, 64, 3), (224, 64, 2), (512, 16, 2)  # as in SqueezeNet, VGG and a large U-Net
BAND = 14  # rows
ROUNDS = 40


def tuned(nodes, shape, weights, outputs, folder, threads=1):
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
    return library(folder / "block.onnx", folder, threads)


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


def pooled(rows, side, channels, size, folder):
    """A conv at each end, which is not counted, keeps the pool in its own layout."""
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["a"], pads=[1] * 4),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[size] * 2, strides=[2, 2]),
        helper.make_node("Conv", ["b", "last"], ["y"]),
    ]
    weights = dict(first=(channels, 3, 3, 3), last=(4, channels, 1, 1))
    return tuned(nodes, [1, 3, rows, side], weights, ["y"], folder)


def pools(folder):
    rows = []
    for sizes in POOLED:
        side, _, size = sizes
        models = pooled(side, *sizes, folder), pooled(BAND + size - 2, *sizes, folder)
        whole, band = call_seconds(*models)
        times = whole[1], band[1] * side / BAND
        rows.append([sizes, *(f"{seconds * 1e6:.0f}" for seconds in times)])
    print_table(["side, channels, window", "a pool after its conv, µs", "in bands, µs"], rows)


def strides(folder):
    """The zoo's ResNet-50 has its strides on the 3x3 convs, so they go back to the convs before."""
    model = zoo.load("resnet50")
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    for before, conv in itertools.pairwise(convs):
        theirs, own = ({x.name: x.ints for x in node.attribute} for node in (before, conv))
        if (own["kernel_shape"], own.get("strides")) == ([3, 3], [2, 2]):
            theirs["strides"][:] = 2, 2
            own["strides"][:] = 1, 1
    del model.graph.value_info[:]
    onnx.save(model, file := folder / "resnet.onnx")
    moved = library(file, folder, threads=1)
    with patch.object(rewrites, "_TABLES", rewrites._TABLES[:-1]):
        written = library(file, folder, threads=1)
    times = (f"{calls.sum() * 1e3:.1f}" for calls in call_seconds(written, moved))
    print_table(["ResNet-50 as written, ms", "with its strides moved up, ms"], [list(times)])


def meeting_seconds(folder):
    """What it costs two threads to meet, from a chain of layers that have next to no work."""
    names = ["x", *(f"y{i}" for i in range(64))]
    nodes = [
        helper.make_node("Conv", [source, "w"], [result], group=16, pads=[1] * 4)
        for source, result in itertools.pairwise(names)
    ]
    both = tuned(nodes, [1, 16, 4, 4], {"w": (16, 1, 3, 3)}, names[-1:], folder, threads=2)
    alone, shared = call_seconds(gt.load(folder, threads=1), both)
    return np.median(shared - alone / 2)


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


def whole_models(files, folder):
    meeting = meeting_seconds(folder)
    rows = []
    for file in files:
        both = library(file, folder, threads=2)
        alone, shared = call_seconds(gt.load(folder, threads=1), both)
        names = [call.name for call in both.trace(example_inputs(both.plan.inputs))]
        is_excite = np.roll(np.equal(names, "avg_pool2d"), 3)  # a pool and two convs come first
        is_pool = np.equal(names, "max_pool2d")
        gains = (
            1 - np.minimum(alone, shared).sum() / shared.sum(),
            len(shared) * meeting / shared.sum(),
            alone[np.equal(names, "map") & is_excite].sum() / alone.sum(),
            alone[is_pool & np.roll(np.equal(names, "conv2d"), 1)].sum() / alone.sum(),
        )
        ratio = shared.sum() / alone.sum()
        rows.append([Path(file).stem, f"{ratio:.2f}", *(f"{gain:.1%}" for gain in gains)])
    heads = [
        "layers on one thread",
        f"no meetings, of {meeting * 1e6:.1f} µs",
        "no excite pass",
        "no pools",
    ]
    print_table(["model", "two threads over one", *heads], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mobilenet-v2"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chains(Path(scratch))
        pools(Path(scratch))
        products(Path(scratch))
        whole_models(options.models, Path(scratch))
        strides(Path(scratch))
    print(f"Measured on {this_machine()}.")


if __name__ == "__main__":
    main()
