"""The scope rules that ship: TensorFlow's batch norm, and channel shuffle."""

import numpy as np
from tvm import relay

from ....core.layouts import PLAIN
from .kinds import dims
from .rules import Mismatch, Rule, Scope
from .shuffle import channel_shuffle
from .walk import op_name


def _args(node: relay.Expr, op: str, what: str) -> list[relay.Expr]:
    if op_name(node) != op:
        raise Mismatch(f"{what} is {op_name(node) or 'no operator'}, not {op}")
    return node.args[:]


def _other(node: relay.Expr, op: str, operand: relay.Expr, what: str) -> relay.Expr:
    """What the commutative `op` at `node` combines with `operand`."""
    first, second = _args(node, op, what)
    if operand not in (first, second):
        raise Mismatch(f"{what} is not wired as in a batch norm")
    return second if first == operand else first


def _number(node: relay.Expr) -> float | None:
    if isinstance(node, relay.Constant) and np.prod(node.data.shape) == 1:
        return float(node.data.numpy().item())
    return None


def _under_rsqrt(node: relay.Expr) -> relay.Expr:
    if op_name(node) == "divide" and _number(node.args[0]) == 1:  # ONNX has no Rsqrt
        return _args(node.args[1], "sqrt", "Rsqrt")[0]
    return _args(node, "rsqrt", "Rsqrt")[0]


def _channel_axis(scope: Scope) -> int:
    shape, *statistics = [dims(value.checked_type) for value in scope.inputs]
    padded = [[1] * (len(shape) - len(sizes)) + sizes for sizes in statistics]
    for axis in reversed(range(len(shape))):
        along = [size if at == axis else 1 for at, size in enumerate(shape)]
        if shape[axis] is not None and all(sizes == along for sizes in padded):
            return axis
    raise Mismatch("its gamma, beta, mean and variance are not vectors along one axis of the data")


def _batch_norm(scope: Scope, data: relay.Expr, *statistics: relay.Expr) -> relay.Expr:
    """x * scale + (beta - mean * scale), where scale = rsqrt(variance + epsilon) * gamma."""
    x, gamma, beta, mean, variance = scope.inputs
    scaled = scope.children["mul_1"][-1]
    scale = _other(scaled, "multiply", x, "mul_1")
    minuend, product = _args(_other(scope.outputs[0], "add", scaled, "add_1"), "subtract", "sub")
    if minuend != beta or _other(product, "multiply", mean, "mul_2") != scale:
        raise Mismatch("sub is not beta - mean * mul")
    root = _other(scale, "multiply", gamma, "mul")
    epsilon = _other(_under_rsqrt(root), "add", variance, "add")
    if epsilon not in scope.children["add/y"] or set(dims(epsilon.checked_type)) - {1}:
        raise Mismatch("add/y is not one number that is added to the variance")
    axis = _channel_axis(scope)
    vectors = [
        vector if len(value.checked_type.shape) == 1 else relay.reshape(vector, [-1])
        for vector, value in zip(statistics, scope.inputs[1:])
    ]
    number = _number(epsilon)
    if number is None:  # a parameter, whose value is not known yet
        vectors[3] += relay.reshape(epsilon, [1])
    return relay.nn.batch_norm(data, *vectors, axis=axis, epsilon=number or 0.0)[0]


def _channel_shuffle(scope: Scope, data: relay.Expr, *_: relay.Expr) -> relay.Expr:
    swapped = _args(scope.outputs[0], "reshape", "its last node")[0]
    split = _args(swapped, "transpose", "its middle node")[0]
    source = _args(split, "reshape", "its first node")[0]
    shape, parts = dims(source.checked_type), dims(split.checked_type)
    axes = [int(axis) % len(parts) for axis in swapped.attrs.axes or ()]
    if source == scope.inputs[0] and len(shape) == 4 and len(parts) == 5 and None not in parts:
        for layout, at in ((PLAIN, 1), ("NHWC", 3)):
            swap = [*range(at), at + 1, at, *range(at + 2, 5)]
            if axes == swap and (parts[:at], parts[at + 2 :]) == (shape[:at], shape[at + 1 :]):
                return channel_shuffle(data, parts[at] or 1, layout)
    raise Mismatch("it does not split the channels in two axes and swap those")


BATCH_NORM = Rule(
    "batchnorm",
    aliases=("bn", "bn/batchnorm"),
    label="batch norm",
    counts=(8, 9),  # the two halves of Rsqrt may have unrelated names
    required=("add/y", "add", "Rsqrt", "mul", "mul_1", "mul_2", "sub", "add_1"),
    inputs={("mul_1", 0): 0, ("mul", 1): 1, ("sub", 0): 2, ("mul_2", 0): 3, ("add", 0): 4},
    outputs={("add_1", 0): 0},
    op=_batch_norm,
)
CHANNEL_SHUFFLE = Rule(
    "channel_shuffle",
    aliases=("ChannelShuffle", "shuffle"),
    label="channel shuffle",
    counts=(3,),
    op=_channel_shuffle,
)
