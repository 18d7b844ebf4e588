"""GELU, softmax and norms, whether they are one op of a TVM's or spelled out."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..graph.builder import Tensor, where
from ..graph.ops.composites import CHOICE, GELU, GROUP_NORM, NORM
from .patterns import Call, Leaf, Pattern, matches, number
from .rewriter import Operation, Rewriter, Table

# The results of these are tokens or heads, whatever their number of axes.
_NO_IMAGES = ("transpose", "matmul", "take")


def _near(wanted: float) -> Leaf:
    def capture(flow: Rewriter, value: Tensor) -> bool | None:
        return math.isclose(flow.number(value) or 0, wanted, rel_tol=1e-6) or None

    return Leaf("_", capture)  # type: ignore[arg-type]


def _gated(odd: Pattern) -> Iterator[Call]:
    """x (1 + odd) / 2, however it is grouped."""
    half = _near(0.5)
    raised = Call("add", odd, _near(1))
    yield Call("multiply", "x", Call("add", Call("multiply", odd, half), half))
    yield Call("multiply", "x", Call("multiply", raised, half))
    yield Call("multiply", Call("multiply", "x", raised), half)
    yield Call("multiply", Call("multiply", "x", half), raised)


def _gelu(r: Rewriter, node: Operation, x: Tensor, **_: bool) -> Tensor | None:
    return x.apply(GELU) if x.dtype == "float32" else None


def _tanh_gate(r: Rewriter, node: Operation, x: Tensor, inner: Tensor, **_: bool) -> Tensor | None:
    """A sigmoid is the same gate, in fewer steps."""
    if not x.dtype == inner.dtype == "float32":
        return None
    return x * (inner + inner).apply("sigmoid")


def _gelu_tanh(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    return _tanh_gate(r, node, x, x * (x * x * 0.044715 + 1) * (2 / math.pi) ** 0.5)


def _power(r: Rewriter, node: Operation, x: Tensor, exponent: float) -> Tensor | None:
    if exponent not in (0.5, 2, 3) or x.dtype != "float32":
        return None
    if exponent != 0.5:
        return x * x if exponent == 2 else x * x * x
    if not any(matches(_VARIANCE, x, r, {})):  # the power of -inf is inf, and its root NaN
        x = where(x < float(np.finfo("float32").min), math.inf, x)
    return x.apply("sqrt", name=node.name)


def _choice(
    r: Rewriter, node: Operation, x: Tensor, y: Tensor, yes: Tensor, no: Tensor, test: Operation
) -> Tensor | None:
    if any(each.dtype != "float32" for each in (x, y, yes, no)) or test.result.is_constant:
        return None
    lesser, greater = (x, y) if test.op.startswith("less") else (y, x)
    comparison = test.op.replace("greater", "less")
    return lesser.apply(CHOICE, greater, yes, no, name=node.name, test=comparison)


def _axes(reduction: Operation) -> tuple[int, ...] | None:
    """The axes that a reduction takes, if it keeps them."""
    attrs = reduction.attrs
    if not attrs["keepdims"] or attrs["exclude"] or not attrs["axis"]:
        return None
    return tuple(sorted({axis % len(reduction.shape) for axis in attrs["axis"]}))


def _softmax(
    r: Rewriter, node: Operation, x: Tensor, top: Operation, total: Operation
) -> Tensor | None:
    """It must have the maximum taken off. Otherwise the powers may all be 0, or overflow."""
    axes = _axes(total)
    if axes is None or len(axes) != 1 or x.dtype != "float32":
        return None
    return x.apply("nn.softmax", axis=axes[0]) if _axes(top) == axes else None


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1])


def _normalised(
    r: Rewriter, x: Tensor, axes: Sequence[int] | None, epsilon: float, centred: bool
) -> Tensor | None:
    shape = x.shape
    if not axes or x.dtype != "float32" or not x.size:
        return None
    if list(axes) == [1] and x.rank > 2:  # over the channels of each pixel
        pixels = _normalised(r, _as_image(x).transpose(0, 2, 3, 1), [3], epsilon, centred)
        assert pixels is not None
        return pixels.transpose(0, 3, 1, 2).reshape(*shape)
    if list(axes) != list(range(axes[0], x.rank)):
        return None
    image = r.unshaped(x)
    source = r.source(image)
    is_image = image.rank == 4 and not (source and source.op in _NO_IMAGES)
    is_over_groups = is_image and image.shape[0] == shape[0] and axes[0] == 2
    if centred and is_over_groups and image.shape[1] % shape[1] == 0:
        return image.apply(GROUP_NORM, groups=shape[1], epsilon=epsilon).reshape(*shape)
    rows = x.reshape(-1, math.prod(shape[axes[0] :]))
    return rows.apply(NORM, epsilon=epsilon, centred=centred).reshape(*shape)


def _norm(
    r: Rewriter,
    node: Operation,
    x: Tensor,
    squares: Operation,
    epsilon: float,
    mean: Operation | None = None,
) -> Tensor | None:
    axes = _axes(squares)
    if mean and _axes(mean) != axes:
        return None
    return _normalised(r, x, axes, epsilon, centred=mean is not None)


def _affine(node: Operation, y: Tensor | None, shaped: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Apply the scale and the shift of one of TVM's norms."""
    for op, flag, operand in zip(("multiply", "add"), ("scale", "center"), node.inputs[1:]):
        if y is not None and node.attrs.get(flag, True):
            y = y.apply(op, shaped(operand))
    return y


