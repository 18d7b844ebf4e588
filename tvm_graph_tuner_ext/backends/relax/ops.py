"""Relax operators under the Graph's names, which are Relay's, and the way back."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from ...core.errors import TunerError, suggest
from ...core.layouts import Shape
from ...graph.roles import Attrs

# Any other op only loses its prefix.
_RENAMED = {
    "relax.astype": "cast",
    "relax.concat": "concatenate",
    "relax.nn.leakyrelu": "nn.leaky_relu",
    "relax.permute_dims": "transpose",
}
_REDUCTIONS = ("sum", "mean", "max", "min", "prod")


class NotPlain(Exception):
    """An argument or attribute is not known at compile time."""


def graph_name(op: str) -> str:
    return _RENAMED.get(op, op.removeprefix("relax."))


def check_op_names(ops: Collection[Any]) -> tuple[str, ...]:
    """The names of ops given as Op objects, or as names with or without their prefix."""
    known = [graph_name(op) for op in tvm.ir.Op.list_op_names() if op.startswith("relax.")]
    listed = [ops] if isinstance(ops, str | tvm.ir.Op) else ops
    given = [str(getattr(op, "name", op)) for op in listed]
    names = tuple(graph_name("relax." + name.removeprefix("relax.")) for name in given)
    for name, written in zip(names, given):
        if name not in known:
            raise TunerError(f"Relax has no operator named {written!r}{suggest(name, known)}")
    return names


def fields(attrs: Any) -> dict[str, Any]:
    if attrs is None:
        return {}
    return {f.name: getattr(attrs, f.name) for f in type(attrs).__tvm_ffi_type_info__.fields}


def plain(value: Any) -> Any:
    """An attribute, or an argument that is no tensor, as Python data."""
    if isinstance(value, list | tvm.ir.Array):
        return tuple(map(plain, value))
    if isinstance(value, relax.ShapeExpr):
        return plain(value.values)
    if isinstance(value, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
        return plain(value.value)
    if isinstance(value, tvm.ir.Expr):
        raise NotPlain
    return value if value is None or isinstance(value, int | float) else "".join(str(value))


def describe(op: str, attrs: Attrs, literals: tuple[Any, ...]) -> tuple[str, Attrs]:
    """A call's name and attributes. `literals` are its arguments, with None for each tensor."""
    name = graph_name(op)
    if name == "clip" and None not in literals[1:]:
        return name, dict(zip(("a_min", "a_max"), map(float, literals[1:])))
    if name == "strided_slice" and all(row and None not in row for row in literals[1:]):
        row = dict(zip(("axes", "begin", "end", "strides"), literals[1:]))
        return name, attrs | {"strides": None, "slice_mode": "end"} | row
    if name == "nn.pad":
        widths = attrs["pad_width"]
        pairs = tuple(zip(widths[::2], widths[1::2]))
        return name, attrs | {"pad_width": pairs, "zeros": attrs["pad_value"] == 0}
    if any(set(x) != {None} if isinstance(x, tuple) else x is not None for x in literals):
        attrs = attrs | {"literals": literals}
    # These differ from Relay's ops of the same name, so they keep their prefix and are fixed.
    if (
        name in ("clip", "strided_slice", "layout_transform")
        or (name == "nn.batch_norm" and attrs["training"])
        or (name == "concatenate" and attrs["axis"] is None)
    ):
        return op, attrs
    return name, attrs | ({"exclude": False} if name in _REDUCTIONS else {})


def changed_attrs(attrs: Any, changes: Attrs) -> Any:
    """A copy of an attribute node, with changes that are in the Graph's terms."""
    old = fields(attrs)
    new = old | {name: value for name, value in changes.items() if name in old}
    if new.get("out_layout") == "":
        new["out_layout"] = new["layout"]
    return tvm.ir.make_node(type(attrs).__tvm_ffi_type_info__.type_key, **new)


def _lrn(x: Any, a: Attrs) -> Any:
    half, op = a["size"] // 2, relax.op
    squares = op.expand_dims(op.multiply(x, x), 1)
    window = dict(pool_size=(a["size"], 1, 1), padding=(half, 0, 0) * 2, count_include_pad=True)
    mean = op.squeeze(op.nn.avg_pool3d(squares, **window), 1)
    alpha, bias, beta = (relax.const(a[name], "float32") for name in ("alpha", "bias", "beta"))
    return op.divide(x, op.power(op.add(op.multiply(mean, alpha), bias), beta))


def _pad(x: Any, a: Attrs) -> Any:
    widths = [width for pair in a["pad_width"] for width in pair]
    return relax.op.nn.pad(x, widths, a["pad_mode"], a["pad_value"])


def _slice(x: Any, a: Attrs) -> Any:
    return relax.op.strided_slice(x, a["axes"], a["begin"], a["end"], a["strides"])


# Ops that the tuner makes or changes, from (arguments, attributes, result shape).
BUILDERS: dict[str, Callable[[Sequence[Any], Attrs, Shape], Any]] = {
    "reshape": lambda x, _, shape: relax.op.reshape(x[0], relax.ShapeExpr(shape)),
    "transpose": lambda x, a, _: relax.op.permute_dims(x[0], a["axes"]),
    "nn.dense": lambda x, _, __: relax.op.linear(*x),
    "nn.global_avg_pool2d": lambda x, a, _: relax.op.nn.adaptive_avg_pool2d(x[0], 1, a["layout"]),
    "nn.lrn": lambda x, a, _: _lrn(x[0], a),
    "nn.pad": lambda x, a, _: _pad(x[0], a),
    "split": lambda x, a, _: relax.op.split(x[0], a["indices_or_sections"], a["axis"]),
    "strided_slice": lambda x, a, _: _slice(x[0], a),
}
