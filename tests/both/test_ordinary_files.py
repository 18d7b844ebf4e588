"""Files that ONNX Runtime opens are read, and checked against it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tvm_graph_tuner_ext.onnx import files

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")
X = np.arange(4, dtype="float32")
PRODUCT = "net (float[4] x, float[4] w) => (float[4] y) { y = Mul(x, w) }"


def tuned(file, folder, **options):
    plan = gt.tune(file, budget=0, output=folder / "out", **options)
    assert plan.check.reference.startswith("ONNX Runtime") and not plan.check.remark
    return gt.load(folder / "out")


def with_external_weights(folder):
    """Two of them, in weights.bin."""
    text = "net (float[4] x) => (float[4] y) { a = Mul(x, w)  y = Add(a, b) }"
    model = onnx_nets.from_text(text, w=X + 1, b=-X)
    saving = dict(save_as_external_data=True, location="weights.bin", size_threshold=0)
    onnx.save(model, folder / "net.onnx", **saving)
    return folder / "net.onnx"


def test_a_model_and_its_weights_may_be_links_into_a_cache(tmp_path):
    blobs = tmp_path / "blobs"
    snapshot = tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    with_external_weights(snapshot)
    for name, blob in {"net.onnx": "4f1a", "weights.bin": "9c2e"}.items():
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    np.testing.assert_array_equal(tuned(snapshot / "net.onnx", tmp_path)(x=X)["y"], X * X)


def test_weights_may_not_lead_out_of_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    file = with_external_weights(folder)
    (folder / "weights.bin").rename(tmp_path / "private")
    (folder / "weights.bin").symlink_to(tmp_path / "private")
    with pytest.raises(gt.TunerError, match="leads out of the model's folder"):
        gt.load_model(file)


def test_external_data_needs_no_length(tmp_path):
    model = onnx.load(file := with_external_weights(tmp_path), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data.remove(next(x for x in tensor.external_data if x.key == "length"))
    file.write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(tuned(file, tmp_path)(x=X)["y"], X * X)


@pytest.mark.parametrize("mark", ["?", "None", "-1"])
def test_a_mark_for_an_open_size_names_no_shared_one(mark, tmp_path):
    text = "net (float[n] a, float[n] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }"
    model = onnx_nets.from_text(text)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = mark
    onnx.save(model, file := tmp_path / "net.onnx")
    assert tuned(file, tmp_path, input_shapes={"a": (4,)})(a=X, b=X[:3])["y"].shape == (7,)


def test_a_sparse_weight_may_be_listed_as_an_input(tmp_path):
    model = onnx_nets.from_text(PRODUCT)
    values = numpy_helper.from_array(np.float32([5]), "w")
    indices = numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    onnx.save(model, file := tmp_path / "net.onnx")
    np.testing.assert_array_equal(tuned(file, tmp_path)(x=X)["y"], [0, 0, 10, 0])


def test_an_input_with_a_default_is_a_weight_unless_it_is_given(tmp_path, run):
    file = onnx_nets.saved(tmp_path, PRODUCT, w=X)
    np.testing.assert_array_equal(tuned(file, tmp_path)(x=X)["y"], X * X)
    model = tuned(file, tmp_path, inputs=dict(x=X, w=-X))
    np.testing.assert_array_equal(model(x=X, w=X + 1)["y"], X * (X + 1))
    assert run("verify", tmp_path / "out", file)[0] == 0


def test_a_large_files_weights_are_read_from_where_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGE_FILE", 0)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=(130, 130)) for name in ("first", "second")}
    text = "g (float[2, 130] x) => (float[2, 130] y) {h = MatMul(x, first) y = MatMul(h, second)}"
    file = onnx_nets.saved(tmp_path, text, **weights)
    assert files.open_onnx(file).proto.ByteSize() < 1000
    assert gt.tune(file, budget=0, output=tmp_path / "out").check.reference.startswith("ONNX Run")
    x = rng.random((2, 130), "float32")
    (y,) = gt.load(tmp_path / "out")(x=x).values()
    np.testing.assert_allclose(y, x @ weights["first"] @ weights["second"], atol=1e-3)
