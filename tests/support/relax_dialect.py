"""Relay's spelling for Relax ops, so that one set of test graphs serves both TVMs."""

from types import SimpleNamespace

import tvm
from tvm import relax
from tvm.relax import op

Tuple = relax.Tuple
TupleGetItem = relax.TupleGetItem
If = relax.If
const = relax.const
add = op.add
subtract = op.subtract
multiply = op.multiply
maximum = op.maximum
greater = op.greater
sigmoid = op.sigmoid
tanh = op.tanh
clip = op.clip
right_shift = op.right_shift
cast = op.astype
reshape = op.reshape
transpose = op.permute_dims
concatenate = op.concat


def var(name, shape, dtype="float32"):
    return relax.Var(name, relax.TensorType(shape, dtype))


def Function(params, body):
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(body))
    return builder.get()["main"]


def ScopeBuilder():
    """Every Relax value is bound to a name anyway."""
    results = []
    return SimpleNamespace(let=lambda _, value: value, ret=results.append, get=results.pop)


def _type_of(expr):
    return Function(relax.analysis.free_vars(expr), expr).ret_ty


def _reduction(reduce):
    def reduction(x, axes, keepdims, exclude):
        others = [axis for axis in range(4) if axis not in axes and axis - 4 not in axes]
        return reduce(x, others if exclude else axes, keepdims)

    return reduction


mean, max, sum = map(_reduction, (op.mean, op.max, op.sum))


def expand_dims(x, axis, count):
    return op.expand_dims(x, list(range(axis, axis + count)))


def split(x, cuts, axis):
    return [x] if cuts == 1 else op.split(x, cuts, axis)


def strided_slice(x, begin, end, strides, axes):
    return op.strided_slice(x, axes, begin, end, strides)


def layout_transform(x, src, dst):
    order = [src.index(axis) for axis in dst]
    call = op.layout_transform(
        var("x", (1,) * 4), tvm.tirx.IndexMap.from_func(lambda *i: [i[a] for a in order], 4)
    )
    return relax.Call(call.op, [x], call.attrs)  # the op's own function needs a typed operand


def _upsampling(x, high, wide):
    *_, h, w = map(int, _type_of(x).shape)
    return op.image.resize2d(x, (h * high, w * wide), method="nearest_neighbor")


def _conv(conv):
    return lambda *args, channels=None, kernel_size=None, **attrs: conv(*args, **attrs)


def _lrn(x, size, alpha):
    """As the ONNX importer writes it."""
    window = dict(padding=(size // 2, 0, 0) * 2, count_include_pad=True)
    squares = op.nn.avg_pool3d(op.expand_dims(x * x, 1), (size, 1, 1), **window)
    return x / op.power(op.squeeze(squares, 1) * const(alpha) + const(2.0), const(0.75))


nn = SimpleNamespace(
    relu=op.nn.relu,
    leaky_relu=op.nn.leakyrelu,
    prelu=op.nn.prelu,
    softmax=op.nn.softmax,
    max_pool2d=op.nn.max_pool2d,
    avg_pool2d=op.nn.avg_pool2d,
    batch_flatten=op.nn.batch_flatten,
    dense=op.linear,
    conv2d=_conv(op.nn.conv2d),
    conv2d_transpose=_conv(op.nn.conv2d_transpose),
    lrn=_lrn,
    upsampling=_upsampling,
    global_avg_pool2d=lambda x: op.nn.adaptive_avg_pool2d(x, 1),
    batch_norm=lambda *args: op.nn.batch_norm(*args, axis=1, training=False),
    bias_add=lambda x, bias, _: x + op.reshape(bias, (1, -1, 1, 1)),
    pad=lambda x, widths, fill: op.nn.pad(x, [n for pair in widths for n in pair], pad_value=fill),
)
analysis = relax.analysis
transform = SimpleNamespace(InferType=relax.transform.ConvertToDataflow, InferTypeLocal=_type_of)
