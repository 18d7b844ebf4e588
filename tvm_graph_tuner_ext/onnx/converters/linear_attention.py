"""The layers of decoders whose state has a fixed size, as ONNX Runtime's builder writes them."""

from collections.abc import Sequence

from ...graph.builder import Tensor, concat
from ..blocks import Step, row_of, stepped
from ..draft import draft_of
from .arithmetic import softplus, swish
from .convolution import conv
from .reductions import rms_norm
from .table import MICROSOFT, choose, converts


@converts("GatedAdd", MICROSOFT)
def _gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + y * gate


@converts("GatedRMSNorm", MICROSOFT)
def _gated_norm(
    x: Tensor, scale: Tensor, gate: Tensor, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    is_plain = choose("activation", activation, {"silu": False, "swish": False, "sigmoid": True})
    y = rms_norm(x.reshape(x.size // scale.size, scale.size), scale, 1, epsilon, 1)
    return y.reshape(*x.shape) * (gate.apply("sigmoid") if is_plain else swish(gate))


@converts("LinearAttentionGate", MICROSOFT)
def _gates(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    decay = softplus(a + bias) * scale
    return [decay, b.apply("sigmoid")] if b else [decay]


@converts("CausalConvWithState", MICROSOFT)
def _causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> list[Tensor]:
    """The state holds the positions before the first."""
    choose("ndim", ndim, {1: None})
    choose("state_window", state_window, {0: None})
    is_gated = choose("activation", activation, {"none": False, "silu": True, "swish": True})
    channels, _, taps = weight.shape
    kept = (taps - 1) * dilation
    features = x.shape[2:]
    if channels_last:
        x = x.reshape(*x.shape[:2], channels).transpose(0, 2, 1)
        state = state and state.reshape(*state.shape[:2], channels).transpose(0, 2, 1)
    line = concat([state or x.builder.full((x.shape[0], channels, kept), 0, x.dtype), x], 2)
    y = conv(line, weight, bias, auto_pad="NOTSET", group=channels, dilations=[dilation])
    results = [swish(y) if is_gated else y, line.slice(2, x.shape[2], None)]
    if channels_last:
        return [each.transpose(0, 2, 1).resized(2, 3, *features) for each in results]
    return results


@converts("LinearAttention", MICROSOFT)
def _linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """Each head's state is a matrix of key features by value features. `chunk_size` is a hint."""
    choose("state_window", state_window, {0: None})
    choose("update_rule", update_rule, dict.fromkeys(("linear", "gated", "delta", "gated_delta")))
    draft = draft_of(query)
    batch, tokens, _ = query.shape
    depth = query.shape[2] // q_num_heads
    width = value.shape[2] // kv_num_heads
    heads = max(q_num_heads, kv_num_heads)

    def in_heads(x: Tensor, count: int, wanted: int) -> Tensor:
        """Neighbouring heads share one of `count`."""
        size = x.shape[2] // count
        x = x.reshape(batch, tokens, count, 1, size)
        return x.broadcast_to((batch, tokens, count, wanted // count, size)).resized(2, 4, wanted)

    queries = in_heads(query, q_num_heads, heads) * (scale or depth**-0.5)
    queries = queries.reshape(batch, tokens, kv_num_heads, heads // kv_num_heads, depth, 1)
    keys = in_heads(key, key.shape[2] // depth, kv_num_heads).resized(4, 4, 1)
    values = in_heads(value, kv_num_heads, kv_num_heads).resized(3, 3, 1)

    def step(token: Tensor, states: Sequence[Tensor]) -> Step:
        (matrix,) = states
        k = row_of(keys, 1, token)
        v = row_of(values, 1, token)
        if "gated" in update_rule and decay:
            factors = row_of(decay, 1, token).apply("exp")
            matrix *= factors.reshape(batch, kv_num_heads, decay.shape[2] // kv_num_heads, 1)
        if "delta" in update_rule and rate:
            v = (v - (matrix * k).reduce("sum", [2])) * row_of(rate, 1, token).resized(2, 2, 1, 1)
        matrix += k * v
        y = (row_of(queries, 1, token) * matrix.resized(2, 2, 1)).reduce("sum", [3], False)
        return Step([matrix], [y.reshape(batch, heads * width)])

    state = state or draft.full((batch, kv_num_heads, depth, width), 0, query.dtype)
    states, (every,), _ = stepped(draft, tokens, [state], step)
    return [every.transpose(1, 0, 2), *states]
