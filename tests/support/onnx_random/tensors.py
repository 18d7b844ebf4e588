"""Recipes for arithmetic, for ops that move elements, and for control flow."""

import math

import numpy as np
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

from .net import MICROSOFT, recipe

INTEGERS = ["int32", "int64"]


@recipe("Abs Asinh Atan Cos Cosh Erf Exp Expm1 Identity Neg Relu Sigmoid Sin Sinh Tanh Size")
@recipe("Softplus Softsign Mish HardSwish")
def smooth(n):
    n.node(n.data(n.shape(0)))


@recipe("Acos Asin Atanh Log Log1p Sqrt Reciprocal Tan Acosh")
def within_a_domain(n):
    n.node(n.fresh(n.shape(), "float32", *((1.1, 3) if n.op == "Acosh" else (0.05, 0.95))))


@recipe("Ceil Floor Round Sign")
def stepped(n):
    n.node(n.given(n.array(n.shape(), "int32", -9, 9).astype("float32") / 2))


@recipe("IsNaN IsInf")
def special_values(n):
    x = n.given(n.rng.choice([np.nan, np.inf, -np.inf, 1.5], n.shape(2)).astype("float32"))
    n.node(x, detect_negative=n.pick(0, 1), detect_positive=n.pick(0, 1))


@recipe("Celu Elu HardSigmoid LeakyRelu Selu Swish Gelu")
def activation(n):
    alpha, beta, gamma = (n.pick(None, 0.3, 1.4) for _ in range(3))
    n.node(n.data(n.shape()), alpha=alpha, beta=beta, gamma=gamma, approximate=n.pick(None, "tanh"))


@recipe("Shrink ThresholdedRelu")
def threshold(n):
    n.node(n.fresh(n.shape()), alpha=n.pick(None, 0.3), bias=n.pick(None, 0.2), lambd=0.7)


@recipe("Gelu QuickGelu BiasGelu FastGelu", MICROSOFT)
def fused_gelu(n):
    shape = n.shape()
    n.node(n.data(shape), *[n.weight(shape[-1:])] * (n.op in ("BiasGelu", "FastGelu")))


def operands(n, *kind, count=2):
    shape = n.shape(0)
    first = n.fresh(shape, *kind) if kind else n.data(shape)
    others = [n.either(n.broadcastable(shape), *kind) for _ in range(count - 1)]
    return n.random.sample([first, *others], count)


@recipe("Add Sub Mul")
def arithmetic(n):
    n.node(*operands(n, *n.pick((), (), ("int64", -9, 9), ("uint8", 0, 9))))


@recipe("Sum Mean Max Min")
def of_several(n):
    n.node(*operands(n, count=n.number(1, 3)))


@recipe("Div Mod")
def division(n):
    dtype = n.pick("float32", *INTEGERS)
    shape = n.shape()
    divisor = n.array(n.broadcastable(shape), dtype, 1, 5) * n.pick(1, -1)
    divisor = n.pick(n.given, n.const)(np.asarray(divisor, dtype))
    n.node(n.fresh(shape, dtype, -20, 20), divisor, fmod=n.pick(0, 1))


@recipe("Pow")
def power(n):
    shape = n.shape()
    exponent = n.pick(
        n.const(n.pick(2.0, 3.0, 0.5, -1.5)), n.either(shape), n.fresh(shape, "int64")
    )
    n.node(n.fresh(shape, "float32", 0.2, 2), exponent)


@recipe("PRelu")
def prelu(n):
    shape = n.shape()
    n.node(n.data(shape), n.either(n.broadcastable(shape)))


@recipe("Equal Less LessOrEqual Greater GreaterOrEqual")
def comparison(n):
    n.node(*operands(n, n.pick("float32", *INTEGERS)))


@recipe("And Or Xor Not")
def logic(n):
    n.node(*operands(n, "bool", count=1 + (n.op != "Not")))


@recipe("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot")
def bits(n):
    n.node(*operands(n, n.pick("uint8", "int16", "int32"), -90, 90, count=1 + ("Not" not in n.op)))


@recipe("BitShift")
def shift(n):
    n.node(*operands(n, n.pick("uint8", "uint32"), 0, 7), direction=n.pick("LEFT", "RIGHT"))


