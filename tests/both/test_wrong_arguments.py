"""A wrong argument is a TunerError of one line that names it."""

import inspect
import math
from functools import partial

import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.solvers import Infeasible

T = gt.Transform((1, 16, 5, 7), "NCHW", "NCHW8c")
TARGETS = [3, "opencl", []]
THREADS = [0, 1.5, "2", True]
DEVICES = [3, "pi4", "127.0.0.1:9190"]
TRANSFORMS = [3, T, "NCHW", [1], None]
PATHS = [3, b"out", ["out"]]

WRONG = {
    "tune": dict(
        mod=[None, "net.onnx", (1, 2)],
        params=[[1], 3, "w", {1: 2}],
        target=TARGETS,
        records=[3, True],
        budget=[-1, "60", None, math.nan, math.inf, True],
        transform_cost=[3, "profile"],
        solver=[[], "fast", None],
        opt_out_ops=[3, None],
        threads=THREADS,
        winograd=["no", None, 2],
        output=PATHS,
        progress=[5, "bar", False],
        device=DEVICES,
        input_shapes=[3, {1: 2}, {"image": (1, 8, 12, 12)}],
        usual=[3, {1: 2}, {"n": 0}, {"n": []}, {"n": "many"}],
        inputs=[3, "missing.npz", [1], {"image": [1.0]}, {}],
        reference=[3, "net.onnx"],
        baseline=["tvm", 3],
        precision=["bf16", "int8", None],
        tolerance=[0, -0.1, "0.1", math.nan, True],
    ),
    "measure_transforms": dict(
        transforms=TRANSFORMS, target=TARGETS, threads=THREADS, device=DEVICES
    ),
    "Transform": dict(
        shape=[3, None, (1, 16, 5), (1, 16, 5, 0), "abcd", (1, 16, 5, 7.5)],
        src=[3, [], "nchw", "NCHW5c"],
        dst=[None, {}, "NCHW0c"],
        dtype=[3, float, "", "flaot32"],
    ),
    "CostModel": dict(samples=["profile", None], regression=[3]),
    "CostModel.fit": dict(data=TRANSFORMS, seconds=[3, "1", [None], [-1], [1, 2], [[1]]]),
    "CostModel.load": dict(folder=[None, *PATHS]),
    "CostModel.save": dict(folder=[None, *PATHS]),
    "CostModel.predict": dict(transforms=TRANSFORMS, quiet=["no"]),
    "CostModel.out_of_range": dict(transforms=TRANSFORMS),
    "CostModel.check": dict(info=["llvm", None], threads=THREADS, board=["pi4"]),
}
if IR == "relay":
    WRONG["DPTuner"] = WRONG["PBQPTuner"] = dict(
        graph=[None, "net"],
        input_shapes=[3, [("image", (1,))], {1: 2}],
        records=[3],
        target_ops=[3, None],
        target=TARGETS,
        max_sch_num=[0, "20", None],
        dtype=[3, "flaot32"],
        verbose=["no"],
        log_file=PATHS,
        log_level=["loud", None],
        name=[3],
        opt_out_ops=[3, None],
    )
    WRONG["DPTuner.benchmark_layout_transform"] = dict(
        min_exec_num=[0, "100"],
        timeout=[-1, "10"],
        use_rpc=["no"],
        device_key=[3],
        host=[3],
        port=["9190", 70000],
        n_parallel=[0, "1"],
        build_func=[3, "gcc"],
        layout_records=[3],
        target_host=[3, "pdp11"],
        infer_layout=["no"],
        runner=[3],
        cost_model=[3, "profile"],
        budget=[-1, "20", math.nan],
    )
    WRONG["DPTuner.run"] = dict(max_num_states=["many", [], math.nan])
    WRONG["DPTuner.write_opt_sch2record_file"] = dict(record_file=[None, *PATHS])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gt.load_model(onnx_nets.conv_net(tmp_path_factory.mktemp("net") / "net.onnx"))


def sound_call(name, model):
    """The function, with right arguments by keyword."""
    owner, _, method = name.partition(".")
    function = getattr(gt, owner)
    given = dict(mod=model[0], params=model[1], transforms=[T], data=[T], seconds=[1.0], budget=0)
    given |= dict(shape=T.shape, src=T.src, dst=T.dst, info=load_toolchain().target(), threads=1)
    if owner == "CostModel":
        given["samples"] = (fitted := function.fit([T], [1.0])).samples
        function = getattr(fitted, method) if method else function
    elif owner.endswith("Tuner"):
        stock = dict(graph=model[0], input_shapes={"image": (1, 8, 12, 12)}, records=[])
        stock |= dict(target_ops=["nn.conv2d"], target="llvm", verbose=False, log_file=None)
        given |= stock
        function = getattr(function(**stock), method) if method else function
    names = inspect.signature(function).parameters
    return partial(function, **{key: value for key, value in given.items() if key in names})


@pytest.mark.filterwarnings("ignore::tvm_graph_tuner_ext.TunerWarning")
@pytest.mark.parametrize("name", WRONG)
def test_the_error_names_the_argument(name, model):
    call = sound_call(name, model)
    missed = []
    assert WRONG[name].keys() == inspect.signature(call.func).parameters.keys() - {"kwargs"}
    for argument, values in WRONG[name].items():
        for value in values:
            try:
                outcome = call(**{argument: value})
            except Exception as error:
                outcome = error
            named = argument in str(outcome) and "\n" not in str(outcome)
            if not (isinstance(outcome, gt.TunerError) and named):
                missed.append((argument, value, outcome))
    assert missed == []


@pytest.mark.skipif(IR != "relay", reason="our kernels, the default on Relax, need no transform")
@pytest.mark.usefixtures("templates_only")
def test_an_infeasible_problem_is_a_tuner_error(model):
    with pytest.raises(gt.TunerError, match="infeasible.*transform_cost") as caught:
        gt.tune(*model, budget=0, transform_cost=lambda transform: math.inf)
    assert isinstance(caught.value, Infeasible) and isinstance(caught.value, ValueError)
