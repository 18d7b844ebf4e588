"""gt.load: right numbers from any thread, and one-line refusals."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import tvm

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.checks import assert_close
from tvm_graph_tuner_ext.backends.thread_pool import run_on
from tvm_graph_tuner_ext.core.hardware import this_machine, usable_cores

ROOT = Path(__file__).parents[2]
THREADS = min(2, usable_cores())
MIXED = """
mixed (float[1, 8, 12, 12] image, int64[2, 3] ids) => (float[1, 8, 12, 12] map, float[2, 3] rows)
<float[5] table = {1, 2, 3, 4, 5}> {
    c = Conv<pads = [1, 1, 1, 1]>(image, w)
    map = Relu(c)
    rows = Gather(table, ids)
}"""
BRANCH = """
branch (bool flag, float[4] x) => (float[4] y) {
    r = Relu(x)
    y = If(flag) <
        then_branch = yes () => (float[4] a) { a = Add(r, r) },
        else_branch = no () => (float[4] b) { b = Neg(r) }
    >
}"""
# TVM calls its first weight p0, "self" is a method's argument, and nothing reads the third.
AWKWARD = """
awkward (float[2] p0, float[2] self, float[3] unused, float[2] last) => (float[2] y)
<float[2] w = {10, 20}> {
    a = Mul(p0, w)
    b = Sub(a, self)
    y = Div(b, last)
}"""
ODD_NAME = "0/a.b:c é"


def tuned(folder, text):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 13]>' + text)
    if text is MIXED:
        weight = np.random.default_rng(0).normal(0, 0.1, (8, 8, 3, 3)).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    if text is AWKWARD:
        model.graph.input[-1].name = model.graph.node[-1].input[1] = ODD_NAME
        model.graph.output[0].name = model.graph.node[-1].output[0] = "/y.0"
    onnx.save(model, folder / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        gt.tune(*gt.load_model(folder / "model.onnx"), budget=0, threads=THREADS, output=folder)
    return folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("mixed"), MIXED)


@pytest.fixture(scope="module")
def branch(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("branch"), BRANCH)


@pytest.fixture
def folder(mixed, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(mixed, tmp_path / "copy")


def edit_plan(folder, **fields):
    """None removes a field."""
    plan = json.loads((folder / "plan.json").read_text()) | fields
    kept = {name: value for name, value in plan.items() if fields.get(name, ...) is not None}
    (folder / "plan.json").write_text(json.dumps(kept))


def inputs(seed=0):
    rng = np.random.default_rng(seed)
    return {"image": rng.random((1, 8, 12, 12), "float32"), "ids": rng.integers(0, 5, (2, 3))}


def expected(folder, arrays):
    return onnx_nets.reference(str(folder / "model.onnx"), arrays)


def python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_outputs_are_right_named_and_the_callers_own(mixed):
    model, first, second = gt.load(mixed), inputs(1), inputs(2)
    kept = model(**first)
    later = model({"image": np.asfortranarray(second["image"])}, ids=second["ids"])
    assert (list(kept), model.threads) == (["map", "rows"], THREADS)
    del model
    for outputs, arrays in (kept, first), (later, second):
        assert_close(list(outputs.values()), expected(mixed, arrays))
        assert all(x.flags.owndata and x.flags.writeable for x in outputs.values())


def test_a_plan_with_no_names_numbers_its_outputs(folder):
    edit_plan(folder, outputs=None, index_ranges=None, tvm_version=None)
    assert list(gt.load(folder)(inputs())) == ["output_0", "output_1"]


def test_control_flow_and_scalars(branch):
    model, x = gt.load(branch), np.arange(4, dtype="float32")
    results = [model(flag=flag, x=x).popitem()[1] for flag in (np.True_, np.array(False))]
    assert [y.tolist() for y in results] == [[0, 2, 4, 6], [0, -1, -2, -3]]


def test_awkward_and_unused_inputs(tmp_path):
    model = gt.load(tuned(tmp_path, AWKWARD))
    arrays = {"p0": [1, 2], "self": [4, 8], "unused": [0, 0, 0], ODD_NAME: [2, 4]}
    outputs = model(**{name: np.float32(values) for name, values in arrays.items()})
    assert outputs["/y.0"].tolist() == [3, 8]


def test_many_threads_call_one_model(mixed, branch):
    cases = [inputs(seed) for seed in range(4)]
    flags = [{"flag": np.array(i % 2 == 0), "x": np.full(4, i, "float32")} for i in range(4)]
    for folder, rows in (mixed, cases), (branch, flags):
        model, references = gt.load(folder), [expected(folder, arrays) for arrays in rows]
        with ThreadPoolExecutor(4) as callers:
            for i, outputs in enumerate(callers.map(model, rows * 50)):
                assert_close(list(outputs.values()), references[i % 4])


def test_a_callers_pool_takes_each_thread_count():
    count = tvm.get_global_func("runtime.NumThreads")

    def counts(wanted):
        cores = os.sched_getaffinity(0)
        found = [run_on(threads, count) for threads in wanted]
        return found if os.sched_getaffinity(0) == cores else "the caller was moved"

    for wanted in [THREADS, 1, THREADS], [1, THREADS, 1, THREADS]:
        with ThreadPoolExecutor(1) as caller:
            assert caller.submit(counts, wanted).result() == wanted


SERVER = """
import os, sys
import numpy as np
import tvm

