"""The peak memory of `tune`, with all its child processes, on a stack of dense layers.

python -m benchmarks.compile_memory --gigabytes 1

It counts what the system could not take back: anonymous and shared memory, with each page once.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tvm_graph_tuner_ext.core.hardware import this_machine

WIDTH = 2048


def write_model(folder, layers, inside):
    """Its weights lie in a file of their own, as those of over 2 GB must, or else `inside`."""
    rng = np.random.default_rng(0)
    nodes = []
    weights = []
    with open(folder / "weights", "wb") as file:
        for i in range(layers):
            data = (rng.standard_normal((WIDTH, WIDTH), "float32") / WIDTH**0.5).tobytes()
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in dict(
                location="weights", offset=file.tell(), length=len(data)
            ).items():
                weight.external_data.add(key=key, value=str(value))
            file.write(data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]))
    ends = (
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (8, WIDTH))] for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    if inside:
        onnx.load_external_data_for_model(model, str(folder))
    onnx.save(model, folder / "model.onnx")


def bytes_of_family(pid):
    total = 0
    with suppress(OSError):  # it has ended
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", text)))
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(map(bytes_of_family, (task / "children").read_text().split()))
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1, help="of weights")
    parser.add_argument("--inside", action="store_true", help="keep the weights in the ONNX file")
    options = parser.parse_args()
    layers = round(options.gigabytes * 1e9 / (4 * WIDTH**2))
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch), layers, options.inside)
        arguments = "tune", f"{scratch}/model.onnx", "-o", f"{scratch}/out", "--budget", "0"
        started = time.monotonic()
        peak = 0
        with subprocess.Popen([sys.executable, "-m", "tvm_graph_tuner_ext", *arguments]) as process:
            while process.poll() is None:
                peak = max(peak, bytes_of_family(process.pid))
                time.sleep(0.05)
        seconds = time.monotonic() - started
    if process.returncode:
        sys.exit("tuning failed")
    weights = 4 * WIDTH**2 * layers
    print(f"{weights / 1e9:.2f} GB of weights: a peak of {peak / 1e9:.2f} GB, in {seconds:.0f} s.")
    print(f"Measured on {this_machine()}.")


if __name__ == "__main__":
    main()