@recipe("Where")
def where(n):
    shape = n.shape()
    n.node(
        n.either(n.broadcastable(shape), "bool"), n.data(shape), n.either(n.broadcastable(shape))
    )


@recipe("Clip")
def clip(n):
    n.node(n.data(n.shape()), min=n.pick(None, -0.5, 0.9), max=n.pick(None, 0.7))


@recipe("Cast CastLike")
def cast(n):
    old, new = (n.pick("float32", "float16", "float64", "int64", "uint8", "bool") for _ in "ab")
    like = [n.weight([1], new)] * (n.op == "CastLike")
    n.node(n.fresh(n.shape(), old, 0, 9), *like, to=helper.np_dtype_to_tensor_dtype(np.dtype(new)))


@recipe("Dropout")
def dropout(n):
    n.node(n.data(n.shape()), ratio=n.pick(None, 0.3), outputs=n.number(1, 1 + (n.opset > 11)))


@recipe("Constant")
def constant(n):
    forms = [{"value": numpy_helper.from_array(n.array(n.shape()))}, {"value_floats": [0.5, 2.0]}]
    n.node(**n.pick(*forms, {"value_int": 3}, {"value_ints": [1, 2]}, {"value_float": 0.25}))


@recipe("ConstantOfShape")
def filled(n):
    value = n.pick(None, numpy_helper.from_array(n.array([1], n.pick("int32", "float32"))))
    n.node(n.const(n.shape(0), "int64"), value=value)


@recipe("Range")
def numbers(n):
    n.node(*map(n.const, n.pick((1, 9, 2), (5, -3, -3), (0.5, 2.0, 0.25))))


@recipe("EyeLike")
def eye(n):
    n.node(n.data(n.shape(2, 2)), k=n.number(-2, 2), dtype=n.pick(None, TensorProto.INT64))


@recipe("Shape")
def shape_of(n):
    n.node(n.data(n.shape()), start=n.pick(None, 1, -2), end=n.pick(None, -1, 9))


@recipe("Reshape")
def reshape(n):
    shape = n.shape(2)
    n.node(n.data(shape), n.const(n.pick([0, -1], [-1], shape[::-1], [1, -1, shape[0]])))


@recipe("Flatten")
def flatten(n):
    n.node(n.data(shape := n.shape()), axis=n.pick(None, len(shape), n.axis(len(shape))))


@recipe("Squeeze")
def squeeze(n):
    n.node(n.data([2, 1, *n.shape(0, 2), 1]), axes=n.pick(None, [1]))


@recipe("Unsqueeze")
def unsqueeze(n):
    n.node(n.data(shape := n.shape(0, 3)), axes=n.axes(len(shape) + 2, 2))


@recipe("Transpose")
def transpose(n):
    rank = len(shape := n.shape(1, 5))
    n.node(n.data(shape), perm=n.pick(None, *[n.random.sample(range(rank), rank)] * 3))


@recipe("Expand")
def expand(n):
    shape = n.shape()
    n.node(n.data(n.broadcastable(shape)), n.const([n.pick(1, size, size) for size in shape]))


@recipe("Tile")
def tile(n):
    n.node(n.data(shape := n.shape()), n.const(n.numbers(len(shape), 1, 3)))


@recipe("Concat")
def concat(n):
    axis = n.axis(len(shape := n.shape()))
    parts = [n.data(shape)]
    for _ in range(n.number(0, 2)):
        shape[axis] = n.number(0, 3)
        parts.append(n.either(shape))
    n.node(*parts, axis=axis)


@recipe("Split")
def split(n):
    axis = n.axis(len(shape := n.shape()))
    sizes = n.numbers(n.number(2, 3), 0, 4)
    shape[axis] = sum(sizes) + 1
    sizes[0] += 1
    form = n.pick({"split": sizes}, {"num_outputs": len(sizes)})
    n.node(n.data(shape), axis=axis, outputs=len(sizes), **form)


@recipe("Slice")
def cut(n):
    axes = n.axes(len(shape := n.shape()))
    steps = [n.pick(1, 1, 2, -1, -2) if n.opset > 9 else 1 for _ in axes]
    starts = [n.pick(0, 1, -2, -9) if step > 0 else n.pick(-1, 2, 9) for step in steps]
    ends = [n.pick(2**62, 3, -1) if step > 0 else n.pick(-(2**62), 0) for step in steps]
    n.node(n.data(shape), starts=starts, ends=ends, axes=axes, steps=steps)