theirs = set(sys.modules)
import tvm_graph_tuner_ext as gt

model = gt.load(sys.argv[1])
arrays = {name: np.ones(*type_) for name, type_ in model.inputs.items()}
total = lambda: sum(x.sum() for x in model(arrays).values())
before = total()
print(tvm.get_global_func("runtime.NumThreads")(), *set(sys.modules) - theirs, flush=True)
if not os.fork():
    os._exit(int(total() != before))
sys.exit(os.wait()[1] != 0)
"""


def test_a_server_needs_no_tools_keeps_the_tuned_threads_and_may_fork(mixed):
    threads, *modules = python(SERVER, mixed, PATH="", TVM_NUM_THREADS="1").split()
    assert int(threads) == THREADS
    ours = {f"tvm_graph_tuner_ext.{name}" for name in ("pipeline.tuning", "report", "search")}
    assert not {"onnx", "onnxruntime", "xgboost", "matplotlib", "typer", *ours} & set(modules)


ON_THE_RUNTIME = """
import sys
import numpy as np
import tvm_graph_tuner_ext as gt

for folder in sys.argv[1:]:
    try:
        model = gt.load(folder)
        outputs = model({name: np.ones(*type_) for name, type_ in model.inputs.items()})
        print(sum(x.sum() for x in outputs.values()))
    except gt.TunerError as error:
        print(error)
print("LLVM" in (maps := open("/proc/self/maps").read()) or "libtvm_compiler" in maps)
"""


def test_tvms_runtime_alone_serves_and_refuses(mixed, branch, folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    edit_plan(old, instructions=[])
    edit_plan(folder, instructions=[*gt.Plan.load(folder / "plan.json").instructions, "future"])
    text = python(ON_THE_RUNTIME, mixed, branch, folder, old, TVM_USE_RUNTIME_LIB="1")
    *sums, foreign, unlisted, has_compiler = text.splitlines()[-5:]
    assert sums == python(ON_THE_RUNTIME, mixed, branch).splitlines()[:2]
    assert np.isfinite(np.float64(sums)).all() and has_compiler == "False"
    assert "instructions that this CPU" in foreign and "unset TVM_USE_RUNTIME_LIB" in unlisted


LATE_IMPORT = """
import sys
import numpy as np
import tvm_graph_tuner_ext as gt

model = gt.load(sys.argv[1])
arrays = {name: np.ones(*type_) for name, type_ in model.inputs.items()}
before, is_imported = model(arrays), "tvm" in sys.modules
gt.tune(sys.argv[1] + "/model.onnx", budget=0, output=sys.argv[2])
for again in (model, gt.load(sys.argv[2])):
    np.testing.assert_allclose(*(next(iter(x.values())) for x in (again(arrays), before)), 1e-4)
