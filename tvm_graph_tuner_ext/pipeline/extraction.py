"""The autotvm tasks whose log `tune` can choose from."""

from collections.abc import Collection
from typing import Any

from ..backends.backend import Params, load_backend, require_autotvm
from ..backends.reading import read_gpu_network, read_network
from ..backends.toolchain import load_toolchain
from ..core import arguments
from ..core.errors import TunerError, counted, warn
from ..graph.ops import CONV, DENSE
from ..graph.roles import OPT_OUT_OP
from ..graph.workloads import Conv, Dense

_KINDS = {CONV: Conv, DENSE: Dense}


def extract_tasks(
    mod: Any, params: Params | None = None, target: Any = None, ops: Collection[Any] = (CONV,)
) -> list[Any]:
    """The autotvm tasks of each conv, in every layout and template that it could run in.

    Tune them with any autotvm tuner and runner, and give the log to `tune` as `records`.

    Args:
        mod: An IRModule or a Relay Function. It and `params` are left unchanged.
        params: Values for main's parameters, by name. The other parameters are the inputs.
        target: A TVM target in any form, such as "cuda -arch=sm_80". None is this CPU.
        ops: "nn.conv2d", "nn.dense", or both.
    """
    require_autotvm("extract_tasks gives the tasks of")
    if not hasattr(mod, "attrs"):
        raise arguments.wrong("mod", mod, "a Relay IRModule or Function, as load_model gives")
    arguments.params(params)
    names = load_backend().check_op_names(arguments.op_names("ops", ops))
    for name in set(names) - _KINDS.keys():
        raise TunerError(f"a plan chooses no template for {name}; ops may hold {CONV} and {DENSE}")
    info = load_toolchain().target(target)
    read = read_gpu_network if info.kind == "cuda" else read_network
    net, _ = read(mod, params, OPT_OUT_OP)
    if unpacked := sum(op.node.op == CONV and not op.workload for op in net.ops if CONV in names):
        warn(f"{counted(unpacked, 'conv')} got no task, as with weights that are not in params")
    kinds = tuple(_KINDS[name] for name in names)
    workloads = dict.fromkeys(op.workload for op in net.ops if isinstance(op.workload, kinds))
    tasks = (task for w in workloads if w for task in load_backend().tuning_tasks(w, info))
    return list({task.workload: task for task in tasks}.values())