@recipe("Pad")
def pad(n):
    shape = [size + 2 for size in n.shape()]
    mode = n.pick("constant", "reflect", "edge", "wrap")
    axes = n.pick(None, n.axes(len(shape))) if n.opset > 17 else None
    pads = n.numbers(2 * len(axes or shape), -(mode == "constant"), 2)
    fill = n.pick(None, 0.5, n.fresh([]))
    mode = "edge" if mode == "wrap" and n.opset < 19 else mode
    n.node(n.data(shape), pads=pads, value=0.5, constant_value=fill, axes=axes, mode=mode)


@recipe("DepthToSpace SpaceToDepth")
def blocks(n):
    size = n.pick(2, 3)
    shape = [n.pick(1, 2), size * size * n.pick(1, 2), size * n.pick(1, 2), size * 2]
    n.node(n.data(shape), blocksize=size, mode=n.pick("DCR", "CRD"))


@recipe("Trilu")
def triangle(n):
    n.node(n.data(n.shape(2)), k=n.pick(None, n.either([], "int64")), upper=n.pick(0, 1))


def indices(n, shape, size):
    return n.either(shape, n.pick(*INTEGERS), -size * (n.opset > 10), size - 1)


@recipe("Gather")
def gather(n):
    axis = n.axis(len(shape := n.shape(1, 3)))
    n.node(n.data(shape), indices(n, n.shape(0, 2), shape[axis]), axis=axis)


@recipe("GatherElements")
def gather_elements(n):
    axis = n.axis(len(shape := n.shape()))
    n.node(n.data(shape), indices(n, [n.number(1, size) for size in shape], shape[axis]), axis=axis)


@recipe("GatherND")
def gather_nd(n):
    shape = n.shape(2)
    batch = n.pick(0, int(n.opset > 11))
    sizes = np.array(shape[batch : n.number(batch + 1, len(shape))])
    places = n.rng.integers(-sizes, sizes, (*shape[:batch], *n.shape(1, 2), len(sizes)))
    n.node(n.data(shape), n.pick(n.given, n.const)(places), batch_dims=batch)


def reduction_of_updates(n):
    return n.pick("none", "add", "mul", *["max", "min"] * (n.opset > 17))


@recipe("Scatter ScatterElements")
def scatter_elements(n):
    axis = n.axis(len(shape := n.shape()))
    order = n.rng.random(shape).argsort(axis)  # so that no two updates meet
    places = order[tuple(slice(n.number(1, size)) for size in shape)]
    inputs = n.data(shape), n.pick(n.given, n.const)(places.copy()), n.data(places.shape)
    n.node(*inputs, axis=axis, reduction=reduction_of_updates(n))


@recipe("ScatterND")
def scatter_nd(n):
    depth = n.number(1, len(shape := n.shape()))
    rows = n.rng.permutation(math.prod(shape[:depth]))[:3]
    places = np.stack(np.unravel_index(rows, shape[:depth]), -1) - n.pick(
        0, np.array(shape[:depth])
    )
    inputs = n.data(shape), n.pick(n.given, n.const)(places), n.data([len(rows), *shape[depth:]])
    n.node(*inputs, reduction=reduction_of_updates(n))


@recipe("TensorScatter")
def update_cache(n):
    mode = n.pick("linear", "circular")
    starts = n.either([2], "int64", 0, 3 if mode == "linear" else 8)
    n.node(n.data([2, 2, 5, 3]), n.data([2, 2, 2, 3]), starts, mode=mode)


@recipe("OneHot")
def one_hot(n):
    shape = n.shape(1, 3)
    places = n.fresh(shape, "int64", -4 * (n.opset > 10), 4)
    n.node(places, n.const(4), n.either([2]), axis=n.number(-1, len(shape)))


@recipe("ReverseSequence")
def reverse(n):
    shape = n.shape(2)
    batch = n.pick(0, 1)
    lengths = n.either([shape[batch]], "int64", 1, shape[1 - batch])
    n.node(n.data(shape), lengths, batch_axis=batch, time_axis=1 - batch)


@recipe("TopK")
def top_k(n):
    axis = n.axis(len(shape := n.shape()))
    count = n.number(1, shape[axis])
    x = n.fresh(shape, n.pick("float32", "int64"))
    n.node(x, k=count, K=[count], axis=axis, largest=n.pick(0, 1), outputs=2)


