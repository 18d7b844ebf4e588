"""Recipes for the ops that ONNX Runtime's optimiser, quantizers and model builder write."""

import numpy as np

from .layers import conv_shapes, grid, integers
from .net import MICROSOFT, recipe


def finite(n, shape, *kind):
    """An input with no NaN, where ONNX Runtime's answer for one is an accident."""
    return n.given(n.array(shape, *kind))


@recipe("FusedConv", MICROSOFT)
def fused_conv(n):
    shape, weight, attrs = conv_shapes(n)
    name, numbers = n.pick(
        ("Relu", None),
        ("Tanh", None),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
        ("LeakyRelu", [0.1]),
    )
    inputs = finite(n, shape), n.weight(weight, "float32", -0.4, 0.4), n.weight(weight[:1])
    n.node(*inputs, activation=name, activation_params=numbers, **attrs)


@recipe("FusedGemm", MICROSOFT)
def fused_gemm(n):
    attrs = n.pick(dict(activation="Relu"), dict(activation="LeakyRelu", activation_alpha=0.2))
    n.node(finite(n, [3, 5]), n.weight([4, 5]), n.weight([4]), transB=1, alpha=0.5, **attrs)


@recipe("FusedMatMul TransposeMatMul", MICROSOFT)
def fused_matmul(n):
    flags = ["transA", "transB", "transBatchA", "transBatchB"][: 4 if "Fused" in n.op else 2]
    n.node(n.data([3, 3, 3]), n.fresh([3, 3, 3]), alpha=0.5, **{x: n.pick(0, 1) for x in flags})


@recipe("MatMulIntegerToFloat DynamicQuantizeMatMul", MICROSOFT)
def integers_to_floats(n):
    b = integers(n, n.weight, [6, 4], "int8")
    scale, zero = grid(n, "int8", n.pick([], [4]))
    if "Dynamic" in n.op:
        return n.node(finite(n, [2, 3, 6]), b, scale, zero, n.weight([4]))
    own_scale, own_zero = grid(n, "uint8")
    n.node(
        integers(n, n.fresh, [2, 3, 6], "uint8"), b, own_scale, scale, own_zero, zero, n.weight([4])
    )


