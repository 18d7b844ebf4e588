"""The rotary embeddings and the plain attention that ONNX Runtime's tools write."""

from collections.abc import Sequence

import numpy as np

from ...graph.builder import Tensor, where
from ..draft import Unsupported
from .products import attention, rotary
from .table import MICROSOFT, choose, converts
from .transformers import allowed_keys


def refuse_inputs(**inputs: Tensor | None) -> None:
    for name in (name for name, x in inputs.items() if x is not None):
        raise Unsupported(
            f"its input {name} is not supported", "build the model without that option"
        )


@converts("RotaryEmbedding", MICROSOFT)
def _rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    choose("scale", scale, {1.0: None})
    choose("is_packed_batching", is_packed_batching, {0: None})
    if positions.rank < 2:
        positions = (positions.reshape() + x.builder.arange(x.shape[-2])).reshape(1, x.shape[-2])
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    options = dict(interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim)
    return rotary(x, cos, sin, positions, num_heads=heads, **options)


@converts("MRotaryEmbedding", MICROSOFT)
def _rotary_in_sections(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a position in time, height and width, and each frequency turns by one of them."""
    choose("is_packed_batching", is_packed_batching, {0: None})
    sections = np.repeat(np.arange(3), mrope_section)
    if choose("mrope_layout", mrope_layout, {0: False, 1: True}):
        turns, sections = np.divmod(np.arange(len(sections)), 3)
        sections[turns >= np.array(mrope_section)[sections]] = 0

    def angles(table: Tensor) -> Tensor:
        time, height, width = table.slice(1, 0, len(sections)).take(positions, 0).unstack(0)
        is_time, is_height = (x.builder.constant(sections == i) for i in (0, 1))
        y = where(is_time, time, where(is_height, height, width))
        return y if scale == 1 else y * scale

    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    options = dict(interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim)
    return rotary(x, angles(cos), angles(sin), None, num_heads=heads, **options)


@converts("MultiHeadAttention", MICROSOFT)
def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    extra: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    refuse_inputs(past_sequence_length=past_length, cache_indirection=beams)
    if key is None:  # batch, positions, heads, the three, and features
        query, key, value = (x.resized(2, 4, -1) for x in query.unstack(3))
    elif value is None:
        key, value = (x.resized(2, 4, -1) for x in key.unstack(3))
    parts = [query, key, value]
    if bias:  # keys and values that come in heads have had theirs
        width = query.shape[2]
        biases = bias.split([width, width, bias.size - 2 * width], 0)
        parts = [x + own if x.rank == 3 else x for x, own in zip(parts, biases)]
    q, k, v = parts
    if mask:
        keys = k.shape[-2] + (past_key.shape[2] if past_key else 0)
        penalty = where(allowed_keys(mask, q.shape[0], keys), q.like(0), mask_filter_value)
        extra = extra + penalty if extra else penalty
    return attention(
        q,
        k,
        v,
        extra,
        past_key,
        past_value,
        is_causal=unidirectional,
        qk_matmul_output_mode=2,
        softcap=0,
        scale=scale or None,
        q_num_heads=num_heads,
        kv_num_heads=num_heads,
    )
