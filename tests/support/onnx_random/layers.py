"""Recipes for the layers of networks."""

import math

import numpy as np

from .net import MICROSOFT, recipe


def image(n, count=None, channels=None):
    return [
        n.pick(1, 1, 2),
        channels or n.pick(1, 3, 8),
        *n.numbers(count or n.pick(1, 2, 2, 3), 5, 8),
    ]


def window(n, count, dilates=True):
    kernel = n.numbers(count, 1, 3)
    attrs = dict(kernel_shape=kernel, strides=n.pick(None, n.numbers(count, 1, 3)))
    if n.pick(0, 0, 1):
        return attrs | dict(auto_pad=n.pick("SAME_UPPER", "SAME_LOWER", "VALID"))
    dilations = n.pick(None, n.numbers(count, 1, 2)) if dilates else None
    return attrs | dict(pads=[n.number(0, taps - 1) for taps in kernel * 2], dilations=dilations)


def conv_shapes(n):
    groups = n.pick(1, 1, 2, 4)
    shape = image(n, channels=groups * n.pick(1, 2, 4))
    attrs = window(n, len(shape) - 2) | dict(group=groups)
    return shape, [groups * n.pick(1, 2, 8), shape[1] // groups, *attrs["kernel_shape"]], attrs


@recipe("Conv")
def conv(n):
    shape, weight, attrs = conv_shapes(n)
    filters = n.pick(n.weight, n.weight, n.fresh)(weight, "float32", -0.4, 0.4)
    n.node(n.data(shape), filters, B=n.pick(None, n.either(weight[:1])), **attrs)


@recipe("ConvTranspose")
def transposed_conv(n):
    shape, (outputs, _, *kernel), attrs = conv_shapes(n)
    strides = attrs["strides"] or [1] * len(kernel)
    # Whether an infinite weight meets the zeros between the strides is left open.
    values = n.array([shape[1], outputs // attrs["group"], *kernel], "float32", -0.4, 0.4)
    weight = n.pick(n.given, n.const)(values)
    attrs["output_padding"] = n.pick(None, [n.number(0, stride - 1) for stride in strides])
    if "pads" in attrs and n.pick(0, 0, 1):
        attrs["output_shape"] = [size * s - n.pick(0, 1, 2) for size, s in zip(shape[2:], strides)]
    n.node(n.data(shape), weight, B=n.pick(None, n.weight([outputs])), **attrs)


@recipe("DeformConv")
def deformable_conv(n):
    groups = n.pick(1, 2)
    parts = n.pick(1, 2)
    kernel = n.numbers(2, 1, 3)
    pads = n.numbers(4, 0, 1)
    strides = n.numbers(2, 1, 2)
    plane = [(6 + pads[i] + pads[i + 2] - kernel[i]) // strides[i] + 1 for i in (0, 1)]
    taps = parts * math.prod(kernel)
    inputs = (
        n.data([2, 4, 6, 6]),
        n.weight([6, 4 // groups, *kernel]),
        n.fresh([2, 2 * taps, *plane]),
    )
    extras = dict(B=n.pick(None, n.weight([6])), mask=n.pick(None, n.fresh([2, taps, *plane])))
    n.node(*inputs, group=groups, offset_group=parts, pads=pads, strides=strides, **extras)


@recipe("Col2Im")
def columns_to_image(n):
    block = n.numbers(2, 1, 3)
    pads = n.numbers(4, 0, 1)
    strides = n.numbers(2, 1, 2)
    count = math.prod((6 + pads[i] + pads[i + 2] - block[i]) // strides[i] + 1 for i in (0, 1))
    x = n.data([2, 2 * math.prod(block), count])
    n.node(x, n.const([6, 6]), n.const(block), pads=pads, strides=strides)


@recipe("MaxPool AveragePool LpPool")
def pool(n):
    shape = image(n)
    has_indices = n.op == "MaxPool" and n.pick(0, 1)
    attrs = window(n, len(shape) - 2) | dict(count_include_pad=n.pick(0, 1), p=n.pick(1, 2, 3))
    attrs.update(ceil_mode=n.pick(0, "pads" in attrs) * 1, storage_order=n.pick(0, 1))
    if "auto_pad" in attrs:  # ONNX Runtime shifts its windows where the stride is over their size
        attrs["strides"] = [n.number(1, taps) for taps in attrs["kernel_shape"]]
    n.node((n.fresh if has_indices else n.data)(shape), outputs=1 + has_indices, **attrs)


@recipe("MaxUnpool")
def unpool(n):
    attrs = dict(kernel_shape=[2, 2], strides=[2, 2])
    n.node(*n.add("MaxPool", n.fresh([n.pick(1, 2), 2, 4, 6]), outputs=2, **attrs), **attrs)


@recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(n):
    n.node(n.data(image(n)), p=n.pick(1, 2))


@recipe("Resize Upsample")
def resize(n):
    shape = image(n, 2)
    mode = n.pick("nearest", "linear", "cubic" if n.opset > 10 else "linear")
    scales = [n.pick(2.0, 3.0, 1.0, 1.5, 2.5, *[0.5, 0.75] * (n.op == "Resize")) for _ in "hw"]
    if n.opset < 11:
        return n.node(n.data(shape), scales=[1.0, 1.0, *scales], mode=mode)
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    way = n.pick(*ways, *["half_pixel_symmetric"] * (n.opset > 18))
    attrs = dict(
        mode=mode, coordinate_transformation_mode=way, extrapolation_value=n.pick(None, 5.0)
    )
    attrs["nearest_mode"] = n.pick(None, "floor", "ceil", "round_prefer_ceil")
    if mode == "cubic":
        attrs.update(cubic_coeff_a=n.pick(None, -0.5), exclude_outside=n.pick(0, 1))
    attrs["antialias"] = n.pick(0, int(mode != "nearest"))
    attrs["axes"] = n.pick(None, [2, 3], [3, 2]) if n.opset > 17 else None
    kept = 0 if attrs["axes"] else 2
    roi = [0.0] * kept + [0.13, 0.31] + [1.0] * kept + [0.87, 1.23]
    attrs["roi"] = roi if "crop" in way else np.zeros(0, "float32") if n.opset < 13 else None
    if "crop" in way or n.pick(0, 1):
        policy = n.pick(None, "not_larger", "not_smaller") if attrs["axes"] else None
        attrs.update(sizes=shape[:kept] + n.numbers(2, 2, 12), keep_aspect_ratio_policy=policy)
        attrs["scales"] = np.zeros(0, "float32") if n.opset < 13 else None
    else:
        attrs["scales"] = [1.0] * kept + scales
    n.node(n.data(shape), **attrs)


@recipe("GridSample")
def grid_sample(n):
    shape = image(n, n.pick(2, 2 + (n.opset > 19)))
    modes = ["nearest", *(("bi" * (n.opset < 20)) + mode for mode in ("linear", "cubic"))]
    # It stays finite, since ONNX Runtime takes any other coordinate for the first pixel's.
    grid_shape = [shape[0], *n.numbers(len(shape) - 2, 2, 4), len(shape) - 2]
    grid = n.pick(n.given, n.const)(n.array(grid_shape, "float32", -1.7, 1.7))
    padding = n.pick("zeros", "border", "reflection")
    n.node(
        n.data(shape), grid, mode=n.pick(*modes), padding_mode=padding, align_corners=n.pick(0, 1)
    )


@recipe("RoiAlign")
def roi_align(n):
    corners = n.array([3, 2], "float32", -2, 6)
    regions = n.pick(n.given, n.const)(
        np.hstack([corners, corners + n.array([3, 2], "float32", 0.5, 9)])
    )
    attrs = dict(
        output_height=n.number(1, 3), output_width=n.number(1, 3), mode=n.pick("avg", "max")
    )
    attrs.update(sampling_ratio=n.number(0, 2), spatial_scale=n.pick(None, 0.5))
    attrs["coordinate_transformation_mode"] = n.pick(None, "half_pixel", "output_half_pixel")
    n.node(n.data([2, 3, 6, 7]), regions, n.either([3], "int64", 0, 1), **attrs)


@recipe("Softmax LogSoftmax Hardmax")
def softmax(n):
    shape = n.shape(2)
    x = n.fresh(shape) if n.op == "Hardmax" else n.data(shape)
    n.node(x, axis=n.pick(None, n.axis(len(shape))))


@recipe("BatchNormalization")
def batch_norm(n):
    shape = image(n)
    trains = n.opset > 13 and n.pick(0, 0, 1)
    statistics = [n.either(shape[1:2], "float32", low, 2) for low in (-1, -1, -1, 0.5)]
    attrs = dict(epsilon=n.pick(None, 0.1), training_mode=int(trains), outputs=1 + 2 * trains)
    n.node(n.fresh(shape) if trains else n.data(shape), *statistics, **attrs)


@recipe("InstanceNormalization GroupNormalization")
def channel_norm(n):
    shape = image(n, channels=6)
    groups = n.pick(1, 2, 3, 6)
    count = groups if n.op == "GroupNormalization" and n.opset < 21 else 6
    affine = n.either([count]), n.either([count])
    n.node(n.fresh(shape), *affine, num_groups=groups, epsilon=n.pick(None, 0.1))


@recipe("LayerNormalization RMSNormalization")
def layer_norm(n):
    axis = n.axis(len(shape := [*n.shape(1, 3), 6]))
    attrs = dict(axis=axis, epsilon=n.pick(None, 0.1), B=n.pick(None, n.either(shape[axis:])))
    n.node(n.fresh(shape), n.either(shape[axis:]), outputs=n.pick(1, 3), **attrs)


@recipe("MeanVarianceNormalization LpNormalization")
def other_norm(n):
    axes = n.pick(None, [2, 3], [1, 3])
    n.node(n.fresh(image(n, 2)), axes=axes, axis=n.number(-1, 3), p=n.pick(1, 2))


@recipe("LRN")
def lrn(n):
    attrs = dict(size=n.pick(1, 3, 5), alpha=n.pick(None, 0.5), beta=n.pick(None, 0.6))
    n.node(n.data(image(n, 2)), bias=n.pick(None, 2.0), **attrs)


def factors(n):
    batch = n.shape(0, 2)
    rows, inner, columns = n.numbers(3, 1, 9)
    a = n.pick([inner], *[[*n.broadcastable(batch), rows, inner]] * 4)
    return a, n.pick([inner], [inner, columns], *[[*n.broadcastable(batch), inner, columns]] * 2)


@recipe("MatMul")
def matmul(n):
    a, b = factors(n)
    n.node(n.data(a), n.either(b))


@recipe("Gemm")
def gemm(n):
    rows, inner, columns = n.numbers(3, 1, 9)
    flip_a = n.pick(0, 1)
    flip_b = n.pick(0, 1)
    a = [rows, inner][:: 1 - 2 * flip_a]
    b = [inner, columns][:: 1 - 2 * flip_b]
    attrs = dict(transA=flip_a, transB=flip_b, alpha=n.pick(None, 0.5), beta=n.pick(None, 0.3))
    n.node(
        n.data(a), n.either(b), C=n.pick(None, n.either(n.broadcastable([rows, columns]))), **attrs
    )


@recipe("Einsum")
def einsum(n):
    equations = "bij,bjk->bik bhqd,bhkd->bhqk ij,jk,kl->li ii->i ...ij,jk ij->j i,j bii,bj->j Aa,aB"
    equation = n.pick(*equations.split())
    sizes = {}
    terms = equation.partition("->")[0].replace("...", "xy").split(",")
    shapes = [[sizes.setdefault(letter, n.number(1, 4)) for letter in term] for term in terms]
    n.node(n.data(shapes[0]), *map(n.either, shapes[1:]), equation=equation)


@recipe("Attention")
def attention(n):
    queries, keys, past = n.numbers(3, 1, 4)
    heads = n.pick(1, 2, 4)
    flat = n.pick(0, 1)
    keys = 1 if queries == 1 and n.pick(0, 1) else keys
    is_causal = (queries > 1 or keys == 1) and n.pick(0, 1)  # ONNX Runtime masks no single query
    sizes = [(4, queries, 8), (heads, keys, 8), (heads, keys, 6)]
    inputs = [n.data([2, s, h * d] if flat else [2, h, s, d]) for h, s, d in sizes]
    attrs = dict(q_num_heads=4, kv_num_heads=heads) if flat else {}
    if n.pick(0, 1):
        attrs.update(past_key=n.fresh([2, heads, past, 8]), past_value=n.fresh([2, heads, past, 6]))
        attrs.update(outputs=n.pick(3, 4), qk_matmul_output_mode=n.pick(0, 3))
        keys += past
    elif n.opset > 23 and n.pick(0, 1):
        attrs["nonpad_kv_seqlen"] = n.either([2], "int64", 1, keys)
    mask = n.either(n.pick([], [2, 1], [2, 4]) + [queries, keys], n.pick("bool", "float32"))
    attrs.update(attn_mask=n.pick(None, mask), is_causal=int(is_causal), scale=n.pick(None, 0.2))
    n.node(*inputs, softcap=n.pick(None, 1.5), **attrs)


@recipe("RotaryEmbedding")
def rotary(n):
    flat = n.pick(0, 1)
    turned = n.pick(0, 4)
    positions = n.pick(None, n.fresh([2, 3], "int64", 0, 8))
    tables = [n.either([*([9] if positions else [2, 3]), (turned or 8) // 2]) for _ in "cs"]
    attrs = dict(interleaved=n.pick(0, 1), rotary_embedding_dim=turned, position_ids=positions)
    n.node(
        n.data([2, 3, 16] if flat else [2, 2, 3, 8]), *tables, num_heads=2 * flat or None, **attrs
    )


@recipe("RNN GRU LSTM")
def recurrent(n):
    gates, count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[n.op]
    direction = n.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    steps = n.pick(1, 3, 5, 6)
    weights = [n.weight([ways, gates * 4, size], "float32", -0.5, 0.5) for size in (3, 4)]
    optional = dict(B=n.weight([ways, gates * 8]), sequence_lens=n.either([2], "int32", 1, steps))
    optional.update(initial_h=n.fresh([ways, 2, 4]), initial_c=n.fresh([ways, 2, 4]), clip=0.8)
    optional.update(P=n.weight([ways, 12]), input_forget=1, linear_before_reset=1)
    attrs = {name: value for name, value in optional.items() if n.pick(0, 1)}
    if n.pick(0, 0, 1):
        name = n.pick("Relu", "Softsign", "HardSigmoid", "LeakyRelu", "ScaledTanh", "Elu")
        numbers = dict(activation_alpha=[0.3] * count * ways, activation_beta=[0.4] * count * ways)
        attrs.update(activations=[name] * count * ways, **numbers)
        if name in ("Relu", "LeakyRelu", "Elu") and count > 1:
            attrs.update(clip=0.8)  # gates with no bound overflow within a few steps
    n.node(n.data([steps, 2, 3]), *weights, hidden_size=4, direction=direction, outputs=3, **attrs)


@recipe("DFT")
def fourier(n):
    inverse = n.pick(0, 1)
    onesided = n.pick(0, 1)
    parts = n.pick(1, 2)
    # Given more frequencies than half the length, ONNX Runtime uses some that the spec does not.
    length = n.pick(None, 11) if inverse and onesided else n.pick(None, 4, 7)
    attrs = dict(inverse=inverse, onesided=onesided, axis=n.pick(1, 2), dft_length=length)
    n.node(n.data([2, 5, 6, parts]), **attrs)


@recipe("STFT")
def short_time_fourier(n):
    sizes = n.pick(dict(window=n.either([6])), dict(frame_length=6))
    n.node(n.data([2, 20, 1]), n.const(n.number(1, 4)), onesided=n.pick(0, 1), **sizes)


def grid(n, dtype, shape=(), scale=0.05):
    """A scale and a zero point."""
    low = 120 if dtype == "uint8" else -8
    return n.weight(shape, "float32", scale, 2 * scale), n.weight(shape, dtype, low, low + 16)


def integers(n, make, shape, dtype):
    # Within 7 bits, as ONNX Runtime's sums of pairs saturate on some CPUs.
    return make(shape, dtype, *((64, 191) if dtype == "uint8" else (-60, 60)))


@recipe("QuantizeLinear DequantizeLinear")
@recipe("QuantizeLinear DequantizeLinear", MICROSOFT)
def quantize(n):
    shape = n.shape(2)
    dtype = n.pick("uint8", "int8")
    axis = n.pick(0, 1)
    block = None
    grids = n.pick([], [shape[axis]]) if n.opset > 12 else []
    if not n.domain and n.opset > 20 and n.pick(0, 1):
        block = 2
        grids = [-(-size // 2) if i == axis else size for i, size in enumerate(shape)]
    x = integers(n, n.fresh, shape, dtype) if "De" in n.op else n.fresh(shape, "float32", -20, 20)
    n.node(x, *grid(n, dtype, grids)[: n.pick(1, 2, 2)], axis=axis, block_size=block)


@recipe("DynamicQuantizeLinear")
def quantize_dynamically(n):
    n.node(n.fresh(n.shape(), "float32", n.pick(-3, 1), 2), outputs=3)


@recipe("MatMulInteger QLinearMatMul ConvInteger QLinearConv")
def integer_product(n):
    *shapes, attrs = conv_shapes(n) if "Conv" in n.op else (*factors(n), {})
    types = n.pick(("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"))
    x, w = (integers(n, *row) for row in zip((n.fresh, n.either), shapes, types))
    if "Integer" in n.op:
        return n.node(x, w, *[grid(n, dtype)[1] for dtype in types][: n.number(0, 2)], **attrs)
    channels = shapes[1][:1] if attrs else []
    w_scale = grid(n, types[1], n.pick([], channels))[0]
    w_zero = grid(n, types[1])[1]
    bias = n.pick(None, n.weight(channels, "int32", -900, 900))
    n.node(x, *grid(n, types[0]), w, w_scale, w_zero, *grid(n, types[0], (), 0.6), B=bias, **attrs)


@recipe("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat", MICROSOFT)
@recipe("QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def on_quantized(n):
    shape = image(n, 2)
    dtype = n.pick("uint8", "int8")
    a, b = ([integers(n, n.fresh, shape, dtype), *grid(n, dtype)] for _ in "ab")
    if n.op == "QLinearConcat":
        return n.node(*grid(n, dtype), *a, *b, axis=n.number(-1, 3))
    attrs = dict(channels_last=n.pick(0, 1)) if "Pool" in n.op else {}
    attrs |= dict(kernel_shape=[1, 3], pads=[0, 1, 0, 0]) if n.op == "QLinearAveragePool" else {}
    attrs |= dict(alpha=0.2) if "Leaky" in n.op else {}
    n.node(*a, *b * (n.op in ("QLinearAdd", "QLinearMul")), *grid(n, dtype), **attrs)


@recipe("QLinearSoftmax", MICROSOFT)
def quantized_softmax(n):
    x = integers(n, n.fresh, [2, 3, 4], "uint8")
    result = [n.const(1 / 256), n.const(0, "uint8")]
    n.node(x, *grid(n, "uint8"), *result, axis=n.pick(1, 2), opset=n.pick(11, 13))


@recipe("MatMulInteger16", MICROSOFT)
def wide_integer_matmul(n):
    n.node(n.fresh([3, 4], "int16", -900, 900), n.either([4, 2], "int16", -900, 900))


@recipe("SkipLayerNormalization", MICROSOFT)
def skip_layer_norm(n):
    vectors = [n.weight([6]) for _ in range(n.number(1, 3))]
    n.node(n.data([2, 3, 6]), n.fresh([2, 3, 6]), *vectors, epsilon=n.pick(None, 0.1))


@recipe("EmbedLayerNormalization", MICROSOFT)
def embed_layer_norm(n):
    ids, segments, places = (n.fresh([2, 3], "int32", 0, 4) for _ in range(3))
    mask = n.given(np.int32([[1, 1, 0], [1, 0, 0]]))
    weights = [n.weight(shape) for shape in [[5, 6]] * 3 + [[6]] * 2]
    n.node(ids, segments, *weights, *[mask, places][: n.number(0, 2)], outputs=3)


@recipe("Attention QAttention", MICROSOFT)
def packed_attention(n):
    past = n.pick("", n.fresh([2, 2, 2, 1, 4]))
    seen = np.arange(3 + bool(past)) < np.array([[3], [2]])
    masks = seen, np.stack([seen] * 3, 1), [3, 2], [3, 2, 0, 0]
    mask = n.pick("", *(n.given(np.int32(x)) for x in masks))
    bias = n.weight([24])
    attrs = dict(num_heads=2, unidirectional=n.pick(0, 1), scale=n.pick(None, 0.3), outputs=2)
    if n.op == "Attention":
        extra = "" if past else n.pick("", n.fresh([2, 2, 3, 3]))
        attrs |= dict(do_rotary=0, rotary_embedding_dim=0)  # as the model builder writes them
        return n.node(n.data([2, 3, 8]), n.weight([8, 24]), bias, mask, past, extra, "", **attrs)
    operands = integers(n, n.fresh, [2, 3, 8], "uint8"), integers(n, n.weight, [8, 24], "uint8")
    scales, zeros = zip(grid(n, "uint8"), grid(n, "uint8"))
    n.node(*operands, bias, *scales, mask, *zeros, past, **attrs)


@recipe("Det")
def determinant(n):
    n.node(n.fresh([*n.shape(0, 2), *[n.number(1, 4)] * 2]))


@recipe("QGemm", MICROSOFT)
def quantized_gemm(n):
    flip = n.pick(0, 1)
    a = integers(n, n.fresh, [3, 5], "uint8"), *grid(n, "uint8")
    b = integers(n, n.weight, [5, 4][:: 1 - 2 * flip], "int8"), *grid(n, "int8")
    result = grid(n, "uint8", (), 0.6) * n.pick(0, 1)
    n.node(*a, *b, n.weight([4], "int32", -900, 900), *result, transB=flip, alpha=n.pick(None, 0.5))
