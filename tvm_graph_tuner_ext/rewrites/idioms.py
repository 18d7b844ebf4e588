"""GELU, softmax and norms, whether they are one op of a TVM's or spelled out."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..graph.graph import Node
from ..graph.ops.composites import CHOICE, GELU, GROUP_NORM, NORM
from .patterns import Call, Leaf, Pattern, matches, number
from .rewriter import Rewriter, Table

# The results of these are tokens or heads, whatever their number of axes.
_NO_IMAGES = ("transpose", "matmul", "take")


def _near(wanted: float) -> Leaf:
    def capture(flow: Rewriter, value: int) -> bool | None:
        return math.isclose(flow.number(value) or 0, wanted, rel_tol=1e-6) or None

    return Leaf("_", capture)  # type: ignore[arg-type]


def _gated(odd: Pattern) -> Iterator[Call]:
    """x (1 + odd) / 2, however it is grouped."""
    half, raised = _near(0.5), Call("add", odd, _near(1))
    yield Call("multiply", "x", Call("add", Call("multiply", odd, half), half))
    yield Call("multiply", "x", Call("multiply", raised, half))
    yield Call("multiply", Call("multiply", "x", raised), half)
    yield Call("multiply", Call("multiply", "x", half), raised)


def _gelu(r: Rewriter, node: Node, x: int, **_: bool) -> int | None:
    return r.make(GELU, x) if r.dtype(x) == "float32" else None


def _tanh_gate(r: Rewriter, node: Node, x: int, inner: int, **_: bool) -> int | None:
    """A sigmoid is the same gate, in fewer steps."""
    if not r.dtype(x) == r.dtype(inner) == "float32":
        return None
    return r.make("multiply", x, r.make("sigmoid", r.make("add", inner, inner)))


def _gelu_tanh(r: Rewriter, node: Node, x: int) -> int | None:
    cubic = r.make("multiply", r.make("multiply", x, x), r.scalar(0.044715, x))
    inner = r.make("multiply", x, r.make("add", cubic, r.scalar(1, x)))
    return _tanh_gate(r, node, x, r.make("multiply", inner, r.scalar((2 / math.pi) ** 0.5, x)))


def _power(r: Rewriter, node: Node, x: int, exponent: float) -> int | None:
    if exponent not in (0.5, 2, 3) or r.dtype(x) != "float32":
        return None
    if exponent == 0.5:
        if not any(matches(_VARIANCE, x, r, {})):  # the power of -inf is inf, and its root NaN
            is_lowest = r.make("less", x, r.scalar(float(np.finfo("float32").min), x))
            x = r.make("where", is_lowest, r.scalar(math.inf, x), x)
        return r.make("sqrt", x, name=node.name)
    square = r.make("multiply", x, x)
    return square if exponent == 2 else r.make("multiply", square, x)


def _choice(r: Rewriter, node: Node, x: int, y: int, yes: int, no: int, test: Node) -> int | None:
    if any(r.dtype(v) != "float32" for v in (x, y, yes, no)) or r.is_constant(test.outputs[0]):
        return None
    sides = (x, y) if test.op.startswith("less") else (y, x)
    return r.make(CHOICE, *sides, yes, no, name=node.name, test=test.op.replace("greater", "less"))


def _axes(r: Rewriter, reduction: Node) -> tuple[int, ...] | None:
    """Those that a reduction takes, if it keeps them."""
    attrs, rank = reduction.attrs, len(r.shape(reduction))
    if not attrs["keepdims"] or attrs["exclude"] or not attrs["axis"]:
        return None
    return tuple(sorted({axis % rank for axis in attrs["axis"]}))


def _softmax(r: Rewriter, node: Node, x: int, top: Node, total: Node) -> int | None:
    """Only with the maximum taken off. Without, the powers may all be 0 or overflow."""
    axes = _axes(r, total)
    if axes is None or len(axes) != 1 or r.dtype(x) != "float32":
        return None
    return r.make("nn.softmax", x, axis=axes[0]) if _axes(r, top) == axes else None


def _normalised(
    r: Rewriter, x: int, axes: Sequence[int] | None, epsilon: float, centred: bool
) -> int | None:
    shape = r.shape(x)
    if not axes or r.dtype(x) != "float32" or 0 in shape:
        return None
    if list(axes) == [1] and len(shape) > 2:  # over the channels of each pixel
        image = r.reshape(x, (*shape[:2], math.prod(shape[2:-1]), shape[-1]))
        pixels = _normalised(
            r, r.make("transpose", image, axes=(0, 2, 3, 1)), [3], epsilon, centred
        )
        assert pixels is not None
        return r.reshape(r.make("transpose", pixels, axes=(0, 3, 1, 2)), shape)
    if list(axes) != list(range(axes[0], len(shape))):
        return None
    image, size = r.unshaped(x), math.prod(shape[axes[0] :])
    sizes, source = r.shape(image), r.producer(image)
    is_image = len(sizes) == 4 and not (source and source.op in _NO_IMAGES)
    if centred and is_image and axes[0] == 2 and sizes[0] == shape[0] and not sizes[1] % shape[1]:
        return r.reshape(r.make(GROUP_NORM, image, groups=shape[1], epsilon=epsilon), shape)
    rows = r.reshape(x, (math.prod(shape) // size, size))
    return r.reshape(r.make(NORM, rows, epsilon=epsilon, centred=centred), shape)


def _norm(
    r: Rewriter, node: Node, x: int, squares: Node, epsilon: float, mean: Node | None = None
) -> int | None:
    axes = _axes(r, squares)
    if mean and _axes(r, mean) != axes:
        return None
    return _normalised(r, x, axes, epsilon, centred=mean is not None)


def _affine(r: Rewriter, node: Node, y: int | None, shaped: Callable[[int], int]) -> int | None:
    """The scale and the shift of one of TVM's norms."""
    for op, flag, operand in zip(("multiply", "add"), ("scale", "center"), node.inputs[1:]):
        if y is not None and node.attrs.get(flag, True):
            y = r.make(op, y, shaped(operand))
    return y