@recipe("ArgMax ArgMin")
def position(n):
    shape = n.shape()
    last = n.pick(0, 1)
    x = n.fresh(shape, n.pick("float32", "int32"))
    n.node(x, axis=n.axis(len(shape)), keepdims=n.pick(0, 1), select_last_index=last)


@recipe("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceSumSquare ReduceL1 ReduceL2")
@recipe("ReduceLogSum ReduceLogSumExp")
def reduction(n):
    shape = n.shape()
    x = (
        n.fresh(shape, "float32", 0.5, 1.5)
        if n.op in ("ReduceLogSum", "ReduceProd")
        else n.data(shape)
    )
    axes = n.pick(None, n.axes(len(shape)), n.axes(len(shape)))
    n.node(x, axes=axes, keepdims=n.pick(0, 1), noop_with_empty_axes=n.pick(0, 0, 1))


@recipe("CumSum CumProd")
def running(n):
    axis = n.const(n.axis(len(shape := n.shape())))
    n.node(n.data(shape), axis, exclusive=n.pick(0, 1), reverse=n.pick(0, 1))


def graph(text):
    return onnx.parser.parse_graph(text)


@recipe("If")
def branch(n):
    x = n.data([2, 3])
    sides = [graph(f"{op} () => (float[2, 3] y) {{ y = {op} ({x}) }}") for op in ("Neg", "Tanh")]
    n.node(n.either([], "bool"), then_branch=sides[0], else_branch=sides[1])


@recipe("Loop")
def loop(n):
    body = graph(f"""
        body (int64 i, bool going, float[3] old) => (bool on, float[3] new, float[3] each) {{
            on = Identity (going)  new = Add (old, {n.data([3])})  each = Tanh (new) }}""")
    n.node(n.const(n.number(1, 3)), n.const(True), n.data([3]), body=body, outputs=2)


@recipe("Scan")
def scan(n):
    body = graph("""body (float[3] old, float[3] x) => (float[3] new, float[3] each) {
        new = Add (old, x)  each = Tanh (new) }""")
    if n.opset == 8:
        return n.node(
            "", n.data([2, 3]), n.data([2, 4, 3]), body=body, num_scan_inputs=1, outputs=2
        )
    ways = {
        f"scan_{side}_{what}": [n.pick(0, 1)]
        for side in ("input", "output")
        for what in ("axes", "directions")
    }
    n.node(n.data([3]), n.data([3, 3]), body=body, num_scan_inputs=1, outputs=2, **ways)


@recipe("SequenceEmpty SequenceConstruct SequenceInsert SequenceErase SequenceAt SequenceLength")
@recipe("SplitToSequence ConcatFromSequence SequenceMap")
def sequence(n):
    items = n.add("SequenceConstruct", *(n.data([2, 3]) for _ in range(3)))
    place = n.number(-3, 2)
    if n.op == "SequenceEmpty":
        items = n.add("SequenceInsert", n.node(), n.data([2, 3]))
    elif n.op == "SplitToSequence":
        items = n.node(n.data([2, 4]), axis=1, keepdims=n.pick(0, 1), split=n.pick(None, 2, [2, 2]))
    elif n.op == "SequenceMap":
        items = n.node(items, body=graph("body (float[2, 3] x) => (float[2, 3] y) { y = Neg (x) }"))
    elif n.op in ("SequenceInsert", "SequenceErase"):
        added = [n.data([2, 3])] * (n.op == "SequenceInsert")
        items = n.node(items, *added, position=n.pick(None, place))
    elif n.op in ("SequenceAt", "SequenceLength"):
        n.node(items, position=place)
    n.add("ConcatFromSequence", items, axis=n.pick(0, -1), new_axis=n.pick(0, 1))


@recipe("Optional OptionalGetElement OptionalHasElement")
def optional(n):
    """Within a branch, as an optional value cannot be handed from one run to the next."""
    last = "OptionalGetElement" if n.op == "Optional" else n.op
    result = "bool" if "Has" in last else "float[3]"
    side = graph(
        f"side () => ({result} y) {{ maybe = Optional ({n.data([3])})  y = {last} (maybe) }}"
    )
    n.add("If", n.const(True), then_branch=side, else_branch=side)
