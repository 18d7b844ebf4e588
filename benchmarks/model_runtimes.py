"""The child processes of benchmarks.models: export a model, build a baseline, or serve timings."""

import ctypes
import json
import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import load_model
from tvm_graph_tuner_ext.backends.runner import load_runtime
from tvm_graph_tuner_ext.onnx import BUILT_IN, load_onnx
from tvm_graph_tuner_ext.verify.runtimes import onnx_runtime

ROUND_SECONDS = 0.2
PEAK_TURNS = 2_000_000


def export(model, path):
    """Write the model, and its inputs or calls, and their first outputs beside it."""
    from tests.support import zoo

    proto = load_onnx(model) if model in BUILT_IN or model.endswith(".onnx") else zoo.load(model)
    for suffix in (".inputs.npz", ".calls.npz"):
        if (given := Path(model).with_suffix(suffix)).exists():
            np.savez(Path(path).with_suffix(suffix), **np.load(given))
            break
    else:
        (image,) = proto.graph.input
        shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
        pixels = np.random.default_rng(0).random(shape, "float32")
        np.savez(Path(path).with_suffix(".inputs.npz"), **{image.name: pixels})
    onnx.save(proto, path)
    # With no sum saturated.
    exact = onnx_runtime(proto, "", calls_of(path)).outputs
    np.save(Path(path).with_suffix(".expected.npy"), joined(next(iter(x.values())) for x in exact))


def calls_of(model):
    """The inputs of each call. A model of fixed sizes has one."""
    if not (path := Path(model).with_suffix(".calls.npz")).exists():
        return [dict(np.load(Path(model).with_suffix(".inputs.npz")))]
    calls = defaultdict(dict)
    for key, array in np.load(path).items():
        call, _, name = key.partition("/")
        calls[call][name] = array
    return list(calls.values())


def joined(outputs):
    """One call's output as it is, or those of several in a row."""
    first, *others = outputs
    return np.concatenate([x.ravel() for x in (first, *others)]) if others else first


def retrain(path, other):
    """The same model with other weights."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            weight = onnx.numpy_helper.to_array(tensor) * np.float32(0.99)
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    onnx.save(model, other)


def build(kind, model, library, *logs):
    import tvm
    from tvm import autotvm, relay

    from tvm_graph_tuner_ext import OPT_OUT_OP
    from tvm_graph_tuner_ext.backends.reading import read_network
    from tvm_graph_tuner_ext.backends.toolchain import load_toolchain

    toolchain = load_toolchain()
    mod, params = load_model(model)
    info = toolchain.target()
    net = read_network(mod, params, OPT_OUT_OP)[0]
    if kind == "untuned":
        backend = load_backend()
        return backend.export(backend.build_untuned(mod, params, info), Path(library), info)
    target = toolchain.tvm_target(info)
    records = [record for log in logs for record in autotvm.record.load_from_file(log)]
    logging.getLogger("autotvm").setLevel(logging.ERROR)
    if kind == "stock":
        context = stock_choice(mod, net, records, target)
    else:
        context = autotvm.apply_history_best(records)
    with context, tvm.transform.PassContext(opt_level=3):
        toolchain.export(relay.build(mod, target), library, info)


def stock_choice(mod, net, records, target):
    """The stock DPTuner's picks, with our cost model pricing its transforms (it takes minutes)."""
    from tvm import autotvm, relay
    from tvm.autotvm.graph_tuner import DPTuner

    from tests.support.records import layout_record
    from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
    from tvm_graph_tuner_ext.core.hardware import default_threads
    from tvm_graph_tuner_ext.graph.layouts import logical_shape
    from tvm_graph_tuner_ext.search.pricing import Pricer

    pricer = Pricer(None, load_toolchain().target(), default_threads())
    with tempfile.TemporaryDirectory() as scratch:
        # It refuses a conv with no record, so give those TVM's default schedule.
        backend = load_backend()
        info = load_toolchain().target()
        convs = {op.workload for op in net.ops if op.workload and op.workload.op == "conv2d"}
        missing = convs - backend.read_records(records, info, convs).keys()
        defaults = [
            (w, c.config, 1.0) for w in missing for c in backend.untimed_candidates(w, info)
        ]
        backend.write_records(f"{scratch}/defaults.log", defaults, info)
        records = [*records, *autotvm.record.load_from_file(f"{scratch}/defaults.log")]
        shapes = {name: shape for name, (shape, _) in net.graph.input_types().items()}
        quiet = dict(verbose=False, log_file=f"{scratch}/tuner.log")
        tuner = DPTuner(mod["main"], shapes, records, [relay.op.get("nn.conv2d")], target, **quiet)
        asked = set()

        def note(*call):
            data, src, dst = call[-1]
            if src != dst:
                asked.add(gt.Transform(logical_shape(tuple(map(int, data.shape)), src), src, dst))

        tuner._iterate_layout_transform(note)
        prices = pricer.prices(asked).items()
        known = [
            layout_record(t.src_shape, t.src, t.dst, p.seconds, target=str(target))
            for t, p in prices
        ]
        tuner.benchmark_layout_transform(layout_records=known, infer_layout=True)
        tuner.run()
        tuner.write_opt_sch2record_file(f"{scratch}/best.log")
        return autotvm.apply_graph_best(list(autotvm.record.load_from_file(f"{scratch}/best.log")))


