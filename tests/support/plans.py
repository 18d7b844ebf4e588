"""Hand-written plans with SYNTHETIC times."""

from tvm_graph_tuner_ext.graph.layouts import Transform
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels.spec import Candidate, Config, Cpu
from tvm_graph_tuner_ext.pipeline.plan import Plan
from tvm_graph_tuner_ext.planning.parts import Conversion, Layer

SHAPE = (1, 16, 8, 8)
A = "NCHW8c"
B = "NCHW16c"


def kernel(reads=A, writes=A, seconds=1e-4, source="measured"):
    knobs = dict(lanes=8, vectors=2, pixels=4, unroll=1, chunks=1, splits=1, gather=0)
    return Candidate(Config("direct", reads, writes, tuple(knobs.items())), seconds, source)


def conv(*inputs, chosen=None, fastest=None, name=""):
    chosen = chosen or kernel()
    kernels = Workload("conv2d", SHAPE, 16), chosen, fastest or chosen
    return Layer("nn.conv2d", name, inputs, SHAPE, chosen.config.out_layout, True, *kernels)


def op(name, *inputs, layout=A):
    return Layer(name, "", inputs, SHAPE, layout, True)


def move(src, dst, producer, *readers, source="predicted"):
    return Conversion(Transform(SHAPE, src, dst), 2e-5, source, producer, readers)


def plan_of(layers, conversions=(), **fields):
    head = "0" * 64, "relay", "llvm", Cpu(8, 16, 1), ("layout_transform",), {}
    answer = dict(cost=1e-3, lower_bound=1e-3, optimal=True, method="dp")
    return Plan(*head, list(layers), list(conversions), **answer | fields)