@recipe("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(n):
    direction = n.pick("forward", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = [integers(n, n.weight, [ways, size, 16], "int8") for size in (3, 4)]
    grids = [n.weight([ways], "float32", 0.005, 0.01), n.const([0] * ways, "int8")] * 2
    inputs = finite(n, [n.pick(2, 5), 1, 3]), *weights, n.weight([ways, 32]), *[""] * 4, *grids
    n.node(*inputs, hidden_size=4, direction=direction, outputs=3)


@recipe("QLinearWhere", MICROSOFT)
def quantized_where(n):
    shape = n.shape()
    a, b = ([integers(n, n.fresh, shape, "uint8"), *grid(n, "uint8")] for _ in "ab")
    n.node(n.fresh(shape, "bool"), *a, *b, *grid(n, "uint8"))


@recipe("QLinearConv", MICROSOFT)
def quantized_conv_of_pixels(n):
    x, w = integers(n, n.fresh, [1, 5, 6, 3], "uint8"), integers(n, n.weight, [4, 3, 2, 2], "uint8")
    n.node(x, *grid(n, "uint8"), w, *grid(n, "uint8"), *grid(n, "uint8", (), 0.6), channels_last=1)


@recipe("NhwcMaxPool", MICROSOFT)
def max_pool_of_pixels(n):
    n.node(integers(n, n.fresh, [2, 5, 6, 3], "uint8"), kernel_shape=[2, 3], strides=[2, 1])


@recipe("SimplifiedLayerNormalization")
def simplified_norm(n):
    n.add(n.op, n.data([2, 3, 6]), n.weight([6]), epsilon=0.1, axis=-1)


@recipe("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_simplified_norm(n):
    vectors = [n.weight([6]) for _ in range(n.number(1, 2))]
    n.node(n.data([2, 3, 6]), n.fresh([2, 3, 6]), *vectors, epsilon=0.1)


@recipe("QEmbedLayerNormalization", MICROSOFT)
def quantized_embedding(n):
    ids, segments = (n.fresh([2, 3], "int32", 0, 4) for _ in range(2))
    weights = [integers(n, n.weight, shape, "uint8") for shape in [[5, 6]] * 3 + [[6]] * 2]
    scales, zeros = zip(*(grid(n, "uint8") for _ in weights))
    n.node(
        ids,
        segments,
        *weights,
        n.given(np.int32([[1, 1, 0], [1, 0, 0]])),
        *scales,
        *zeros,
        outputs=2,
    )


def codes(n, *shape):
    return n.weight(shape, "uint8", 0, 255)


def scales(n, *shape):
    return n.weight(shape, "float32", 0.002, 0.01)


@recipe("MatMulNBits", MICROSOFT)
def matmul_of_blocks(n):
    bits = n.pick(2, 4, 8)
    depth, block = n.pick((40, 16), (64, 32))
    blocks = -(-depth // block)
    zeros = n.pick("", codes(n, 19, -(-blocks * bits // 8)))
    weight = codes(n, 19, blocks, block * bits // 8), scales(n, 19, blocks), zeros
    attrs = dict(K=depth, N=19, bits=bits, block_size=block)
    n.node(finite(n, [2, 3, depth]), *weight, "", n.pick("", n.weight([19])), **attrs)


@recipe("MatMulBnb4", MICROSOFT)
def matmul_of_small_floats(n):
    attrs = dict(K=32, N=5, block_size=16, quant_type=n.pick(0, 1))
    n.node(finite(n, [3, 32]), codes(n, 80), n.weight([10]), **attrs)


@recipe("GatherBlockQuantized", MICROSOFT)
def gather_of_blocks(n):
    bits = n.pick(4, 8)
    zeros = [codes(n, 7, -(-3 * bits // 8))] * n.pick(0, 1)
    inputs = codes(n, 7, 6 * bits), n.fresh([2, 3], "int64", -7, 6), scales(n, 7, 3), *zeros
    n.node(*inputs, bits=bits, block_size=16)


@recipe("RotaryEmbedding MRotaryEmbedding", MICROSOFT)
def rotary(n):
    x = finite(n, n.pick([2, 3, 16], [2, 2, 3, 8]))
    attrs = dict(interleaved=n.pick(0, 1))
    positions = n.pick(n.fresh([2, 3], "int64", 0, 19), n.given(np.array([2])))
    if n.op.startswith("M"):
        positions = n.given(n.array([3, 2, 3], "int64", 0, 19))
        attrs |= dict(mrope_section=[2, 1, 1], mrope_layout=n.pick(0, 1))
    n.node(x, positions, n.weight([20, 4]), n.weight([20, 4]), **attrs)


@recipe("MultiHeadAttention", MICROSOFT)
def multi_head_attention(n):
    past = [finite(n, [2, 2, 5, 4]) for _ in range(n.pick(0, 2))]
    keys = 3 + 5 * bool(past)
    mask = n.pick("", n.given(np.int32(np.arange(keys) < np.array([[keys], [2]]))))
    extra = n.pick("", finite(n, [2, 2, 3, keys]))
    inputs = *(finite(n, [2, 3, 8]) for _ in "qkv"), n.pick("", n.weight([24])), mask, extra, *past
    n.node(*inputs, num_heads=2, unidirectional=n.pick(0, 1), outputs=3 if past else 1)


@recipe("GroupQueryAttention", MICROSOFT)
def group_query_attention(n):
    batch, tokens, before = n.pick((2, 5, 0), (2, 1, 7), (1, 3, 7))
    total = before + tokens
    ends = n.given(np.int32([total - 1, total - 1 - 2 * (tokens == 1)][:batch]))
    inputs = [finite(n, [batch, tokens, 16 * heads]) for heads in (6, 2, 2)]
    inputs = n.pick(inputs, [finite(n, [batch, tokens, 160]), "", ""])
    inputs += [finite(n, [batch, 2, before, 16]) for _ in "kv"]
    inputs += [ends, n.const(total, "int32"), n.weight([40, 8]), n.weight([40, 8]), "", ""]
    optional = dict(do_rotary=1, rotary_interleaved=1, softcap=2.0, local_window_size=4, scale=0.1)
    attrs = {name: value for name, value in optional.items() if n.pick(0, 1)}
    n.node(*inputs, n.pick("", n.weight([6])), num_heads=6, kv_num_heads=2, outputs=3, **attrs)


@recipe("GatedAdd", MICROSOFT)
def gated_add(n):
    n.node(n.data([2, 3, 6]), n.fresh([2, 3, 6]), n.fresh([2, 3, 1]))


@recipe("GatedRMSNorm", MICROSOFT)
def gated_norm(n):
    inputs = finite(n, [2, 3, 8]), n.weight([4]), finite(n, [2, 3, 8])
    n.node(*inputs, activation=n.pick(None, "sigmoid"))


@recipe("LinearAttentionGate", MICROSOFT)
def linear_attention_gate(n):
    n.node(finite(n, [2, 3, 4]), n.weight([4]), n.weight([4]), finite(n, [2, 3, 4]), outputs=2)


@recipe("CausalConvWithState", MICROSOFT)
def causal_conv(n):
    order = n.pick([0, 1, 2], [0, 2, 1])
    dilation = n.pick(1, 2)
    x, state = (finite(n, np.take([2, 8, size], order)) for size in (5, 3 * dilation))
    attrs = dict(activation=n.pick(None, "silu"), dilation=dilation, channels_last=order[1] - 1)
    n.node(x, n.weight([8, 1, 4]), n.weight([8]), n.pick("", state), outputs=2, **attrs)


@recipe("LinearAttention", MICROSOFT)
def linear_attention(n):
    own, shared = n.pick((2, 2), (4, 2), (2, 4))
    rule = n.pick("linear", "gated", "delta", "gated_delta")
    tokens = n.pick(3, 7)
    widths = own * 5, min(own, shared) * 5, shared * 6
    inputs = [finite(n, [1, tokens, width], "float32", -0.5, 0.5) for width in widths]
    inputs.append(n.pick("", finite(n, [1, shared, 5, 6])))
    inputs.append(
        finite(n, [1, tokens, shared * n.pick(1, 5)], "float32", -1, 0) * ("gated" in rule)
    )
    inputs.append(finite(n, [1, tokens, shared], "float32", 0, 1) * ("delta" in rule))
    n.node(*inputs, q_num_heads=own, kv_num_heads=shared, update_rule=rule, outputs=2)


@recipe("MoE QMoE", MICROSOFT)
def experts(n):
    normalises = n.pick(0, 1) if n.op == "MoE" else 1  # ONNX Runtime's QMoE always does
    attrs = dict(
        k=2, normalize_routing_weights=normalises, activation_type="swiglu", swiglu_fusion=1
    )
    attrs |= dict(swiglu_limit=1.5, activation_alpha=1.7, activation_beta=1.0)
    layers = []
    blocks = n.pick([], [2])
    for outputs in (64, 32):
        if n.op == "MoE":
            layers.append(n.weight([3, outputs, 32], "float32", -0.3, 0.3))
        else:
            layers += codes(n, 3, outputs, 16), scales(n, 3, outputs, *blocks)
            attrs |= dict(block_size=16 if blocks else None)
        layers.append(n.weight([3, outputs]))
    n.node(finite(n, [5, 32]), finite(n, [5, 3]), *layers, **attrs)
