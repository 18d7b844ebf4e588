"""Layout plans on a real GPU: are they right, and what do they gain over TVM's own build?

It needs a CUDA build of TVM 0.19, nvcc and a GPU. For each network it times random configs of every
task, and then builds from that one log: as the network is written, by our plan, and by a plan for
each single template. Every build is compared with the float32 or integer network on the CPU.

    python -m benchmarks.cuda_plans -o DIR [--seconds 60] [NETWORK ...]
"""

import argparse
import functools
import itertools
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import autotvm, relay
from tvm.autotvm.measure.measure_methods import gpu_verify_pass
from tvm.contrib import graph_executor

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.backends.relay.context import offline

Model = tuple[tvm.IRModule, dict[str, np.ndarray]]
AS_WRITTEN = "as written"
PLANNED = "planned"
_LIMITS = {"max_shared_memory_per_block": 48 << 10, "max_threads_per_block": 1024}
_DRAWS = 50  # of a config, until one lowers
_ROUNDS = 9


class Blocks:
    """Writes convs with seeded weights, whose results keep the data's type and scale."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.params: dict[str, np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def conv(self, x: relay.Expr, inputs: int, outputs: int, side: int, groups: int = 1) -> Any:
        shape = outputs, inputs // groups, side, side
        depth = inputs // groups * side * side
        settings = dict(padding=side // 2, groups=groups, channels=outputs, kernel_size=shape[2:])
        if self.dtype == "int8":
            weight = self._param(self._rng.integers(-8, 9, shape), "int8")
            sums = relay.nn.conv2d(x, weight, **settings, out_dtype="int32")
            shift = relay.const(round(np.log2(4 * depth**0.5)))
            return relay.cast(relay.clip(relay.right_shift(sums, shift), 0, 63), "int8")
        weight = self._param(self._rng.normal(0, depth**-0.5, shape), self.dtype)
        bias = self._param(self._rng.normal(0, 0.1, outputs), self.dtype)
        return relay.nn.relu(relay.nn.bias_add(relay.nn.conv2d(x, weight, **settings), bias))

    def _param(self, values: np.ndarray, dtype: str) -> relay.Var:
        name = f"w{len(self.params)}"
        self.params[name] = values.astype(dtype)
        return relay.var(name, shape=values.shape, dtype=dtype)


def residual_blocks(dtype: str, batch: int, outer: int, inner: int, groups: int) -> Model:
    """Three blocks on 28 by 28 pixels: a 1x1 conv, a 3x3 conv, a 1x1 conv and a sum."""
    blocks = Blocks(dtype)
    x = relay.var("data", shape=(batch, outer, 28, 28), dtype=dtype)
    for _ in range(3):
        y = blocks.conv(x, outer, inner, 1)
        y = blocks.conv(y, inner, inner, 3, groups)
        x = x + blocks.conv(y, inner, outer, 1)
    return tvm.IRModule.from_expr(x), blocks.params


NETWORKS = {
    "bottleneck-float32": ("float32", 1, 512, 128, 1),
    "bottleneck-float16": ("float16", 16, 512, 128, 1),
    "bottleneck-int8": ("int8", 16, 512, 128, 1),
    "mobile-float16": ("float16", 16, 32, 192, 192),
}


def model_of(network: str, wide: bool = False) -> Model:
    if network not in NETWORKS:
        return gt.load_model(network)
    dtype, *sizes = NETWORKS[network]
    return residual_blocks("float32" if wide and dtype == "float16" else dtype, *sizes)


def compiled_trial(job: tuple[tuple, str, int, Path]) -> tuple[tuple, int, Path, list] | None:
    """A random config of the task, as a library, with the types of its arguments."""
    workload, target, seed, folder = job
    rng = random.Random(seed)
    checks = {"tir.add_lower_pass": [(2, gpu_verify_pass(**_LIMITS))]}
    with offline(), tvm.target.Target(target), tvm.transform.PassContext(config=checks):
        task = autotvm.task.create(workload[0], workload[1:], target)
        for _ in range(_DRAWS):
            index = rng.randrange(len(task.config_space))
            config = task.config_space.get(index)
            try:
                schedule, tensors = task.instantiate(config)
                if config.valid():
                    tvm.build(schedule, tensors, target).export_library(folder / f"{seed}.so")
                    types = [(tuple(map(int, x.shape)), x.dtype) for x in tensors]
                    return workload, index, folder / f"{seed}.so", types
            except (AssertionError, RuntimeError, ValueError):
                continue
    return None


@functools.cache
def operand(position: int, shape: tuple[int, ...], dtype: str) -> Any:
    values = np.random.default_rng(position).uniform(-8, 8, shape)
    return tvm.nd.array(values.astype(dtype), tvm.cuda())


def seconds_of(library: Path, types: list) -> float:
    arrays = [operand(position, *type_) for position, type_ in enumerate(types)]
    module = tvm.runtime.load_module(str(library))
    return module.time_evaluator(module.entry_name, tvm.cuda(), 5, 3, 3)(*arrays).min


def tune_kernels(tasks: list[Any], seconds: float, log: Path, folder: Path) -> None:
    """All cores compile, and this process times. autotvm's runner starts CUDA anew for each."""
    by_workload = {task.workload: task for task in tasks}
    rounds = ([x for x in tasks if len(x.config_space) > done] for done in range(2000))
    queue = enumerate(itertools.chain.from_iterable(rounds))
    jobs = [(task.workload, str(task.target), seed, folder) for seed, task in queue]
    deadline = time.monotonic() + seconds
    with multiprocessing.get_context("spawn").Pool() as pool, log.open("a") as file:
        for trial in pool.imap_unordered(compiled_trial, jobs):
            if time.monotonic() > deadline:
                break
            if trial is None:
                continue
            workload, index, *built = trial
            task = by_workload[workload]
            try:
                result = autotvm.MeasureResult((seconds_of(*built),), 0, 0, time.time())
            except tvm.TVMError:  # it needs more registers than a block may have
                continue
            given = autotvm.MeasureInput(task.target, task, task.config_space.get(index))
            print(autotvm.record.encode(given, result), file=file, flush=True)


