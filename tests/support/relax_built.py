"""What Relax's compiler makes of a rewritten module."""

import tvm
from tvm import relax

from tvm_graph_tuner_ext.backends.relax.modules import type_tree
from tvm_graph_tuner_ext.backends.relax.rewrite import LAYOUTS
from tvm_graph_tuner_ext.backends.relax.schedules import DefaultSchedules
from tvm_graph_tuner_ext.graph.layouts import Transform, logical_shape


def calls_in(expr):
    found = []
    relax.analysis.post_order_visit(expr, found.append)
    return [node for node in found if isinstance(node, tvm.ir.Call)]


def callees(expr):
    """The name of each call's op, or of its function."""
    return [_callee(call) for call in calls_in(expr)]


def _callee(call):
    name = getattr(call.op, "name", "")
    function = call.args[0] if name == "relax.call_tir" else call.op
    return getattr(function, "name_hint", name) if isinstance(function, tvm.ir.GlobalVar) else name


def built_transforms(module):
    """The transforms left after lowering and fusion."""
    module = DefaultSchedules()(module)
    found = []
    for function in module.functions.values():
        for call in calls_in(function) if isinstance(function, relax.Function) else ():
            if "layout_transform" in _callee(call):
                src, dst = map(str, module[call.args[0]].attrs[LAYOUTS])
                shape, dtype = type_tree(call.ty)
                found.append(Transform(logical_shape(shape, dst), src, dst, dtype))
    return found
