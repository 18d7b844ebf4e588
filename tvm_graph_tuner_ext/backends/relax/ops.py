"""Relax operators under the Graph's names, which are Relay's, and the way back."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax, tirx

from ...core.arguments import op_names
from ...core.errors import TunerError, suggest
from ...graph.ops import IMPLIED, OPS, in_table_terms
from ...graph.ops.spec import Attrs, Native
from ...graph.sizes import is_open
from .sizes import SizeVariables

# Any other op only loses its prefix.
_RENAMED = {
    **{f"relax.{op.relax.name}": op.name for op in OPS.values() if isinstance(op.relax, Native)},
    "relax.concat": "concatenate",
}
RESHAPES = ("reshape", "flatten", "squeeze", "expand_dims", "nn.batch_flatten")
_SIZED = {"broadcast_to": "shape", "image.resize2d": "size"}  # by their second argument
# Attributes that the op table lacks, and the values at which they say nothing.
_IDLE = {
    "assume_inbound": IMPLIED,
    **dict.fromkeys(("dtype", "out_dtype"), None),
    **dict.fromkeys(("count_include_pad", "exclusive", "cubic_exclude", "extrapolation_value"), 0),
    **{"roi": (0, 0, 0, 0), "cubic_alpha": -0.75},
}


def graph_name(op: str) -> str:
    return _RENAMED.get(op, op.removeprefix("relax."))


def check_op_names(ops: Collection[Any]) -> tuple[str, ...]:
    """The names of ops given as Op objects, or as names with or without their prefix."""
    known = [graph_name(op) for op in tvm.ir.Op.list_op_names() if op.startswith("relax.")]
    given = op_names("ops", ops)
    names = tuple(graph_name("relax." + name.removeprefix("relax.")) for name in given)
    for name, written in zip(names, given):
        if name not in known:
            raise TunerError(f"Relax has no operator named {written!r}{suggest(name, known)}")
    return names


def fields(attrs: Any) -> dict[str, Any]:
    if attrs is None:
        return {}
    return {f.name: getattr(attrs, f.name) for f in type(attrs).__tvm_ffi_type_info__.fields}


def plain(value: Any, sizes: SizeVariables) -> Any:
    """An attribute, or an argument that is no tensor, as Python data. Raises NoSize."""
    if isinstance(value, list | tvm.ir.Array):
        return tuple(plain(item, sizes) for item in value)
    if isinstance(value, relax.ShapeExpr):
        return plain(value.values, sizes)
    if isinstance(value, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
        return plain(value.value, sizes)
    if isinstance(value, tvm.ir.Expr):
        return sizes.size_of(value)
    return value if value is None or isinstance(value, int | float) else "".join(str(value))


def describe(op: str, attrs: Attrs, literals: tuple[Any, ...]) -> tuple[str, Attrs]:
    """A call's name and attributes. `literals` are its arguments, with None for each tensor."""
    name = graph_name(op)
    rest = literals[1:]
    if name == "clip" and None not in rest and not is_open(rest):
        attrs = dict(zip(("a_min", "a_max"), map(float, rest)))
    elif name == "strided_slice" and all(row and None not in row for row in rest):
        attrs = attrs | dict(zip(("axes", "begin", "end", "strides"), rest))
    elif name in _SIZED and rest[0] is not None:
        attrs = attrs | {_SIZED[name]: rest[0]}
    else:
        if any(set(x) != {None} if isinstance(x, tuple) else x is not None for x in literals):
            attrs = attrs | {"literals": literals}
        # These differ from Relay's ops of the same name, so they keep their prefix and are fixed.
        if (
            name in ("clip", "strided_slice", "layout_transform", "reshape", *_SIZED)
            or (name == "nn.batch_norm" and attrs["training"])
            or (name == "concatenate" and attrs["axis"] is None)
        ):
            return op, attrs
    if name == "nn.pad":
        attrs["pad_width"] = tuple(zip(attrs["pad_width"][::2], attrs["pad_width"][1::2]))
    elif name == "argsort":
        attrs["is_ascend"] = not attrs.pop("descending")
    elif attrs.get("out_layout", 0) == attrs.get("layout", attrs.get("data_layout")):
        attrs["out_layout"] = ""
    return name, in_table_terms(name, attrs, _IDLE)


def changed_attrs(attrs: Any, changes: Attrs) -> Any:
    """A copy of an attribute node, with changes that are in the Graph's terms."""
    old = fields(attrs)
    new = old | {name: value for name, value in changes.items() if name in old}
    if new.get("out_layout") == "":
        new["out_layout"] = new["layout"]
    return tvm.ir.make_node(type(attrs).__tvm_ffi_type_info__.type_key, **new)
