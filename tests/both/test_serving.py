"""gt.load and model.py: right numbers from any thread, and one-line refusals."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close
from tests.support.served import (
    BRANCH,
    ROOT,
    THREADS,
    edit_plan,
    expected,
    inputs,
    python,
    tuned,
)
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.runtime import model as loader

# TVM calls its first weight p0, "self" is a method's argument, and nothing reads the third.
AWKWARD = """
awkward (float[2] p0, float[2] self, float[3] unused, float[2] last) => (float[2] y)
<float[2] w = {10, 20}> {
    a = Mul(p0, w)
    b = Sub(a, self)
    y = Div(b, last)
}"""
ODD_NAME = '0/a.b:c é"); %s ??/ \\ */\n'


@pytest.fixture
def folder(mixed, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(mixed, tmp_path / "copy")


def test_outputs_are_right_named_and_the_callers_own(mixed):
    model = gt.load(mixed)
    first = inputs(1)
    second = inputs(2)
    kept = model(**first)
    second["ids"].flags.writeable = False
    later = model({"image": np.asfortranarray(second["image"])}, ids=second["ids"])
    assert (list(kept), model.threads, model.plan.cpu.threads) == (
        ["map", "rows"],
        THREADS,
        THREADS,
    )
    assert model.outputs == {name: (x.shape, x.dtype) for name, x in kept.items()}
    del model
    for outputs, arrays in (kept, first), (later, second):
        assert_close(list(outputs.values()), expected(mixed, arrays))
        assert all(x.flags.owndata and x.flags.writeable for x in outputs.values())


def test_names_and_order_come_from_the_library_and_not_the_plan(folder):
    edit_plan(folder, outputs=None, index_ranges=None)  # which also sorts its keys
    outputs = gt.load(folder)(inputs())
    assert list(outputs) == ["map", "rows"]
    assert_close(list(outputs.values()), expected(folder, inputs()))


def test_control_flow_and_scalars(branch):
    model = gt.load(branch)
    x = np.arange(4, dtype="float32")
    results = [model(flag=flag, x=x).popitem()[1] for flag in (np.True_, np.array(False))]
    assert [y.tolist() for y in results] == [[0, 2, 4, 6], [0, -1, -2, -3]]
    taken = [model.trace({"flag": np.array(flag), "x": x}) for flag in (True, False)]
    assert [len(calls) for calls in taken] == [2, 2] and taken[0][1].name != taken[1][1].name


def test_awkward_and_unused_inputs(tmp_path):
    proto = onnx_nets.from_text(AWKWARD)
    proto.graph.input[-1].name = proto.graph.node[-1].input[1] = ODD_NAME
    proto.graph.output[0].name = proto.graph.node[-1].output[0] = "/y.0"
    onnx.save(proto, tmp_path / "net.onnx")
    gt.tune(tmp_path / "net.onnx", budget=0, output=tmp_path)
    values = {"p0": [1, 2], "self": [4, 8], "unused": [0, 0, 0], ODD_NAME: [2, 4]}
    arrays = {name: np.float32(row) for name, row in values.items()}
    assert gt.load(tmp_path)(**arrays)["/y.0"].tolist() == [3, 8]
    (through_tvm,) = load_backend().start_library(tmp_path / "model.so", arrays)[1]
    assert through_tvm.tolist() == [3, 8]


def test_many_threads_call_one_model(mixed, branch):
    cases = [inputs(seed) for seed in range(4)]
    flags = [{"flag": np.array(i % 2 == 0), "x": np.full(4, i, "float32")} for i in range(4)]
    for folder, rows in (mixed, cases), (branch, flags):
        model = gt.load(folder)
        references = [expected(folder, arrays) for arrays in rows]
        with ThreadPoolExecutor(4) as callers:
            for i, outputs in enumerate(callers.map(model, rows * 50)):
                assert_close(list(outputs.values()), references[i % 4])


ALONE = """
import sys
sys.path.insert(0, sys.argv[1])
for name in ("tvm", "tvm_ffi", "tvm_graph_tuner_ext"):
    sys.modules[name] = None
import numpy as np
import model

tuned = model.load()
print(tuned(image=np.ones((1, 8, 12, 12), "f"), ids=np.full((2, 3), -1))["rows"].sum())
try:
    tuned()
except model.ModelError as error:
    print(error)
"""


def test_the_folder_serves_with_numpy_alone_and_no_temporary_folder(folder):
    (folder / "plan.json").unlink()
    lines = python(ALONE, folder, PATH="", TMPDIR=str(folder / "nowhere")).splitlines()
    assert lines == ["30.0", "input 'image' is missing; give 'image', 'ids'"]


GUEST = """
import os, sys, threading, time
import numpy as np
import tvm_graph_tuner_ext as gt

def use(model):
    outputs = model({name: np.ones(*type_) for name, type_ in model.inputs.items()})
    return sum(x.sum() for x in outputs.values())

def holdings():
    libraries = open("/proc/self/maps").read().count("model.so")
    return libraries, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

def pool_states():
    tasks = set(os.listdir("/proc/self/task")) - others
    return [open(f"/proc/self/task/{task}/stat").read().split()[2] for task in tasks]

def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))

before, others = holdings(), set(os.listdir("/proc/self/task"))
total = use(gt.load(sys.argv[1]))
for _ in range(200):
    assert use(gt.load(sys.argv[1], threads=2)) == total
assert eventually(lambda: holdings() == before), "a dropped model is not freed"

