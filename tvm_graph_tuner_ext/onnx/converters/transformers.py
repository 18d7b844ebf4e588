"""The ops that ONNX Runtime's optimiser fuses a transformer's layers into."""

from collections.abc import Sequence
from typing import Any

from ...graph.builder import Tensor, stack, where
from ...graph.sizes import Undecided, is_open
from ..draft import Unsupported
from .products import attention, matmul
from .quantized import dequantize, integer_matmul
from .reductions import layer_norm, rms_norm
from .table import MICROSOFT, converts


@converts("SkipLayerNormalization", MICROSOFT)
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = x + skip + bias if bias else x + skip
    return [*layer_norm(total, scale, shift, axis=-1, epsilon=epsilon, stash_type=1), total]


@converts("SimplifiedLayerNormalization")
def _simplified_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    squares = (x * x).reduce("mean", range(x.axis(axis), x.rank))
    return [rms_norm(x, scale, axis, epsilon, stash_type), (squares + epsilon).apply("rsqrt")]


@converts("SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_simplified_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-12
) -> list[Tensor]:
    total = x + skip + bias if bias else x + skip
    y, factor = _simplified_norm(total, scale, -1, epsilon)
    return [y, x.builder.full(factor.shape, 0, x.dtype), factor, total]


# `mask_index_type` only says whether the second output is there.
@converts("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    total = words.take(ids, 0) + positions.take(
        position_ids or ids.builder.arange(ids.shape[1]).reshape(1, -1), 0
    )
    if segments and segment_ids:
        total += segments.take(segment_ids, 0)
    y, *_ = layer_norm(total, scale, shift, axis=-1, epsilon=epsilon, stash_type=1)
    ones = mask.equals(1).astype("int32") if mask else ids.builder.full(ids.shape, 0, ids.dtype)
    return [y, ones.reduce("sum", [1], keepdims=False), total]


@converts("QEmbedLayerNormalization", MICROSOFT)
def _quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, *others: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """It takes five weights, the mask, and then their scales and their zero points."""
    weights = zip(others[:5], others[6:11], others[11:])
    tables: list[Any] = [codes and dequantize(codes, scale, zero) for codes, scale, zero in weights]
    words, positions, segments, scale, shift = tables
    inputs = words, positions, segments, scale, shift, others[5]
    return _embed_layer_norm(ids, segment_ids, *inputs, epsilon=epsilon)[:2]


def allowed_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Which keys each query may see. A vector holds each row's end, and then perhaps its start."""
    if mask.rank in (2, 3):
        return mask.reshape(batch, 1, mask.shape[1] if mask.rank == 3 else 1, -1) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        if mask.rank == 1 and is_open((mask.size, batch)):
            raise Undecided(mask.size * batch)
        raise Unsupported(f"its mask has the shape {mask.shape}", "give it two or three axes")
    places = mask.builder.arange(keys).astype(mask.dtype)
    end, *start = mask.reshape(-1, batch, 1, 1, 1).unstack(0)
    return (places < end) & (places >= start[0]) if start else places < end


def _packed_attention(project: Any) -> Any:
    def convert(
        *inputs: Any,
        num_heads: int,
        unidirectional: int = 0,
        qkv_hidden_sizes: Sequence[int] = (),
        scale: float = 0,
        mask_filter_value: float = -10000.0,
        do_rotary: int = 0,
        rotary_embedding_dim: int = 0,  # it counts only with `do_rotary`
        past_present_share_buffer: int = 0,
    ) -> list[Tensor]:
        if do_rotary or past_present_share_buffer:
            name = "do_rotary" if do_rotary else "past_present_share_buffer"
            raise Unsupported(f"its attribute {name} is set", "export the model unoptimised")
        packed, mask, past, bias = project(*inputs)
        q, k, v = packed.split(qkv_hidden_sizes or [packed.shape[2] // 3] * 3, 2)
        if mask:
            allowed = allowed_keys(mask, q.shape[0], q.shape[1] + (past.shape[3] if past else 0))
            penalty = where(allowed, q.like(0), mask_filter_value)
            bias = bias + penalty if bias else penalty
        options: dict[str, Any] = dict(q_num_heads=num_heads, kv_num_heads=num_heads, softcap=0)
        options |= dict(is_causal=unidirectional, scale=scale or None, qk_matmul_output_mode=0)
        y, k, v, _ = attention(q, k, v, bias, *(past.unstack(0) if past else ()), **options)
        return [y, stack([k, v], 0)] if k.shape == v.shape else [y]

    return convert


@converts("Attention", MICROSOFT)
@_packed_attention
def _projected(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    extra: Any = None,
) -> tuple[Any, ...]:
    y = matmul(x, weight)
    return y + bias if bias else y, mask, past, extra


@converts("QAttention", MICROSOFT)
@_packed_attention
def _projected_in_integers(*inputs: Any) -> tuple[Any, ...]:
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = (
        inputs + (None,) * 4
    )[:9]
    sums = integer_matmul(x, weight, x_zero, weight_zero).astype("float32")
    return sums * (x_scale * weight_scale) + bias, mask, past, None
