"""The ops between the layers, one at a time, beside ONNX Runtime on one thread.

python -m benchmarks.single_ops [--threads 1 2] [--only WORD ...]

Each is a model of its own, built with no budget and checked. A cell is our time over ONNX
Runtime's in the same round: the median of the rounds. Neither copies its inputs or outputs.
"""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.backends.thread_pool import run_on
from tvm_graph_tuner_ext.core.hardware import this_machine

X = "float[256,1024] x"
LONG = "float[4,50000] x"
IMAGE = "float[1,64,56,56] x"
WIDE = "double[256,1024] x"
WHOLE = "int64[256,1024] x"
# Inputs, then nodes in ONNX's text, where <1,2> is a constant. Integers lie from 0 to 255.
OPS = {
    "cumsum along rows": (X, "y = CumSum(x, <1>)"),
    "cumsum down columns": (X, "y = CumSum(x, <0>)"),
    "cumsum in reverse": (X, "y = CumSum<reverse=1, exclusive=1>(x, <1>)"),
    "cumsum of int64": (WHOLE, "y = CumSum(x, <1>)"),
    "top 50 of 50,000": (LONG, "y, z = TopK(x, <50>)"),
    "top 2 of 16": ("float[8192,16] x", "y, z = TopK(x, <2>)"),
    "top 5 down columns": (X, "y, z = TopK<axis=0>(x, <5>)"),
    "sort of rows": (X, "y, z = TopK(x, <1024>)"),
    "argmax along rows": (LONG, "y = ArgMax<axis=1>(x)"),
    "argmax over channels": (IMAGE, "y = ArgMax<axis=1>(x)"),
    "product along rows": (X, "y = ReduceProd(x, <1>)"),
    "product down columns": (X, "y = ReduceProd(x, <0>)"),
    "sum of float64": (WIDE, "y = ReduceSum(x, <1>)"),
    "maximum of int64": (WHOLE, "y = ReduceMax(x, <1>)"),
    "scatter of rows": (f"{X}, int64[128,1] i, float[128,1024] u", "y = ScatterND(x, i, u)"),
    "scatter-add of rows": (
        f"{X}, int64[512,1] i, float[512,1024] u",
        'y = ScatterND<reduction="add">(x, i, u)',
    ),
    "scatter along rows": (
        f"{X}, int64[256,64] i, float[256,64] u",
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
    ),
    "gather along rows": (f"{X}, int64[256,512] i", "y = GatherElements<axis=1>(x, i)"),
    "exp of float64": (WIDE, "y = Exp(x)"),
    "log of float64": (WIDE, "a = Abs(x)  y = Log(a)"),
    "tanh of float64": (WIDE, "y = Tanh(x)"),
    "sin of float64": (WIDE, "y = Sin(x)"),
    "softmax of float64": (WIDE, "y = Softmax(x)"),
    "exp of two columns": ("float[131072,2] x", "y = Exp(x)"),
    "add of two columns": ("float[131072,2] x, float[131072,2] u", "y = Add(x, u)"),
    "where on a mask": (f"{X}, bool[256,1024] m", "n = Neg(x)  y = Where(m, x, n)"),
    "transposed matrix": (X, "y = Transpose(x)"),
    "transposed stack": ("float[4,196,384] x", "y = Transpose<perm=[0,2,1]>(x)"),
    "heads split": ("float[2,256,8,64] x", "y = Transpose<perm=[0,2,1,3]>(x)"),
    "keys split": ("float[2,256,8,64] x", "y = Transpose<perm=[0,2,3,1]>(x)"),
    "patches unfolded": ("float[96,32,2,32,2] x", "y = Transpose<perm=[2,4,1,3,0]>(x)"),
    "slice of odd length": (X, "y = Slice(x, <1>, <1020>, <1>)"),
    "concat of rows": (f"{X}, float[256,7] u", "y = Concat<axis=1>(x, u)"),
    "concat of 50": ("float[8,256] x", f"y = Concat<axis=1>({', '.join(['x'] * 50)})"),
    "zero padding": (X, "y = Pad(x, <1,3,1,4>)"),
    "reflected padding": (IMAGE, 'y = Pad<mode="reflect">(x, <0,0,3,3,0,0,3,3>)'),
    "tile": ("float[256,64] x", "y = Tile(x, <2,8>)"),
}


def model_of(inputs, nodes):
    constants = []

    def constant(match):
        array = np.array(match[1].split(","), "int64")
        constants.append(onnx.numpy_helper.from_array(array, f"c{len(constants)}"))
        return constants[-1].name

    outputs = "y, z" if "y, z =" in nodes else "y"
    body = re.sub(r"<([-\d,]+)>", constant, nodes)
    head = f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => ({outputs})'
    model = onnx.parser.parse_model(f"{head} {{ {body} }}")
    model.graph.initializer.extend(constants)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def inputs_for(model):
    rng = np.random.default_rng(0)
    arrays = {}
    for value in model.graph.input:
        shape = [size.dim_value for size in value.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        is_float = dtype.kind == "f"
        most = 2 if dtype.kind == "b" else 256
        array = rng.normal(size=shape) if is_float else rng.integers(most, size=shape)
        arrays[value.name] = array.astype(dtype)
    return arrays


def seconds(run):
    """The median of a burst. It is long enough for a second core to have woken."""
    ends = [time.perf_counter()]
    while len(ends) < 4 or ends[-1] < ends[0] + 0.04:
        run()
        ends.append(time.perf_counter())
    return np.median(np.diff(ends))


def race(model, folder, threads, rounds):
    """ONNX Runtime's seconds, and our time over them."""
    path = folder / "op.onnx"
    inputs = inputs_for(model)
    onnx.save(model, path)
    gt.tune(path, inputs=inputs, budget=0, threads=threads, output=folder)
    ours = gt.load(folder)
    ours(inputs)
    ((runner, _),) = ours._idle
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    theirs = partial(onnxruntime.InferenceSession(path, options).run, None, inputs)
    burst = partial(seconds, runner.run)
    times = np.array([[run_on(threads, burst), seconds(theirs)] for _ in range(rounds)])
    return np.median(times[:, 1]), np.median(times[:, 0] / times[:, 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="ours")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the ops' names")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"On {this_machine()}, beside ONNX Runtime {onnxruntime.__version__}\n")
    print("| op | ONNX Runtime, µs |", *(f"threads: {n} |" for n in options.threads))
    print("| --- " * (2 + len(options.threads)) + "|")
    for name, written in OPS.items():
        if any(word in name for word in options.only):
            cells = []
            for threads in options.threads:
                with tempfile.TemporaryDirectory() as folder:
                    cells.append(race(model_of(*written), Path(folder), threads, options.rounds))
            ratios = (f"{ratio:.2f} |" for _, ratio in cells)
            print(f"| {name} | {cells[0][0] * 1e6:.0f} |", *ratios, flush=True)


if __name__ == "__main__":
    main()
