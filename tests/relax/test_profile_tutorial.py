import shutil

from tests.support.notebooks import shown_by
from tvm_graph_tuner_ext.toolchain import installed_ir


def test_profile_a_device(tmp_path):
    shown_by("3_profile_a_device", tmp_path)
    assert {path.parent.name for path in tmp_path.rglob("report.html")} == {
        "local",
        "rpc",
        "from-bundle",
    }
    compilers = {
        "bundle-here": True,
        "bundle-arm": shutil.which("aarch64-linux-gnu-g++"),
        "bundle-cuda": installed_ir() == "relax" and shutil.which("nvcc"),
    }
    built = {path.parent.name for path in tmp_path.rglob("run")}
    assert built == {name for name, found in compilers.items() if found}
