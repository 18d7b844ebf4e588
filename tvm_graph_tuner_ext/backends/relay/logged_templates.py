"""TVM's templates for CUDA and ARM behind one Relay op that carries its config and its target."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tvm
from tvm import relay, te

from ...core.errors import TunerError, one_line
from ...core.targets import TargetInfo
from ...graph.epilogues import Task
from ...graph.workloads import Workload
from ...kernels.provider import ArrayType
from ...kernels.spec import Config
from . import strategies
from .context import offline, pass_context
from .operators import declare
from .toolchain import parsed_target, tvm_target

OP = "graph_tuner.logged_template"
# What every GPU since sm_50 allows a block, where the target does not say.
_MOST_SHARED_BYTES = 48 << 10
_MOST_THREADS = 1024
_MOST_THREADS_IN_Z = 64


def call(
    workload: Workload, config: Config, data: relay.Expr, weight: np.ndarray, info: TargetInfo
) -> relay.Expr:
    """Run a workload of one type. `weight` is not yet packed."""
    spec = json.dumps([Task(workload).to_json(), config.to_json(), info.text], default=int)
    packed = _packed(workload, config, weight, tvm_target(info))
    return relay.Call(relay.op.get(OP), [data, packed], tvm.ir.make_node("DictAttrs", spec=spec))


def _packed(workload: Workload, config: Config, weight: np.ndarray, target: Any) -> relay.Constant:
    packing = strategies.prepared(workload, config, target).packing
    written = np.ascontiguousarray(strategies.as_written(workload, config.in_layout, weight))
    body = relay.bind(packing.body, {packing.params[0]: relay.Constant(tvm.nd.array(written))})
    with offline(), pass_context(folds=True):
        return relay.transform.FoldConstant()(tvm.IRModule.from_expr(body))["main"].body


def signature(workload: Workload, config: Config, target: Any) -> list[ArrayType]:
    """The types of the data, the packed weight and the result."""
    runs = strategies.prepared(workload, config, target).call
    types = (expr.checked_type for expr in (*runs.args, runs))
    return [(type_.concrete_shape, str(type_.dtype)) for type_ in types]


def scheduled(workload: Workload, config: Config, target: Any) -> tuple[te.Schedule, list[Any]]:
    """The kernel alone, with its arguments."""
    inputs = [te.placeholder(*type_) for type_ in signature(workload, config, target)[:-1]]
    results = _compute(workload, config, target, inputs)
    return _schedule(workload, config, target, results), [*inputs, *results]


@lru_cache(maxsize=4096)
def gpu_fault(workload: Workload, config: Config, target: Any) -> str | None:
    """Why the kernel does not lower, or cannot be launched on the GPU, if so."""
    threads = int(target.attrs.get("max_threads_per_block", _MOST_THREADS))
    limits = {
        "max_shared_memory_per_block": int(
            target.attrs.get("max_shared_memory_per_block", _MOST_SHARED_BYTES)
        ),
        "max_threads_per_block": threads,
        "max_thread_x": threads,
        "max_thread_y": threads,
        "max_thread_z": _MOST_THREADS_IN_Z,
    }
    verdicts = []

    @tvm.tir.transform.prim_func_pass(opt_level=0)
    def verify(function: Any, *_: Any) -> Any:
        verdicts.append(tvm.tir.analysis.verify_gpu_code(function, limits))
        return function

    # autotvm verifies in this phase too. Unrolling comes before it, is slow and changes no verdict.
    context = tvm.transform.PassContext(
        config={"tir.add_lower_pass": [(2, verify)]},
        disabled_pass=["tir.UnrollLoop", "tir.CommonSubexprElimTIR"],
    )
    try:
        with target, context:
            tvm.lower(*scheduled(workload, config, target))
    except (TunerError, *strategies.REFUSALS) as error:
        return f"it does not lower ({one_line(error)})"
    return None if all(verdicts) else "it is over the GPU's limits on threads or shared memory"


def _compute(workload: Workload, config: Config, target: Any, inputs: Sequence[Any]) -> Any:
    runs = strategies.prepared(workload, config, target)
    with strategies.configured(workload, config, target):
        return runs.implementation.compute(runs.call.attrs, inputs, runs.call.checked_type)


def _schedule(workload: Workload, config: Config, target: Any, results: Any) -> te.Schedule:
    runs = strategies.prepared(workload, config, target)
    with strategies.configured(workload, config, target):
        return runs.implementation.schedule(runs.call.attrs, results, target)


def _plain_loops(results: Sequence[te.Tensor]) -> te.Schedule:
    schedule = te.create_schedule([result.op for result in results])
    te.schedule.AutoInlineElemWise(schedule)
    return schedule


def _spec(attrs: Any) -> tuple[Workload, Config, Any]:
    task, config, target = json.loads(str(attrs["spec"]))
    return Task.from_json(task).workload, Config.from_json(config), parsed_target(target)


def _result_type(_: Any, attrs: Any) -> relay.TensorType:
    return relay.TensorType(*signature(*_spec(attrs))[-1])


def _strategy(attrs: Any, inputs: Any, out_type: Any, target: Any) -> relay.op.OpStrategy:
    """For any other device than the plan's, the same arithmetic runs in plain loops."""
    workload, config, planned = _spec(attrs)
    is_planned = all(key in target.keys for key in {"cuda", "arm_cpu"} & set(planned.keys))

    def compute(_: Any, inputs: Any, __: Any) -> Any:
        return _compute(workload, config, planned, inputs)

    def schedule(_: Any, results: Any, __: Any) -> te.Schedule:
        if is_planned:
            return _schedule(workload, config, planned, results)
        return _plain_loops(results)

    strategy = relay.op.OpStrategy()
    strategy.add_implementation(compute, schedule, name=config.kernel)
    return strategy


if OP not in tvm.ir.Op.list_op_names():
    _ARGUMENTS = {"data": "Tensor", "weight": "Tensor"}
    declare(OP, _ARGUMENTS, _result_type, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE)
    relay.op.op.register_strategy(OP, tvm.target.override_native_generic_func(OP)(_strategy))
