"""tvm-graph-tuner tune and doctor, as a user runs them."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, run_built
from tvm_graph_tuner_ext.backends.toolchain import installed_ir
from tvm_graph_tuner_ext.core.kept import cache_folder
from tvm_graph_tuner_ext.onnx import BUILT_IN, load_onnx

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tvm_graph_tuner_ext"]
RUN_ALONE = """
import sys
import numpy as np
import tvm

sys.modules["tvm_graph_tuner_ext"] = None
library, image = tvm.runtime.load_module("model.so"), np.load("image.npy")
if sys.argv[1] == "relay":
    from tvm.contrib.graph_executor import GraphModule

    model = GraphModule(library["default"](tvm.cpu()))
    model.run(image=image)
    output = model.get_output(0)
else:
    from tvm import relax

    output = relax.VirtualMachine(library, tvm.cpu())["main"](tvm.runtime.tensor(image))
np.save("output.npy", output.numpy())
"""


def stored_trials():
    paths = cache_folder().glob("timings-*.jsonl")
    lines = [line for path in paths for line in path.read_text().split("\n")[1:-1]]
    return [line for line in lines if '"kind":"kernel"' in line]


def test_a_killed_run_resumes_and_delivers(tmp_path, run):
    model = onnx_nets.conv_net(tmp_path / "net.onnx", batch="n")
    arguments = [
        "tune",
        model,
        "-o",
        tmp_path,
        "--input-shape",
        "image=2,8,12,12",
        "--threads",
        "1",
    ]
    with subprocess.Popen([*COMMAND, *arguments], cwd=ROOT, stderr=subprocess.PIPE) as process:
        while len(stored_trials()) < 4 and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
    before = stored_trials()

    status, printed = run(*arguments, "--budget", "8")
    assert status == 0
    assert all(word in printed for word in ("untuned", "speed-up", "kernel time", "proved"))
    assert stored_trials()[: len(before)] == before
    configs = [json.dumps(json.loads(line)["config"]) for line in stored_trials()]
    tasks = [json.dumps(json.loads(line)["task"]) for line in stored_trials()]
    assert (
        list(zip(tasks, configs)).count((tasks[0], configs[0])) <= 6
    )  # a finalist, and then chosen

    image = np.random.default_rng(1).normal(size=(2, 8, 12, 12)).astype("float32")
    np.save(tmp_path / "image.npy", image)
    subprocess.run([sys.executable, "-c", RUN_ALONE, installed_ir()], cwd=tmp_path, check=True)
    expected = onnx_nets.reference(model, {"image": image})
    assert_close([np.load(tmp_path / "output.npy")], expected)
    plan = gt.Plan.load(tmp_path / "plan.json")
    assert plan.untuned == (plan.timing.untuned < plan.timing.tuned)
    built = plan.build(*gt.load_model(model, {"image": image.shape}))
    assert_close(run_built(built, {"image": image}), expected)
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "kernels.log").exists() == (installed_ir() == "relay")

    status, printed = run("ops", tmp_path, "--runs", "2")
    assert status == 0 and "2x16x12x12" in printed and "planned" in printed


def test_a_retrained_model_is_built_from_its_plan(tmp_path, run):
    model = onnx_nets.conv_net(tmp_path / "net.onnx", (16,), "n")
    folder = tmp_path / "out"
    options = "--input-shape", "image=2,8,12,12", "--budget", "0", "--json", "--quiet"
    status, printed = run("tune", model, "-o", folder, *options)
    tuned = json.loads(printed)
    assert not run.stderr and (tuned["timing"], tuned["optimal"]) == (None, True)
    assert status == 0 and sorted(tuned["files"]) == sorted(path.name for path in folder.iterdir())
    layers = gt.Plan.load(folder / "plan.json").layers

    retrained = onnx_nets.conv_net(tmp_path / "new.onnx", (16,), "n", seed=1)
    status, printed = run("build", retrained, "--plan", folder, "--json")
    built = json.loads(printed)
    assert (status, built["files"], built["untuned"]) == (0, tuned["files"], False)
    assert built["check"]["reference"].startswith("ONNX Runtime") and not stored_trials()
    assert gt.Plan.load(folder / "plan.json").layers == layers
    inputs = {"image": np.random.default_rng(1).normal(size=(2, 8, 12, 12)).astype("float32")}
    assert_close(list(gt.load(folder)(inputs).values()), onnx_nets.reference(retrained, inputs))

    before = (folder / "model.so").read_bytes()
    status, _ = run("build", onnx_nets.conv_net(tmp_path / "other.onnx", (8,)), "--plan", folder)
    assert "gets the plan's shape (2, 8, 12, 12), not the file's (1, 8, 12, 12)" in run.stderr
    assert "made for another graph" in status and (folder / "model.so").read_bytes() == before
    assert "cannot read the plan" in run("build", retrained, "--plan", tmp_path)[0]


def test_a_model_with_nothing_to_tune_is_compiled(tmp_path, run):
    model = onnx_nets.save(tmp_path / "net.onnx", [helper.make_node("Relu", ["image"], ["y"])])
    status, printed = run("tune", model, "-o", tmp_path, "--budget", "0")
    assert status == 0 and "nothing to tune" in printed
    assert "checked against  ONNX Runtime" in printed

    np.savez(tmp_path / "in.npz", image=np.full((1, 8, 12, 12), -1, "float32"))
    status, printed = run("verify", tmp_path, model, "--inputs", tmp_path / "in.npz")
    assert status == 0 and "on given inputs" in printed and "0 of an output's scale" in printed
    other = onnx_nets.save(tmp_path / "other.onnx", [helper.make_node("Abs", ["image"], ["y"])])
    status, _ = run("verify", tmp_path, other)
    assert status.startswith("error: ") and "'y' (Abs) is off by" in status and "\n" not in status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "no such model file: missing.onnx"),
        ("resnet18", "did you mean 'resnet-18'"),
        ("cut.onnx", "cannot read cut.onnx as ONNX"),
        ("empty.onnx", "holds no ONNX graph"),
        ("odd.onnx", "Frobnicate"),
        ("dynamic.onnx --usual bach=2", "no open size 'bach'; did you mean 'batch'"),
        ("dynamic.onnx --usual batch", "write it as sequence_length=16,128"),
        ("dynamic.onnx --input-shape data=1,8,12,12", "its inputs are image"),
        ("dynamic.onnx --input-shape image=1,8", "has 4 axes"),
        ("dynamic.onnx --input-shape 1,8,12,12", "NAME=1,3,224,224"),
        ("dynamic.onnx --inputs flat.npz", "has shape (4,); give 4 axes"),
        ("net.onnx --inputs net.onnx", "not an .npz file"),
        ("net.onnx --target cuda", "a plan for cuda"),
        ("net.onnx --tracker nowhere --key k", "write HOST:PORT"),
        ("net.onnx --threads 0", "positive"),
        ("net.onnx -o net.onnx/out", "cannot write"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, run, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("cut.onnx").write_bytes(Path(onnx_nets.conv_net("net.onnx")).read_bytes()[:5000])
    Path("empty.onnx").touch()
    np.savez("flat.npz", image=np.zeros(4, "float32"))
    onnx_nets.conv_net("dynamic.onnx", batch="batch")
    onnx_nets.save("odd.onnx", [helper.make_node("Frobnicate", ["image"], ["y"])])
    status, _ = run("tune", "-o", "out", *arguments.split())
    assert status.startswith("error: ") and message in status and "\n" not in status


@pytest.mark.parametrize(("name", "convs"), list(zip(BUILT_IN, (20, 52))))
def test_built_in_models(name, convs):
    model = load_onnx(name)
    assert [node.op_type for node in model.graph.node].count("Conv") == convs
    assert model == load_onnx(name)
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("float32")
    (logits,) = onnx_nets.reference(model.SerializeToString(), {"input": image})
    assert logits.shape == (1, 1000) and 0.01 < logits.std() < 100


def test_doctor(run):
    status, printed = run("doctor")
    assert status == 0 and f"({installed_ir()})" in printed and "aarch64" in printed
