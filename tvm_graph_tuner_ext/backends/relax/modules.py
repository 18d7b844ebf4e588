"""A Relax module from outside: its entry point, its parameters and their types."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...core.errors import TunerError, one_line
from ...graph.constants import parameter
from ...graph.trees import joined, shaped
from ..size import check_inlined_size
from .sizes import NoSize, SizeVariables

_EFFECT_SETUP = "_initialize_effect"  # relax.frontend.nn exports it beside the model
_NO_SYMBOLS = SizeVariables()


def as_module(model: Any) -> Any:
    """A normalised module of our own, so that nothing done to it reaches the caller's."""
    if isinstance(model, relax.Function):
        model = tvm.IRModule({"main": model.with_attr("global_symbol", "main")})
    if not isinstance(model, tvm.IRModule):
        raise TunerError(f"expected a Relax IRModule or Function, not {type(model).__name__}")
    check_inlined_size(model, model[entry_name(model)], shares=False)
    try:
        return relax.transform.Normalize()(model.clone())
    except Exception as error:  # TVM raises a different type for each mistake
        raise TunerError(f"the model does not type-check: {one_line(error)}") from error


def entry_name(module: Any) -> str:
    """main, or else the only public function."""
    functions = {
        v.name_hint: f for v, f in module.functions_items() if isinstance(f, relax.Function)
    }
    public = [n for n, f in functions.items() if "global_symbol" in f.attrs and n != _EFFECT_SETUP]
    if "main" in functions or len(public) == 1:
        return "main" if "main" in functions else public[0]
    found = f"several public functions ({', '.join(public)})" if public else "no public function"
    raise TunerError(f"the module has {found}; name the one to tune main")


def type_tree(type_: Any, sizes: SizeVariables = _NO_SYMBOLS) -> Any:
    if isinstance(type_, relax.TupleType):
        return [type_tree(field, sizes) for field in type_.fields]
    if not isinstance(type_, relax.TensorType) or type_.dtype is None:
        return None, ""
    dtype = str(type_.dtype.dtype)
    if isinstance(type_.shape, relax.ShapeExpr):
        with suppress(NoSize):
            return tuple(map(sizes.size_of, type_.shape.values)), dtype
    return None, dtype


def require_shape(name: str, type_: Any, sizes: SizeVariables) -> None:
    for field in type_.fields if isinstance(type_, relax.TupleType) else ():
        require_shape(name, field, sizes)
    if not isinstance(type_, relax.TensorType | relax.ShapeType):
        return
    axes = getattr(type_.shape if isinstance(type_, relax.TensorType) else type_, "values", None)
    if axes is None:
        raise TunerError(f"the input {name!r} has no declared shape; give it one")
    for axis, size in enumerate(axes):
        try:
            sizes.size_of(size)
        except NoSize:
            symbols = relax.analysis.tir_vars_in_type(type_)
            example = {str(symbol.name): 1 for symbol in symbols}
            raise TunerError(
                f"axis {axis} of {name!r} is {size}, which no axis of an input tensor tells; bind "
                f"it first, as in mod = relax.transform.BindSymbolicVars({example})(mod)"
            ) from None


def loaders(module: Any, params: Mapping[str, Any] | None) -> dict[Any, list[Any]]:
    """For each of the entry's parameters that is a constant, the loaders of its tensors.

    Values come by name, or in order for the last parameters: attached to the function, or as
    `relax.frontend.detach_params` returns them.
    """
    entry = entry_name(module)
    params = dict(params or {})
    function = module[entry]
    variables = list(function.params)
    given = {var: params[var.name] for var in variables if var.name in params}
    named_so = any(var.name == entry for var in variables)
    ordered = list(
        function.attrs.get("params", ()) if named_so or entry not in params else params[entry]
    )
    if len(ordered) > len(variables):
        raise TunerError(f"{entry} has fewer parameters than the {len(ordered)} values; name them")
    given = dict(zip(variables[len(variables) - len(ordered) :], ordered)) | given
    return {var: _loaders(var.name, value, type_tree(var.ty)) for var, value in given.items()}


def _loaders(name: str, value: Any, types: Any) -> list[Any]:
    if isinstance(types, list):
        fields = [None] * len(types) if value is None else value
        if not isinstance(fields, list | tuple | tvm.ir.Array) or len(fields) != len(types):
            raise TunerError(f"the parameter {name!r} is a tuple; give a list of {len(types)}")
        return [load for pair in zip(fields, types) for load in _loaders(name, *pair)]
    if isinstance(value, tvm.ir.GenericConst):
        value = value.value
    elif isinstance(value, relax.frontend.nn.Parameter):
        value = value.data
    return [parameter(name, value, types)]


def constant(array: np.ndarray) -> Any:
    if not array.size:  # a library that holds an empty constant does not load
        return relax.op.zeros(array.shape, array.dtype.name)
    return relax.const(tvm.runtime.tensor(array))  # given an array, it would narrow 64-bit types


def with_body(function: Any, variables: list[Any], body: Any) -> Any:
    """`function` with some of its parameters and another body."""
    attrs = {key: function.attrs[key] for key in function.attrs.keys() if key != "params"}  # noqa: SIM118
    if "num_input" in attrs:
        inputs = set(list(function.params)[: int(attrs["num_input"])])
        attrs["num_input"] = sum(var in inputs for var in variables)
    return relax.Function(variables, body, is_pure=function.is_pure).with_attrs(attrs)


def bind(model: Any, params: Mapping[str, Any] | None) -> Any:
    module = as_module(model)
    entry = entry_name(module)
    values = {
        var: joined(shaped(type_tree(var.ty), [constant(load()) for load in loads]), relax.Tuple)
        for var, loads in loaders(module, params).items()
    }
    if not values:
        return module
    function = module[entry]
    bindings = relax.BindingBlock([relax.VarBinding(*pair) for pair in values.items()])
    body = relax.SeqExpr([bindings, *function.body.blocks], function.body.body)
    variables = [var for var in function.params if var not in values]
    builder = relax.BlockBuilder(without(module, entry))
    builder.add_func(with_body(function, variables, builder.normalize(body)), entry)
    return relax.transform.CanonicalizeBindings()(builder.get())


def without(module: Any, name: str) -> Any:
    functions = {v: f for v, f in module.functions_items() if v.name_hint != name}
    return tvm.IRModule(functions, module.attrs, module.global_infos)
