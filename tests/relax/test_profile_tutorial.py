import shutil

from tests.support.notebooks import shown_by


def test_profile_a_device(tmp_path):
    shown = shown_by("3_profile_a_device", tmp_path)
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
