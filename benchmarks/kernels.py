"""GFLOP/s of our kernels on typical layers, with bias and ReLU, and weights not in the near caches.

    python benchmarks/kernels.py --threads 1 --proposals 3

It prints the first proposal, which runs when nothing is measured, and the best of those timed.
"""

from tvm_graph_tuner_ext.kernels.spec import Operand, Step, Workload

BIAS_RELU = (
    Step("add", (Operand("step", 0), Operand("channel", 0))),
    Step("maximum", (Operand("step", 1), Operand("scalar", 0.0))),
)


def conv(inputs, size, outputs, window=1, stride=1, groups=1):
    shape, padding = (1, inputs, size, size), (window // 2,) * 4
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
