"""A model as AlterOpLayout will meet it.

`tune` reshapes a model as it likes before planning. The drop-in tuners cannot, since the user's
own build follows: they plan on what TVM's first passes leave.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import tvm
from tvm import relay

from ....core.errors import TunerError, suggest, warn
from ....graph.graph import Node
from ....graph.ops import CONV
from ....planning.network import Network, Op, Use
from ....planning.orientation import named_layouts
from ....planning.workloads import conv_of
from ...backend import Params
from ..context import offline
from ..inference import typed
from ..read import Reader, RelayOrigin, as_module, check_operator_count, read
from ..trees import leaves, shaped
from ..walk import dag_of
from .nodes import rebound
from .queries import AskingCall, Listener, Query, sites

_ORDERED_FUNCTIONS = 4  # a larger module keeps its functions in a table ordered by address


class CompilerView(NamedTuple):
    net: Network
    preamble: list[Query]  # what is asked first, to no effect: on ARM, while convs are legalized
    sites: list[AskingCall]


def with_inputs(graph: Any, input_shapes: Mapping[str, Any], dtype: str) -> tvm.IRModule:
    """A module of our own whose inputs have these shapes. `dtype` is for those with none."""
    if not isinstance(graph, tvm.IRModule | relay.Function):
        raise TunerError(f"the graph is a {type(graph).__name__}; pass a Function or an IRModule")
    mod = _own(graph)
    nodes = dag_of(graph) if isinstance(graph, relay.Function) else ()
    if any(isinstance(node, relay.GlobalVar) for node in nodes):
        raise TunerError("the function calls others of its module; pass the IRModule")
    main = mod["main"]
    types = {str(param.name_hint): param.type_annotation for param in main.params}
    if not input_shapes:
        raise TunerError("input_shapes names no input; pass one like {'data': (1, 3, 224, 224)}")
    for name in input_shapes:
        if name not in types:
            problem = f"the graph has no input named {name!r}{suggest(str(name), types)}"
            if types.keys().isdisjoint(input_shapes):
                raise TunerError(problem)
            warn(problem)
    dtypes = {name: getattr(types[name], "dtype", dtype) for name in types if name in input_shapes}
    tensors = (name for name in dtypes if not isinstance(types[name], relay.TupleType))
    shapes = {name: _shape(name, input_shapes[name]) for name in tensors}
    changed = {n: s for n, s in shapes.items() if types[n] != relay.TensorType(s, dtypes[n])}
    if changed:
        untyped = relay.Function(main.params, main.body, attrs=main.attrs)
        mod.update_func(mod.get_global_var("main"), rebound(untyped, changed, dtypes))
    return typed(mod)


def compiler_view(
    mod: tvm.IRModule, params: Params, target: Any, opt_out_ops: Collection[str]
) -> CompilerView:
    """The network, and the records that its build will ask for."""
    passes = relay.transform
    # Those of relay.build, less the slow ones, whose effects the reader and `sites` imitate.
    early = [
        passes.RemoveUnusedFunctions(),
        passes.ToBasicBlockNormalForm(),
        relay.qnn.transform.Legalize(),
        relay.qnn.transform.CanonicalizeOps(),
        passes.Legalize(),
        passes.SimplifyInference(),
        passes.EliminateCommonSubexpr(),
        # A scale that is data moves into a conv's weight, and its own convs then come first.
        passes.BackwardFoldScaleAxis(),
        passes.ForwardFoldScaleAxis(),
        passes.CanonicalizeCast(),
        passes.CanonicalizeOps(),
        passes.FlattenAtrousConv(),
    ]
    with target, offline(listener := Listener()), tvm.transform.PassContext(opt_level=3):
        seen = tvm.transform.Sequential(early)(_own(mod))
    graph = read(seen, params, _CompilerReader)
    module = graph.origin.module
    functions = [module[name.name_hint] for name, f in seen.functions.items() if _is_compiled(f)]
    if len(functions) > 1 and len(mod.functions) > _ORDERED_FUNCTIONS:
        warn(
            f"TVM compiles a module of over {_ORDERED_FUNCTIONS} functions in no fixed order, so "
            "apply_graph_best may mismatch the records; build with tuner.plan.build(mod, params)"
        )
    bound = [param for param in module["main"].params if param.name_hint in params]
    net = (_GpuNetwork if target.kind.name == "cuda" else _Network)(graph, opt_out_ops)
    return CompilerView(net, listener.queries(), sites(functions, bound, target))


def _shape(name: str, sizes: Any) -> tuple[int, ...]:
    with suppress(TypeError, ValueError):
        if all(int(size) > 0 for size in sizes):
            return tuple(map(int, sizes))
    raise TunerError(f"the shape of {name!r} is {sizes!r}; give positive whole numbers")


def _own(model: Any) -> tvm.IRModule:
    check_operator_count(mod := as_module(model))
    return model.clone() if isinstance(model, tvm.IRModule) else mod  # in the functions' order


def _is_compiled(function: Any) -> bool:
    external = function.attrs and "Compiler" in function.attrs
    return isinstance(function, relay.Function) and not external


class _CompilerReader(Reader):
    """Keeps a mark where AlterOpLayout restores the written layout: at a let, and around a call."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._undone: dict[tuple[int, tuple[str, str]], int] = {}

    def _crossing(self, tree: Any) -> Any:
        def mark(value: Any) -> Any:
            known = self.graph.values[value] if isinstance(value, int) else None
            if not known or not known.is_data or len(known.shape or ()) < 4:
                return value
            call = relay.annotation.stop_fusion(relay.var("x"))
            type_ = known[:2]
            origin = RelayOrigin(call, [value], type_)
            return self.graph.add_node(call.op.name, [value], [type_], origin=origin)[0]

        return shaped(tree, [mark(value) for value in leaves(tree)])

    def _operator(self, op: str, origin: RelayOrigin) -> Any:
        """As SimplifyExpr does, drop a change of layout that the next one undoes."""
        result = super()._operator(op, origin)
        if op in ("transpose", "layout_transform"):
            node = next(n for n in reversed(self.graph.nodes) if n.outputs == (result,))
            if named := named_layouts(node):
                self._undone[result, (named[1], named[0])] = node.inputs[0]
                return self._undone.get((node.inputs[0], named), result)
        return result


