"""A Program's checks, and its use of the caller's memory."""

import ctypes
import mmap

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.checks import assert_close, run_built
from tests.support.served import expected, tuned
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.libraries import write_untuned
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.codegen.program import Buffer, BufferView
from tvm_graph_tuner_ext.codegen.sequencing import work_of
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.sizes import Symbol, at
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel
from tvm_graph_tuner_ext.runtime import model as loader

# Each op has an index or a divisor of its own, which `way` spoils in turn.
CHECKED = """
checked (int64[6] way, float[4, 3] x, int32[2] n, bool flag)
=> (float[1, 3] a, float[64, 256] b, float[4, 3] c, int32[2] d, int32[2] e, float[1, 3] f) {
    i0, i1, i2, i3, i4, i5 = Split<num_outputs = 6>(way)
    doubled = Add(i0, i0)
    a = Gather(x, doubled)
    many = Expand(i1, count)
    b = Gather(table, many)
    place = Unsqueeze(i2, first)
    c = ScatterND(x, place, row)
    narrow = Cast<to = 6>(i3)
    over = Sub(narrow, one)
    d = Div(n, over)
    other = Cast<to = 6>(i4)
    modulus = Add(other, three)
    e = Mod(n, modulus)
    f = If(flag) <
        then_branch = yes () => (float[1, 3] taken) { taken = Gather(x, i5) },
        else_branch = no () => (float[1, 3] left) { left = Identity(row) }
    >
}"""
LEAST = np.iinfo("int32").min


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    weights = dict(count=[64], first=[0], one=np.int32(7), three=np.int32(3), row=np.ones((1, 3)))
    table = np.random.default_rng(0).random((10, 256))
    return tuned(tmp_path_factory.mktemp("checked"), CHECKED, table=table, **weights)


def arguments(spoiled=0, value=0, flag=True):
    way = np.zeros(6, "int64")
    way[spoiled] = value
    x = np.arange(12, dtype="float32").reshape(4, 3)
    return {"way": way, "x": x, "n": np.int32([-29, 15]), "flag": np.array(flag)}


@pytest.mark.parametrize("is_tuned", [True, False])
def test_a_computed_index_or_divisor_fails_the_call_and_the_next_works(checked, is_tuned, tmp_path):
    if not is_tuned:
        module = gt.load_model(checked / "net.onnx")
        write_untuned(*module, load_toolchain().target(), 1, tmp_path / "model.so")
    model = gt.load(checked if is_tuned else tmp_path)
    for spoiled, value, message in [
        (0, 2, "the index 4, which is outside its table; it takes values from -4 to 3"),
        (0, -3, "the index -6,"),
        (1, 10, "the index 10,"),
        (2, 4, "the index 4,"),
        (3, 7, "the divisor 0"),
        (4, -3, "the divisor 0"),
        (5, 2**40, f"the index {2**40},"),
    ]:
        with pytest.raises(gt.TunerError, match=message):
            model(arguments(spoiled, value))
        good = arguments(spoiled, -1)
        assert_close(list(model(good).values()), expected(checked, good))
    assert model(arguments(5, 99, flag=False))["f"].tolist() == [[1, 1, 1]]
    outputs = model(arguments(3, 6) | {"n": np.int32([LEAST, 5])})  # over -1
    assert outputs["d"].tolist() == [LEAST, -5]


def test_tvms_executor_reports_the_error_and_a_built_module_does_not_crash(checked):
    with pytest.raises(Exception, match="the divisor 0"):
        load_backend().start_library(checked / "model.so", arguments(3, 7))
    plan = gt.Plan.load(checked / "plan.json")
    built = plan.build(*gt.load_model(checked / "net.onnx"), check=False)
    assert run_built(built, arguments(3, 7))[3].tolist() == [-29, 15]


