"""The time that `gt.load_model` takes, and how it grows with the number of nodes.

python -m benchmarks.onnx_reading
"""

import tempfile
import time
from pathlib import Path

import onnx

import tvm_graph_tuner_ext as gt
from tests.support.onnx_cases import Net
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import this_machine


def network(nodes):
    """Blocks of ten nodes: a conv, attention, and a reshape to a computed shape."""
    n = Net(17)
    x = "x"
    for _ in range(nodes // 10):
        y = n.op("Relu", n.conv(x, k=3, pads=[1] * 4))
        scores = n.op("Softmax", n.op("MatMul", y, n.op("Transpose", y, perm=[0, 1, 3, 2])))
        y = n.op("Reshape", n.op("MatMul", scores, n.weight(8, 8)), n.op("Shape", x))
        x = n.op("LayerNormalization", n.op("Add", x, y), n.weight(8))
    return n.finish(x)


def seconds(path):
    started = time.perf_counter()
    gt.load_model(path)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = {nodes: Path(folder, f"{nodes}.onnx") for nodes in (10, 1000, 4000)}
        for nodes, path in paths.items():
            onnx.save(network(nodes), path)
        rounds = [list(map(seconds, paths.values())) for _ in range(3)]
    _, short, deep = map(min, zip(*rounds))  # the first run also imports TVM
    print(f"1,000 nodes: {short:.2f} s; 4,000 nodes: {deep:.2f} s, {deep / short:.1f}x")
    print(f"Measured under {load_toolchain().name} on {this_machine()}.")


if __name__ == "__main__":
    main()