class _Network(Network):
    def _add_relayout(
        self, node: Node, uses: tuple[Use, ...], named: tuple[str, str] | None
    ) -> None:
        if node.op == "transpose" and node.op not in self.opt_out_ops:
            self.ops.append(Op(node, uses, self.layouts.get(node.outputs[0])))
        else:
            super()._add_relayout(node, uses, named)

    def _add(self, node: Node) -> None:
        super()._add(node)
        if node.op == CONV:  # a weight has no activation layout, even when it is data
            data, weight = self.ops[-1].uses
            self.ops[-1] = replace(self.ops[-1], uses=(data, Use(weight.value, None)))
        # TVM transforms even a tensor with one number per channel, where a reshape would do.
        if self.ops and any(use.is_view and use.written for use in self.ops[-1].uses):
            op = self.ops[-1]
            uses = (u._replace(is_view=u.is_view and u.written != op.written) for u in op.uses)
            self.ops[-1] = replace(op, uses=tuple(uses))


class _GpuNetwork(_Network):
    """A GPU's templates also run the convs that are written in NHWC, with their weights."""

    def _add(self, node: Node) -> None:
        super()._add(node)
        if node.op != CONV or node.attrs["kernel_layout"] not in ("HWIO", "HWOI"):
            return
        op = self.ops[-1]
        has_constant_weight = not self.graph.values[node.inputs[1]].is_data
        if op.uses[0].written == op.written == "NHWC" and has_constant_weight:
            self.ops[-1] = replace(op, workload=conv_of(self.graph, node, "NHWC"))