def _whole_norm(r: Rewriter, node: Node) -> int | None:
    """Relay's and Relax's layer_norm and rms_norm."""
    x, rank = node.inputs[0], len(r.shape(node))
    axes = [axis % rank for axis in node.attrs.get("axes") or (node.attrs["axis"],)]
    shape = [size if axis in axes else 1 for axis, size in enumerate(r.shape(x))]
    y = _normalised(r, x, axes, node.attrs["epsilon"], node.op == "nn.layer_norm")
    return _affine(r, node, y, lambda operand: r.reshape(operand, shape[min(axes) :]))


def _channel_norm(r: Rewriter, node: Node) -> int | None:
    """Relay's and Relax's group_norm and instance_norm, with the channels first."""
    x, attrs, shape = node.inputs[0], node.attrs, r.shape(node)
    rank, planes = len(shape), list(range(2, len(shape)))
    axes = sorted(axis % rank for axis in attrs.get("axes", planes))
    if rank < 3 or attrs.get("channel_axis", attrs.get("axis", 0)) % rank != 1 or axes != planes:
        return None
    if r.dtype(x) != "float32" or 0 in shape:
        return None
    image = r.reshape(x, (*shape[:2], math.prod(shape[2:-1]), shape[-1]))
    y = r.make(
        GROUP_NORM, image, groups=attrs.get("num_groups", shape[1]), epsilon=attrs["epsilon"]
    )
    return _affine(r, node, r.reshape(y, shape), lambda operand: r.along(operand, 1, rank))


def _divided(numerator: Pattern, squares: Call) -> Iterator[Call]:
    """By the root of `squares` plus epsilon."""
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
    (Call("divide", _near(1), Call("sqrt", "x")), lambda r, node, x, _: r.make("rsqrt", x)),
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
