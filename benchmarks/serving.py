"""What a call through gt.load adds to a model's time.

python -m benchmarks.serving [FOLDER]

FOLDER is one that tune wrote. Without it, a small CNN is built that takes about 2 ms here. The
model's call takes turns with TVM's own run function, on inputs that are already in place and with
outputs that are left there, so the difference holds every check and every copy. A second figure
leaves out one copy of the inputs, which any caller of TVM makes to align them. All three run the
same executor, since where its memory lands changes a model's time by more than a call does.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.core.hardware import this_machine

WANTED_SECONDS, TRIAL_DEPTH, BURST = 2e-3, 8, 4


def build(folder, depth, size, threads):
    """A stem that brings an image to 28 x 28, and `depth` convs."""
    rng, nodes, weights, x = np.random.default_rng(0), [], [], "image"
    stride = size // 28
    for i, shape in enumerate([(48, 3, stride, stride), *[(48, 48, 3, 3)] * depth]):
        weight = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype("float32")
        weights.append(numpy_helper.from_array(weight, f"w{i}"))
        window = dict(pads=[1] * 4) if i else dict(strides=[stride] * 2)
        nodes.append(helper.make_node("Conv", [x, f"w{i}"], [f"c{i}"], **window))
        nodes.append(helper.make_node("Relu", [f"c{i}"], [x := f"r{i}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["features"]))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, size, size))
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, (1, 48, 1, 1))
    graph = helper.make_graph(nodes, "net", [image], [features], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, folder / "net.onnx")
    gt.tune(*gt.load_model(folder / "net.onnx"), budget=0, threads=threads, output=folder)


def inputs_for(model):
    rng = np.random.default_rng(0)
    return {
        name: rng.random(shape).astype(dtype) if dtype.kind == "f" else np.zeros(shape, dtype)
        for name, (shape, dtype) in model.inputs.items()
    }


def seconds(run):
    """The median of a burst, after one run that takes the caches back."""
    times = []
    for _ in range(BURST + 1):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def build_to_size(folder, size, threads):
    depth = TRIAL_DEPTH
    for _ in range(3):
        build(folder, depth, size, threads)
        model = gt.load(folder)
        ratio = WANTED_SECONDS / min(seconds(partial(model, inputs_for(model))) for _ in range(20))
        if 0.95 < ratio < 1.05:
            break
        depth = max(1, round(depth * ratio))


def contenders(model):
    inputs = inputs_for(model)
    model(inputs)  # this also sets the thread count for plain TVM
    ((runner, _),) = model._idle
    pairs = list(zip(runner.inputs, inputs.values()))

    def copying():
        for memory, array in pairs:
            memory[...] = array
        runner.run()

    return runner.run, copying, partial(model, inputs)


def race(folder, rounds, loads):
    """Each contender's seconds in each round."""
    times = []
    for _ in range(loads):
        runs = contenders(gt.load(folder))
        times += [list(map(seconds, runs)) for _ in range(rounds)]
    return np.transpose(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--size", type=int, default=112, choices=[28, 56, 112, 224], help="image")
    parser.add_argument("--threads", type=int, default=1, help="of the small CNN")
    parser.add_argument("--rounds", type=int, default=30, help="for each load")
    parser.add_argument("--loads", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.folder:
            build_to_size(Path(scratch), options.size, options.threads)
        folder = options.folder or Path(scratch)
        plain, copying, served = race(folder, options.rounds, options.loads)
        model = gt.load(folder)
    print(f"{model} under {model.plan.ir}, on {this_machine()}: {np.median(served) * 1e3:.3f} ms")
    for name, base in ("inputs in place", plain), ("copying its inputs", copying):
        low, median, high = np.percentile(100 * (served / base - 1), [25, 50, 75])
        print(
            f"over plain TVM, {name} ({np.median(base) * 1e3:.3f} ms): "
            f"{np.median(served - base) * 1e6:+.0f} µs, {median:+.2f}% ({low:+.2f} to {high:+.2f})"
        )


if __name__ == "__main__":
    main()