def _whole_norm(r: Rewriter, node: Operation) -> Tensor | None:
    """Relay's and Relax's layer_norm and rms_norm."""
    x = node.inputs[0]
    axes = [axis % x.rank for axis in node.attrs.get("axes") or (node.attrs["axis"],)]
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    y = _normalised(r, x, axes, node.attrs["epsilon"], node.op == "nn.layer_norm")
    return _affine(node, y, lambda operand: operand.reshape(*shape[min(axes) :]))


def _channel_norm(r: Rewriter, node: Operation) -> Tensor | None:
    """Relay's and Relax's group_norm and instance_norm, with the channels first."""
    x = node.inputs[0]
    attrs = node.attrs
    if x.rank < 3 or x.dtype != "float32" or not x.size:
        return None
    planes = list(range(2, x.rank))
    axes = sorted(axis % x.rank for axis in attrs.get("axes", planes))
    if attrs.get("channel_axis", attrs.get("axis", 0)) % x.rank != 1 or axes != planes:
        return None
    groups = attrs.get("num_groups", x.shape[1])
    y = _as_image(x).apply(GROUP_NORM, groups=groups, epsilon=attrs["epsilon"])
    return _affine(node, y.reshape(*x.shape), lambda operand: operand.along(1, x.rank))


def _divided(numerator: Pattern, squares: Call) -> Iterator[Call]:
    """The forms of a division by the root of `squares` plus epsilon."""
    total = Call("add", squares, number("epsilon"))
    yield Call("multiply", numerator, Call("rsqrt", total))
    yield Call("divide", numerator, Call("sqrt", total))


def _mean_square(of: Pattern) -> Call:
    return Call("mean", Call("multiply", of, of), name="squares")


_MEAN = Call("mean", "x", name="mean")
_CENTRED = Call("subtract", "x", _MEAN)
_NORMS = [
    *_divided(_CENTRED, _mean_square(_CENTRED)),
    *_divided("x", _mean_square("x")),
]
_VARIANCE = Call("add", _mean_square("x"), number("epsilon"))
_ERFS = [Call("multiply", "x", _near(0.5**0.5)), Call("divide", "x", _near(2**0.5))]
_EXP = Call("exp", Call("subtract", "x", Call("max", "x", name="top")))

TABLE: Table = [
    (Call("power", "x", number("exponent")), _power),
    (Call("divide", _near(1), Call("sqrt", "x")), lambda r, node, x, _: x.apply("rsqrt")),
    *((form, _gelu) for scaled in _ERFS for form in _gated(Call("erf", scaled))),
    *((form, _tanh_gate) for form in _gated(Call("tanh", "inner"))),
    (Call("nn.gelu_tanh", "x"), _gelu_tanh),
    (Call("divide", _EXP, Call("sum", _EXP, name="total")), _softmax),
    *((form, _norm) for form in _NORMS),
    (Call("nn.layer_norm nn.rms_norm"), _whole_norm),
    (Call("nn.group_norm nn.instance_norm"), _channel_norm),
]
# These wait until an attention has taken its masks.
_TEST = Call("less less_equal greater greater_equal", "x", "y", name="test", private=True)
CHOICES: Table = [(Call("where", _TEST, "yes", "no"), _choice)]
