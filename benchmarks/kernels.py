"""GFLOP/s of our kernels on typical layers, with an epilogue, and with weights from memory.

    python benchmarks/kernels.py --threads 1 --proposals 3

It prints the first proposal, which runs when nothing is measured, and the best of those timed.
"""

import argparse
import math
import os
import tempfile
from dataclasses import replace

from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.graph.epilogues import Operand, Step, Task
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.families import in_float32
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel
from tvm_graph_tuner_ext.measure.device import ThisMachine

BIAS_RELU = (
    Step("add", (Operand("step", 0), Operand("channel", 0))),
    Step("maximum", (Operand("step", 1), Operand("scalar", 0.0))),
)
REQUANTIZE = (
    Step("multiply_add", (Operand("step", 0), Operand("channel", 0), Operand("channel", 1))),
    Step("uint8", (Operand("step", 1),)),
)


def conv(inputs, size, outputs, window=1, stride=1, groups=1):
    shape = (1, inputs, size, size)
    padding = (window // 2,) * 4
    return Workload("conv2d", shape, outputs, (window,) * 2, (stride,) * 2, padding, groups=groups)


WORKLOADS = [
    conv(3, 224, 64, 7, 2),
    conv(64, 56, 64, 3),
    conv(128, 28, 128, 3),
    conv(256, 14, 256, 3),
    conv(512, 7, 512, 3),
    conv(32, 28, 96, 5),
    conv(64, 56, 256),
    conv(1024, 14, 256),
    conv(272, 14, 272, groups=4),
    conv(144, 56, 144, 3, groups=144),
    Workload("dense", (128, 768), 768),
]


def layout(workload, channels):
    if workload.op == "dense":
        return MATRIX
    return "NCHW" if channels % 16 else "NHWC" if workload.has_zero_point else "NCHW16c"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--proposals", type=int, default=3, help="to time for each layer")
    parser.add_argument("--type", choices=["float32", "int8", "bfloat16"], default="float32")
    options = parser.parse_args()
    info = load_toolchain().target()
    cpu = Cpu(info.lanes, info.registers, options.threads, dots=info.dots)
    cpu = cpu if options.type == "bfloat16" else in_float32(cpu)
    print(f"{this_machine()}; {cpu.threads} thread(s); GFLOP/s count a direct conv's operations")
    with tempfile.TemporaryDirectory() as store, ThisMachine(info, cpu.threads) as device:
        os.environ["XDG_CACHE_HOME"] = store  # so that no earlier timing is reused
        for w in WORKLOADS:
            task = Task(w, BIAS_RELU)
            if options.type == "int8":
                w = replace(w, dtypes=("uint8", "int8", "int32"), has_zero_point=True)
                task = Task(w, REQUANTIZE)
            configs = proposals(w, layout(w, w.shape[1]), layout(w, w.channels), cpu)
            kernels = [Kernel(task, config) for config in configs[: options.proposals]]
            timings = device.time_kernels(kernels, cold=True, deadline=math.inf)
            rates = {t.kernel.config: w.flops / t.seconds / 1e9 for t in timings}
            best = max(rates, key=rates.get)
            print(f"{w!s:48} first {rates[configs[0]]:4.0f}  best {rates[best]:4.0f}  {best}")


if __name__ == "__main__":
    main()
