"""What a call through gt.load adds to a model's time.

python -m benchmarks.serving [FOLDER]

FOLDER is one that tune wrote. Without it, a small CNN is built that takes about 2 ms here. The
model's call takes turns with plain TVM running the same library on inputs that are already in
place, so the difference holds every check, and the copies of the inputs and outputs. A second
figure leaves out one copy of the inputs, which any caller of TVM makes to align them. Both
compare two executors, which is noisy. A third is the time that a call spends outside its executor.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.core.hardware import this_machine

WANTED_SECONDS, TRIAL_DEPTH, BURST = 2e-3, 8, 10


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
    build(folder, TRIAL_DEPTH, size, threads)
    model = gt.load(folder)
    inputs = inputs_for(model)
    depth = TRIAL_DEPTH * WANTED_SECONDS / seconds(lambda: model(inputs))
    build(folder, max(1, round(depth)), size, threads)


def contenders(model, folder):
    inputs = inputs_for(model)
    outputs = model(inputs)  # this also sets the thread count for plain TVM
    plain, expected = load_backend().load_model(folder / "model.so", inputs)
    np.testing.assert_equal(list(outputs.values()), expected)
    pairs = [(np.empty_like(array), array) for array in inputs.values()]

    def copying():
        for memory, array in pairs:
            memory[...] = array
        plain()

    return plain, copying, lambda: model(inputs)


def race(folder, rounds, loads):
    """Each contender's seconds in each round."""
    times = []
    for _ in range(loads):  # where its memory lands changes a model's time by more than a call
        runs = contenders(gt.load(folder), folder)
        times += [list(map(seconds, runs)) for _ in range(rounds)]
    return np.transpose(times)


def outside(model, calls=1000):
    """The median seconds of a call before and after its executor, which also copies the outputs."""
    inputs, runner, times = inputs_for(model), model._idle.pop(), []

    def run():
        times.append(time.perf_counter())
        outputs = runner.run()
        times.append(time.perf_counter())
        return outputs

    model._idle.append(runner._replace(run=run))
    for _ in range(calls):
        times.append(time.perf_counter())
        model(inputs)
        times.append(time.perf_counter())
    start, entered, left, end = np.reshape(times, (-1, 4)).T
    return np.median(entered - start + end - left), np.median(left - entered)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--size", type=int, default=112, choices=[28, 56, 112, 224], help="image")
    parser.add_argument("--threads", type=int, default=1, help="of the small CNN")
    parser.add_argument("--rounds", type=int, default=20, help="for each load")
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
    around, within = outside(model)
    print(f"outside its executor: {around * 1e6:.0f} µs, {around / within:.2%}")


if __name__ == "__main__":
    main()
