"""A family that is only added to the table is proposed, chosen and built."""

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, run_built
from tests.support.kernel_runs import HOST, compile_kernel, tensor
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels.estimates import Work
from tvm_graph_tuner_ext.kernels.families import FAMILIES, refusals
from tvm_graph_tuner_ext.kernels.family import FLOAT32, LANES, Family, Knob
from tvm_graph_tuner_ext.kernels.space import neighbours, proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel

INT32 = ("int32",) * 3
CPU = Cpu(8, 16, 1)


class Toy(Family):
    """A 1x1 conv, one number at a time. It claims to take next to no time."""

    name = "toy"
    ops = ("conv2d",)
    dtypes = (FLOAT32, INT32)
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    knobs = dict(lanes=LANES, boast=Knob(3))

    def shape_refusal(self, w):
        plain = w == Workload(w.op, w.shape, w.channels, dtypes=w.dtypes)
        return None if plain else "takes only plain 1x1 convs"

    def propose(self, w, in_layout, out_layout, cpu):
        return [{"boast": boast} for boast in (1, 2, 4)]

    def work(self, w, config, cpu):
        return Work(1 / config["boast"], cpu.threads)

    def emit(self, b, w, config, data, weight, out):
        inputs = w.shape[1]
        pixels = w.shape[2] * w.shape[3]
        with b.parallel(w.shape[0], w.channels) as (image, channel), b.loop(pixels) as pixel:
            terms = [
                b.load(data.array, data.offset(image, i) + pixel * data.block)
                * b.load(weight, channel * inputs + i)
                for i in range(inputs)
            ]
            out.store(image, channel, pixel, [sum(terms[1:], terms[0])], 1)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(FAMILIES, Toy.name, Toy())


def test_it_is_ranked_among_the_others_and_searched():
    w = Workload("conv2d", (1, 8, 12, 12), 16)
    configs = proposals(w, "NCHW", "NCHW8c", CPU)
    assert list(map(str, configs[:2])) == ["toy lanes=8 boast=2", "toy lanes=8 boast=1"]
    assert [config["boast"] for config in neighbours(w, configs[0], CPU)] == [3, 1]


def test_it_runs_number_types_that_no_other_family_does():
    w = Workload("conv2d", (1, 3, 2, 2), 2, dtypes=INT32)
    assert refusals(w) == []
    data = np.arange(12, dtype="int32").reshape(w.shape) + (1 << 25)  # past float32's digits
    weight = np.arange(6, dtype="int32").reshape(w.weight_shape)
    out = tensor(np.zeros(w.out_shape, "int32"))
    kernel = Kernel(Task(w), proposals(w, "NCHW", "NCHW", CPU)[0])
    compile_kernel(kernel, HOST)["main"](tensor(data), tensor(weight), out)
    np.testing.assert_array_equal(out.numpy(), np.einsum("nchw,ocij->nohw", data, weight))


def test_tune_chooses_it_and_the_model_is_right(tmp_path, monkeypatch):
    # With no timings Relay keeps TVM's templates, and no worker process knows this family.
    monkeypatch.setattr(load_backend(), "untimed_candidates", lambda *_: None)
    rng = np.random.default_rng(0)
    weight = onnx.numpy_helper.from_array(rng.standard_normal((16, 8, 1, 1), "float32"), "w")
    nodes = [onnx.helper.make_node("Conv", ["image", "w"], ["x"])]
    nodes.append(onnx.helper.make_node("Relu", ["x"], ["y"]))
    path = onnx_nets.save(tmp_path / "net.onnx", nodes, [weight])
    model = gt.load_model(path)
    plan = gt.tune(*model, budget=0, transform_cost=lambda transform: 1e-6)
    assert [layer.kernel.config.kernel for layer in plan.layers if layer.kernel] == ["toy"]
    inputs = {"image": rng.standard_normal((1, 8, 12, 12), "float32")}
    assert_close(run_built(plan.build(*model), inputs), onnx_nets.reference(path, inputs))
