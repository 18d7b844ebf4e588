"""The scope rules that ship: TensorFlow's batch norm, and channel shuffle."""

import numpy as np
from tvm import relay

from ....rewrites.folds import SPELLED_SHUFFLE, shuffle_of
from ....rewrites.patterns import Call, Found, Producer, matches, number
from ..shuffle import channel_shuffle
from ..walk import op_name
from .kinds import dims
from .rules import Mismatch, Rule, Scope


class _Expressions:
    """Relay's expressions, for the matcher."""

    def producer(self, value: relay.Expr) -> Producer | None:
        name = op_name(value)
        return Producer(name, value.args[:], value) if name else None

    def is_constant(self, value: relay.Expr) -> bool:
        return isinstance(value, relay.Constant)

    def number(self, value: relay.Expr) -> float | None:
        single = self.is_constant(value) and np.prod(value.data.shape) == 1
        return float(value.data.numpy().item()) if single else None

    def is_private(self, value: relay.Expr) -> bool:
        return True  # a scope's check has seen to that


_FLOW = _Expressions()

# x * scale + (beta - mean * scale), where scale = rsqrt(variance + epsilon) * gamma. Each row is
# a child, the name of its value, and its forms, so that a mismatch can name the child.
_BATCH_NORM = [
    ("mul_1", "scaled", [Call("multiply", "x", "scale")]),
    ("add_1", "result", [Call("add", "scaled", "shift")]),
    ("sub", "shift", [Call("subtract", "beta", "product")]),
    ("mul_2", "product", [Call("multiply", "mean", "scale")]),
    ("mul", "scale", [Call("multiply", "gamma", "root")]),
    # ONNX has no Rsqrt.
    ("Rsqrt", "root", [Call("rsqrt", "sum"), Call("divide", number("one"), Call("sqrt", "sum"))]),
    ("add", "sum", [Call("add", "variance", "epsilon")]),
]


def _batch_norm_parts(scope: Scope) -> Found:
    found: Found = dict(zip(("x", "gamma", "beta", "mean", "variance"), scope.inputs))
    found.update(scaled=scope.children["mul_1"][-1], result=scope.outputs[0], one=1.0)
    for child, name, forms in _BATCH_NORM:
        value = found[name]
        wanted = [form.ops[0] for form in forms]
        if op_name(value) not in wanted:
            raise Mismatch(f"{child} is {op_name(value) or 'no operator'}, not {wanted[0]}")
        found = next((m for form in forms for m in matches(form, value, _FLOW, found)), {})
        if not found:
            raise Mismatch(f"{child} is not wired as in a batch norm")
    return found


def _channel_axis(scope: Scope) -> int:
    shape, *statistics = [dims(value.checked_type) for value in scope.inputs]
    padded = [[1] * (len(shape) - len(sizes)) + sizes for sizes in statistics]
    for axis in reversed(range(len(shape))):
        along = [size if at == axis else 1 for at, size in enumerate(shape)]
        if shape[axis] is not None and all(sizes == along for sizes in padded):
            return axis
    raise Mismatch("its gamma, beta, mean and variance are not vectors along one axis of the data")


def _batch_norm(scope: Scope, data: relay.Expr, *statistics: relay.Expr) -> relay.Expr:
    epsilon = _batch_norm_parts(scope)["epsilon"]
    if epsilon not in scope.children["add/y"] or set(dims(epsilon.checked_type)) - {1}:
        raise Mismatch("add/y is not one number that is added to the variance")
    axis = _channel_axis(scope)
    vectors = [
        vector if len(value.checked_type.shape) == 1 else relay.reshape(vector, [-1])
        for vector, value in zip(statistics, scope.inputs[1:])
    ]
    known = _FLOW.number(epsilon)
    if known is None:  # a parameter, whose value is not known yet
        vectors[3] += relay.reshape(epsilon, [1])
    return relay.nn.batch_norm(data, *vectors, axis=axis, epsilon=known or 0.0)[0]


def _channel_shuffle(scope: Scope, data: relay.Expr, *_: relay.Expr) -> relay.Expr:
    for found in matches(SPELLED_SHUFFLE, scope.outputs[0], _FLOW, {"x": scope.inputs[0]}):
        shape, parts = (dims(found[name].checked_type) for name in ("x", "split"))
        if shuffle := shuffle_of(shape, parts, list(map(int, found["swap"].attrs.axes or ()))):
            return channel_shuffle(data, *shuffle)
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