def indexing_module():
    """x[i], and x at the coordinates in j."""
    if IR == "relay":
        from tvm import relay

        x = relay.var("x", shape=(4, 3))
        i = relay.var("i", shape=(2,), dtype="int64")
        j = relay.var("j", shape=(2, 2), dtype="int64")
        pairs = relay.gather_nd(x, relay.transpose(j))
        return relay.Function([x, i, j], relay.Tuple([relay.take(x, i, 0, mode="fast"), pairs]))
    from tvm import relax

    types = {"x": ((4, 3), "float32"), "i": ((2,), "int64"), "j": ((2, 2), "int64")}
    x, i, j = variables = [relax.Var(name, relax.TensorType(*t)) for name, t in types.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        results = [builder.emit(relax.op.take(x, i, 0)), builder.emit(relax.op.gather_nd(x, j))]
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()


def test_the_indices_of_a_module_are_checked_too(tmp_path):
    gt.tune(indexing_module(), budget=0, output=tmp_path)
    model = gt.load(tmp_path)
    x = np.arange(12, dtype="float32").reshape(4, 3)
    good = {"x": x, "i": np.array([-1, 0]), "j": np.array([[3, 2], [0, -1]])}
    rows, pairs = model(good).values()
    assert (rows.tolist(), pairs.tolist()) == (x[[-1, 0]].tolist(), [11, 2])
    for name, values, message in ("i", [0, 4], "index 4,"), ("j", [[3, 3], [0, 0]], "-3 to 2"):
        with pytest.raises(gt.TunerError, match=message):
            model(good | {name: np.array(values)})


def guarded(shape, dtype, at_end):
    """An array that touches a page which no code may read, and so is seldom aligned for vectors."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), "uint8")
    for start in 0, room + mmap.PAGESIZE:
        page = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    first = mmap.PAGESIZE + (room - size if at_end else 0)
    return memory[first : first + size].view(dtype).reshape(shape)


ENDS = """
ends (float[1, 3, 33, 35] image, float[67, 65] rows)
=> (float[1, 19, 33, 35] conv, float[1, 3, 16, 17] pool, float[67, 21] dense, float[67, 65] shares,
    float[65, 67] turned, float[67, 65] waves, float[67, 65] same, float[4355] flat, float[1] fixed)
{
    conv = Conv<pads = [1, 1, 1, 1]>(image, filters)
    pool = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(image)
    dense = MatMul(rows, matrix)
    shares = Softmax(rows)
    turned = Transpose(rows)
    waves = Sin(rows)
    same = Identity(rows)
    flat = Reshape(waves, all)
    fixed = Constant<value = float[1] {7}>()
}"""


def test_inputs_and_outputs_are_used_where_they_lie_and_nothing_beside_them(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    weights = dict(filters=rng.normal(size=(19, 3, 3, 3)), matrix=rng.normal(size=(65, 21)))
    model = gt.load(tuned(tmp_path, ENDS, all=[-1], **weights))
    for at_end in True, False:
        arrays = {name: guarded(*type_, at_end) for name, type_ in model.inputs.items()}
        for array in arrays.values():
            array[...] = rng.normal(size=array.shape)
        right = onnx_nets.reference(str(tmp_path / "net.onnx"), arrays)
        with monkeypatch.context() as patch:
            patch.setattr(loader.np, "require", None)  # which would copy an input
            patch.setattr(loader.np, "empty", lambda *type_, end=at_end: guarded(*type_, end))
            outputs = model(arrays)
        assert_close(list(outputs.values()), right)


def test_a_model_with_no_inputs(tmp_path):
    text = "g () => (float[2] y) { y = Constant <value = float[2] {1, 2}> () }"
    gt.tune(onnx_nets.saved(tmp_path, text), budget=0, output=tmp_path)
    assert gt.load(tmp_path)()["y"].tolist() == [1, 2]


def test_only_a_product_counts_its_work_and_that_follows_its_open_size():
    rows = Symbol("rows", (1,)).size

    def work(w, *shapes):
        kernel = Kernel(Task(w), proposals(w, MATRIX, MATRIX, Cpu(8, 16, 2))[0])
        tensors = [BufferView(Buffer("temporary", 0, 0), shape, "float32") for shape in shapes]
        return work_of([kernel], tensors)

    assert work(Workload("softmax", (rows, 64), 64), (rows, 64), (rows, 64)) is None
    dense = work(Workload("dense", (rows, 64), 192), (rows, 64), (192, 64), (rows, 192))
    assert at(dense, {"rows": 1}) == 124_928  # nearly all for reading the weights
    assert at(dense, {"rows": 100}) == 2_760_704