print(is_imported)
"""


def test_relax_serves_without_importing_tvm_and_may_tune_later(mixed, tmp_path):
    assert python(LATE_IMPORT, mixed, tmp_path).split() == [str(IR == "relay")]


@pytest.mark.parametrize(
    ("op", "total"),
    [("y = NonZero(x)", 3), ("k = Constant<value_ints=[2]>() y, z = TopK(x, k)", 2)],
)
def test_a_fresh_process_finds_the_ops_that_are_outside_the_library(op, total, tmp_path):
    result = "int64[1, N]" if "NonZero" in op else "float[2]"
    text = f'<ir_version: 8, opset_import: ["" : 13]> g (float[3] x) => ({result} y) {{ {op} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    gt.tune(tmp_path / "model.onnx", budget=0, output=tmp_path)
    assert float(python(ON_THE_RUNTIME, tmp_path).split()[0]) == total


def test_more_threads_than_cores_warns(folder):
    cpu = json.loads((folder / "plan.json").read_text())["cpu"]
    edit_plan(folder, cpu=cpu | {"threads": usable_cores() + 1})
    with pytest.warns(gt.TunerWarning, match="tuned for"):
        assert gt.load(folder).threads == usable_cores()
    assert gt.load(folder, threads=1).threads == 1


def test_a_replaced_library_is_loaded_anew_and_the_old_model_lives_on(folder, branch):
    old = gt.load(folder)
    references = expected(folder, inputs())
    for name in ("model.so", "plan.json"):
        shutil.copyfile(branch / name, folder / name)
    (y,) = gt.load(folder)(flag=np.True_, x=np.ones(4, "float32")).values()
    assert y.tolist() == [2] * 4
    assert_close(list(old(inputs()).values()), references)


def test_wrong_calls_are_refused_and_do_no_harm(mixed):
    model, good = gt.load(mixed), inputs()
    image, ids = good.values()
    for message, call in {
        "input 'ids' is missing": lambda: model(image=image),
        "no input 'idz'; did you mean 'ids'": lambda: model(image=image, idz=ids),
        "no input 3; give 'image', 'ids'": lambda: model({**good, 3: ids}),
        "'ids' is given twice": lambda: model(good, ids=ids),
        "give arrays by name": lambda: model(image),
        "'ids' is [1]; give a NumPy array": lambda: model(image=image, ids=[1]),
        "is int32 (2, 3); give int64 (2, 3)": lambda: model(image=image, ids=np.int32(ids)),
        "is int64 (3,); give int64 (2, 3)": lambda: model(image=image, ids=ids[0]),
        "'ids' holds the index 5,": lambda: model(image=image, ids=np.full((2, 3), 5)),
        "'ids' holds the index -6,": lambda: model(image=image, ids=np.full((2, 3), -6)),
    }.items():
        with pytest.raises(gt.TunerError, match=re.escape(message)):
            call()
    _, rows = model(image=image, ids=np.array([[-5, -1, 0], [4, 4, 1]])).values()
    assert rows.tolist() == [[1, 5, 1], [5, 5, 2]]


FOREIGN = {
    "x86_64": ["llvm -mtriple=aarch64-linux-gnu", "llvm -mcpu=bdver2"],  # it has XOP and FMA4
    "aarch64": ["llvm -mtriple=x86_64-linux-gnu"],
}[this_machine().arch]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ir": {"relay": "relax", "relax": "relay"}[IR]}, "but this TVM has"),
        ({"tvm_version": "0.1.0"}, "built by TVM 0.1.0"),
        *(({"target": target}, "instructions that this CPU") for target in FOREIGN),
        ({"outputs": ["one"]}, "2 outputs and plan.json 1"),
    ],
)
def test_a_plan_for_something_else_is_refused(folder, fields, message):
    edit_plan(folder, **fields)
    with pytest.raises(gt.TunerError, match=message):
        gt.load(folder)(inputs())


def test_a_folder_that_is_not_whole_is_refused(folder, branch):
    library = folder / "model.so"
    whole = library.read_bytes()
    for content, message in [
        (whole[: len(whole) // 2], "not a whole library"),
        (whole[:20], "not a whole library"),
        (b"text" * 100, "TVM cannot load"),
        ((branch / "model.so").read_bytes(), "plan.json"),
    ]:
        library.write_bytes(content)
        with pytest.raises(gt.TunerError, match=message):
            gt.load(folder)(inputs())
    library.unlink()
    for path, message in (folder, "no model.so"), (folder / "x", "No such"), (3, "give a path"):
        with pytest.raises(gt.TunerError, match=message):
            gt.load(path)


def test_the_cpp_program_compiles_as_documented_and_runs(mixed, branch, tmp_path):
    page = (ROOT / "docs/serving.md").read_text()
    (commands,) = re.findall(rf"`{IR}` extra:\n\n```sh\n(.*?)```", page, re.DOTALL)
    (tmp_path / "tutorials").symlink_to(ROOT / "tutorials")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = dict(cwd=tmp_path, env={**os.environ, "PATH": path}, text=True, check=True)
    subprocess.run(["sh", "-ec", commands], **options)
    flags = {"flag": np.array(False), "x": np.arange(4, dtype="float32")}
    for folder, arrays in (mixed, inputs()), (branch, flags):
        command, outputs = ["./run_model", folder / "model.so"], []
        for name, array in arrays.items():
            array.tofile(tmp_path / name)
            command += [name, str(array.dtype), ",".join(map(str, array.shape)), name]
        for line in subprocess.run(command, stdout=subprocess.PIPE, **options).stdout.splitlines():
            file, dtype, shape = line.split()
            outputs.append(np.fromfile(tmp_path / file, dtype).reshape(json.loads(f"[{shape}]")))
        assert_close(outputs, expected(folder, arrays))