def built_way(job: tuple[str, str, str, Path, Path]) -> tuple[Path, str]:
    """The library of one way to build the network, and a remark on it."""
    network, way, target, log, folder = job
    mod, params = model_of(network)
    path = folder / f"{way.replace(' ', '-')}.so"
    if way == AS_WRITTEN:
        with offline(autotvm.apply_history_best(str(log))), tvm.transform.PassContext(opt_level=3):
            relay.build(mod, target, params=params).export_library(path)
        return path, ""
    records = list(autotvm.record.load_from_file(log))
    served = {given.task.args[:2] for given, _ in records if given.task.name == way}
    if served:  # the others' records remain, but are too slow to be chosen where this one runs
        records = [(x, y if x.task.name == way else _slowed(y)) for x, y in records]
    with warnings.catch_warnings(action="ignore"):
        plan = gt.tune(mod, params, target, records=records, budget=0, precision="float16")
    plan.build(mod, params).export_library(path)
    kernels = sorted({layer.kernel.config.kernel for layer in plan.layers if layer.kernel})
    remark = f"{len(plan.transforms)} transforms"
    return path, remark if served else f"{remark}, cost {plan.cost * 1e6:.0f} us, {kernels}"


def _slowed(result: autotvm.MeasureResult) -> autotvm.MeasureResult:
    return result._replace(costs=(result.costs[0] + 1,))


def run(library: Any, device: Any, data: np.ndarray) -> tuple[Any, np.ndarray]:
    executor = graph_executor.GraphModule(library["default"](device))
    executor.set_input("data", data.astype(executor.get_input("data").dtype))
    executor.run()
    return executor, executor.get_output(0).numpy().astype("float64")


def reference(network: str) -> tuple[np.ndarray, np.ndarray]:
    mod, params = model_of(network, wide=True)
    (type_,) = (x.type_annotation for x in mod["main"].params if x.name_hint == "data")
    data = np.random.default_rng(1).normal(size=type_.concrete_shape)
    data = np.clip(20 * data, -63, 63).round() if type_.dtype == "int8" else data
    with offline(), tvm.transform.PassContext(opt_level=2):
        return data, run(relay.build(mod, "llvm", params=params), tvm.cpu(), data)[1]


def race(network: str, target: str, seconds: float, log: Path, folder: Path) -> Iterator[str]:
    tasks = gt.extract_tasks(*model_of(network), target)
    if seconds:
        tune_kernels(tasks, seconds, log, folder)
    names = [given.task.name for given, _ in autotvm.record.load_from_file(log)]
    yield f"{network}: {len(names)} records of {len(tasks)} tasks"
    ways = [AS_WRITTEN, PLANNED, *sorted(set(names))]
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = {w: pool.apply_async(built_way, [(network, w, target, log, folder)]) for w in ways}
        data, expected = reference(network)
        runs = {}
        for way, job in jobs.items():
            try:
                path, remark = job.get()
                executor, result = run(tvm.runtime.load_module(str(path)), tvm.cuda(), data)
            except (RuntimeError, ValueError, gt.TunerError) as error:
                yield f"  {way}: FAILED, {str(error)[-600:]}"
                continue
            runs[way] = executor, np.abs(result - expected).max() / np.abs(expected).max(), remark
    times: dict[str, list[float]] = {way: [] for way in runs}
    for _, way in itertools.product(range(_ROUNDS), runs):
        times[way].append(runs[way][0].benchmark(tvm.cuda(), repeat=1, min_repeat_ms=20).mean)
    for way, (_, error, remark) in runs.items():
        median = statistics.median(times[way])
        yield f"  {way:40} {median * 1e6:8.0f} us  error {error:.1e}  {remark}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("-o", "--output", type=Path, required=True, help="for the logs")
    parser.add_argument("--seconds", type=float, default=60, help="to tune each network's kernels")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    target = "cuda -arch=sm_" + tvm.cuda().compute_version.replace(".", "")
    print(f"{tvm.cuda().device_name}, {target}")
    for network in options.networks:
        with tempfile.TemporaryDirectory() as folder:
            log = options.output / f"{network}.log"
            for line in race(network, target, options.seconds, log, Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
