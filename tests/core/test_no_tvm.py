"""The package where no TVM is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

HIDDEN = "import sys; sys.modules['tvm'] = None; "
MAIN = HIDDEN + "from tvm_graph_tuner_ext.cli import main; main()"


def python(*arguments):
    options = dict(cwd=Path(__file__).parents[2], capture_output=True, text=True)
    return subprocess.run([sys.executable, "-c", *map(str, arguments)], **options)


def test_importing_loads_nothing_heavy():
    loaded = python(HIDDEN + "import tvm_graph_tuner_ext.cli; print(*sys.modules)").stdout.split()
    assert "typer" in loaded and not {"numpy", "scipy", "xgboost", "onnx"} & set(loaded)


@pytest.mark.parametrize("command", ["", "tune", "verify", "ops", "profile", "report", "doctor"])
def test_help(command):
    result = python(MAIN, *command.split(), "--help")
    assert result.returncode == 0 and "Usage" in result.stdout


def test_tune_and_doctor_say_what_to_install(tmp_path):
    result = python(MAIN, "tune", "resnet-18", "-o", tmp_path)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "TVM is not installed" in result.stderr and "[relay]" in result.stderr
    result = python(MAIN, "doctor")
    assert result.returncode == 1 and "MISSING: TVM is not installed" in result.stdout