model = gt.load(sys.argv[1], threads=2)
for _ in range(20):
    (request := threading.Thread(target=use, args=[model])).start()
    request.join()
assert eventually(lambda: pool_states() == ["S"]), "there is not just one pool, asleep"
assert not {"tvm", "tvm_ffi", "onnx", "scipy"} & set(sys.modules)

if not os.fork():
    assert use(model) == total and len(os.listdir("/proc/self/task")) == 2
    sys.exit()
assert os.wait()[1] == 0 and use(model) == total

def serve():
    while True:
        use(model)

threading.Thread(target=serve, daemon=True).start()  # the process ends during a call
time.sleep(0.05)
print("done")
"""


def test_it_is_a_good_guest(mixed):
    assert python(GUEST, mixed, OPENBLAS_NUM_THREADS="1") == "done\n"


def test_fewer_cores_than_threads_warns(tmp_path):
    file = onnx_nets.saved(tmp_path, BRANCH)
    gt.tune(file, budget=0, threads=os.cpu_count() + 1, output=tmp_path)
    with pytest.warns(gt.TunerWarning, match="tuned for"):
        assert gt.load(tmp_path).threads <= os.cpu_count()
    assert gt.load(tmp_path, threads=1).threads == 1


def test_a_replaced_library_is_loaded_anew_and_the_old_model_lives_on(folder, branch):
    old = gt.load(folder)
    for name in ("model.so", "plan.json"):
        shutil.copyfile(branch / name, folder / name)
    (y,) = gt.load(folder)(flag=np.True_, x=np.ones(4, "float32")).values()
    assert y.tolist() == [2] * 4
    assert_close(list(old(inputs()).values()), expected(folder, inputs()))
    assert list(old.plan.inputs) == ["image", "ids"]


def test_weights_that_are_shared_with_the_file_are_never_read_wrong(folder, branch, monkeypatch):
    monkeypatch.setattr(loader, "_WORTH_SHARING", 0)
    library = folder / "model.so"
    right = expected(folder, inputs())
    whole = library.read_bytes()
    model = gt.load(folder)
    assert str(library) in open("/proc/self/maps").read()  # noqa: SIM115
    os.utime(library, (0, 0))
    assert_close(list(model(inputs()).values()), right)
    for content in b"", bytes(len(whole)):
        library.write_bytes(content)
        with pytest.raises(gt.TunerError, match="was overwritten"):
            model(inputs())
    library.write_bytes(whole)
    os.replace(shutil.copy(branch / "model.so", folder / "new.so"), library)
    assert_close(list(model(inputs()).values()), right)


def test_wrong_calls_are_refused_and_do_no_harm(mixed):
    model = gt.load(mixed)
    good = inputs()
    image, ids = good.values()
    for message, call in {
        "input 'ids' is missing": lambda: model(image=image),
        "no input 'idz'; did you mean 'ids'": lambda: model(image=image, idz=ids),
        "no input 3; give 'image', 'ids'": lambda: model({**good, 3: ids}),
        "'ids' is given twice": lambda: model(good, ids=ids),
        "give arrays by name": lambda: model(image),
        "'ids' is a list; give a NumPy array": lambda: model(image=image, ids=[1]),
        "is int32 (2, 3); give int64 (2, 3)": lambda: model(image=image, ids=np.int32(ids)),
        "is int64 (3,); give int64 (2, 3)": lambda: model(image=image, ids=ids[0]),
        "'ids' holds the index 5,": lambda: model(image=image, ids=np.full((2, 3), 5)),
        "'ids' holds the index -6,": lambda: model(image=image, ids=np.full((2, 3), -6)),
    }.items():
        with pytest.raises(gt.TunerError, match=re.escape(message)):
            call()
    _, rows = model(image=image, ids=np.array([[-5, -1, 0], [4, 4, 1]])).values()
    assert rows.tolist() == [[1, 5, 1], [5, 5, 2]]


def test_a_folder_that_is_not_whole_is_refused(folder, branch):
    library = folder / "model.so"
    whole = library.read_bytes()
    for content, message in [
        (whole[: len(whole) // 2], "not a whole library"),
        (b"", "not a whole library"),
        (whole[:8192] + bytes(4096) + whole[12288:], "is damaged"),
        ((branch / "model.so").read_bytes(), "not the model of its plan.json"),
    ]:
        library.write_bytes(content)
        with pytest.raises(gt.TunerError, match=message):
            gt.load(folder)
    library.write_bytes(whole)
    (folder / "plan.json").write_text("[")
    with pytest.raises(gt.TunerError, match="plan.json is corrupt"):
        gt.load(folder)
    library.unlink()
    for path, message in (folder, "no model.so"), (folder / "x", "No such"), (3, "give a path"):
        with pytest.raises(gt.TunerError, match=message):
            gt.load(path)


def test_a_users_own_model_py_is_not_replaced(tmp_path):
    (tmp_path / "model.py").write_text("import torch\n")
    with pytest.raises(gt.TunerError, match="model.py is not one of ours"):
        tuned(tmp_path, BRANCH)
    assert (tmp_path / "model.py").read_text() == "import torch\n"


def test_a_library_of_format_1_still_serves():
    folder = ROOT / "tests/fixtures/library-1"
    if this_machine().arch != "x86_64":
        with pytest.raises(gt.TunerError, match="x86_64 instructions that this CPU"):
            gt.load(folder)
        return
    model = gt.load(folder)
    assert model(flag=np.True_, x=np.float32([-1, 0, 1, 2]))["y"].tolist() == [0, 0, 2, 4]
    assert model.plan.outputs == ("y",)