def spinner():
    """A function that keeps one core's multiply-add pipes full, and the operations that it does."""
    from tvm_graph_tuner_ext.backends.toolchain import load_toolchain

    lanes = load_toolchain().target().lanes
    source = Path(__file__).with_name("peak.c")
    with tempfile.TemporaryDirectory() as scratch:
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", f"-DLANES={lanes}"
        subprocess.run(["cc", *flags, source, "-o", f"{scratch}/peak.so"], check=True)
        spin = ctypes.CDLL(f"{scratch}/peak.so").spin
    return lambda: spin(ctypes.c_long(PEAK_TURNS), ctypes.c_float(0)), 24 * lanes * PEAK_TURNS


def imported(name):
    """The runtime's package."""
    if name == "openvino":
        sys.modules["openvino_telemetry"] = None  # it then falls back on a silent stub
    if name in ("onnxruntime", "openvino"):
        return __import__(name)
    return gt.load if name.startswith(("relay", "relax")) else load_runtime()


def load(name, path, calls):
    """A function that makes all the calls, and their first outputs."""

    def making_all(call, quick_call=None):
        outputs = joined([np.array(call(inputs)) for inputs in calls])
        timed = quick_call or call
        return lambda: [timed(inputs) for inputs in calls], outputs

    threads = int(os.environ["TVM_NUM_THREADS"])
    runtime = imported(name)
    if name == "peak":
        return spinner()
    if name == "onnxruntime":
        onnxruntime = runtime
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        if threads > 1:  # as TVM and OpenVINO do; left free, two threads may share one core
            first, *others = sorted(os.sched_getaffinity(0))[:threads]
            cores = ";".join(str(core + 1) for core in others)
            options.add_session_config_entry("session.intra_op_thread_affinities", cores)
            options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        if threads > 1:
            os.sched_setaffinity(0, {first})
        return making_all(lambda inputs: session.run(None, inputs)[0])
    if name == "openvino":
        config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        if os.environ["BENCHMARK_PRECISION"] == "float32":  # its default is bfloat16, if it can
            config["INFERENCE_PRECISION_HINT"] = "f32"
        request = runtime.Core().compile_model(path, "CPU", config).create_infer_request()
        # One call's inputs stay in the request.
        shared = dict(share_inputs=True, share_outputs=True)
        return making_all(
            lambda inputs: request.infer(inputs)[0],
            lambda inputs: request.infer(inputs if calls[1:] else None, **shared),
        )
    if Path(path).with_name("plan.json").exists():  # as a user would serve it
        model = gt.load(Path(path).parent)
        return making_all(lambda inputs: next(iter(model(inputs).values())), model)
    run, outputs = load_backend().start_library(path, calls[0])
    return run, outputs[0]


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def serve(name, path, model, output_file):
    """Say what memory a run takes, then answer each line with the median seconds of a burst."""
    calls = calls_of(model)
    imported(name)
    before = megabytes("VmRSS")
    run, output = load(name, path, calls)
    np.save(output_file, output)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    run()
    run()
    print(json.dumps([megabytes("VmHWM") - before, megabytes("VmHWM")]), flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        times = []
        run()
        least = 3 if time.perf_counter() - started < ROUND_SECONDS else 1
        while len(times) < least or sum(times) < ROUND_SECONDS:
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    {"export": export, "retrain": retrain, "build": build, "serve": serve}[sys.argv[1]](
        *sys.argv[2:]
    )
