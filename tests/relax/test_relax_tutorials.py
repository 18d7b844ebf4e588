import re
import shutil

from tests.support.notebooks import shown_by


def test_transformer(tmp_path):
    text = shown_by("1_transformer", tmp_path)
    assert "against ONNX Runtime" in text and "('batch_size', 'sequence_length')" in text
    assert "nearest: Your parcel" in text and "sequence_length = 600" in text
    assert "the same as from Python: True" in text
    assert "</b> attention" in (tmp_path / "out/transformer/tuned/report.html").read_text()


def test_quantized_model(tmp_path):
    assert re.search(
        r"\d quantized layers: each within [01] step", shown_by("2_quantized_model", tmp_path)
    )


def test_tune_for_a_board(tmp_path):
    shown = shown_by("3_tune_for_a_board", tmp_path)
    assert "measured on" in shown and "checked against  ONNX Runtime" in shown
    assert {path.parent.name for path in tmp_path.rglob("report.html")} == {
        "local",
        "rpc",
        "tuned",
        "from-bundle",
    }
    compilers = {
        "bundle-here": True,
        "bundle-arm": shutil.which("aarch64-linux-gnu-g++"),
        "bundle-cuda": shutil.which("nvcc"),
    }
    built = {path.parent.name for path in tmp_path.rglob("run")}
    assert built == {name for name, found in compilers.items() if found}
