"""MADE-UP autotvm logs for CUDA and ARM, and a way to build for CUDA with no code generator."""

import random
import zlib
from contextlib import contextmanager

import tvm
from tvm import autotvm, relay
from tvm.autotvm.measure import MeasureInput, MeasureResult
from tvm.autotvm.measure.measure_methods import gpu_verify_pass

from tests.support.checks import run_built
from tvm_graph_tuner_ext.backends.relay.context import offline
from tvm_graph_tuner_ext.graph.workloads import Conv

CUDA = "cuda -arch=sm_80"
LIMITS = {
    "max_shared_memory_per_block": 48 << 10,
    "max_threads_per_block": 1024,
    "max_thread_x": 1024,
    "max_thread_y": 1024,
    "max_thread_z": 64,
}
_TRIES = 200
_configs = {}


def runs(task, config):
    """Whether the config lowers, and on a GPU passes the check that autotvm's builder makes."""
    checks = [(2, gpu_verify_pass(**LIMITS))] if task.target.kind.name == "cuda" else []
    context = tvm.transform.PassContext(
        config={"tir.add_lower_pass": checks}, disabled_pass=["tir.UnrollLoop"]
    )
    try:
        with offline(), task.target, context:
            schedule, arguments = task.instantiate(config)
            return config.valid() and bool(tvm.lower(schedule, arguments))
    except (AssertionError, ValueError, tvm.TVMError):
        return False


def config_of(task):
    """A seeded config that runs. It unrolls little, to compile quickly."""
    key = task.workload, str(task.target)
    if key not in _configs:
        rng = random.Random(str(task.workload))
        knobs = task.config_space.space_map
        # Few configs for tensor cores suit a small layer, but for the first.
        is_drawn = "tensorcore" not in task.name
        for _ in range(_TRIES):
            choice = [
                rng.randrange(len(knob)) if is_drawn and "unroll" not in name else 0
                for name, knob in knobs.items()
            ]
            config = task.config_space.get(task.config_space.knob2point(choice))
            if runs(task, config):
                _configs[key] = config.index
                break
    return task.config_space.get(_configs[key])


def record(task, seconds, config=None, target=None):
    given = MeasureInput(target or task.target, task, config or config_of(task))
    return given, MeasureResult((seconds,), 0, 0.0, 0.0)


def made_up_log(tasks, fastest="", seed=0):
    """A record for each task. Templates whose names hold `fastest` are far ahead of the others."""
    log = []
    for task in tasks:
        rng = random.Random(zlib.crc32(f"{seed} {task.workload}".encode()))
        log.append(record(task, rng.uniform(1e-5, 3e-5) * (1 if fastest in task.name else 100)))
    return log


def write_log(path, log):
    path.write_text("".join(autotvm.record.encode(*pair) + "\n" for pair in log))
    return path


@contextmanager
def stand_in_code_generator():
    """In the block a CUDA build goes on to its end. Gives the kernels that it would compile."""
    kernels = []

    def generate(module, target):
        kernels.extend(module.functions.values())
        return tvm.get_global_func("runtime.CSourceModuleCreate")("", "cu", [], [])

    tvm.register_func("target.build.cuda", generate)
    try:
        yield kernels
    finally:
        tvm._ffi.registry.remove_global_func("target.build.cuda")


def launch_of(kernel):
    """The extent of each of a compiled kernel's indices, such as threadIdx.x."""
    extents = {}

    def note(node):
        if isinstance(node, tvm.tir.AttrStmt) and node.attr_key == "thread_extent":
            extents[node.node.thread_tag] = int(node.value)

    tvm.tir.stmt_functor.post_order_visit(kernel.body, note)
    return extents


def convs_of(plan):
    """The template and layout of each conv."""
    layers = (x for x in plan.layers if x.kernel and isinstance(x.workload, Conv))
    return [(x.kernel.config.kernel, x.kernel.config.in_layout) for x in layers]


def run_on_cpu(module, inputs):
    """The outputs of a module that was written for another device."""
    with offline(), tvm.transform.PassContext(opt_level=2):
        return run_built(relay.build(module, "llvm -opt-level=0"), inputs)
