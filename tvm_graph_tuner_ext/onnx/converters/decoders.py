"""The attention ops that ONNX Runtime's model builder and its optimiser write."""

import math
from collections.abc import Sequence

import numpy as np

from ...graph.builder import Tensor, concat, where
from ...graph.ops.movement import Places
from ..draft import Unsupported, draft_of, sizes_in
from .indexing import updated_cache
from .products import attention, matmul, rotary, transposed
from .reductions import rms_norm
from .table import MICROSOFT, choose, converts
from .transformers import allowed_keys


def _heads(x: Tensor, count: int) -> Tensor:
    """Batch, heads, positions and features."""
    return x.resized(2, 3, count, x.shape[2] // count).transpose(0, 2, 1, 3)


def _refuse_inputs(**inputs: Tensor | None) -> None:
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
    _refuse_inputs(past_sequence_length=past_length, cache_indirection=beams)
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


@converts("GroupQueryAttention", MICROSOFT)
def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: int = 1,
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor]:
    """The new tokens end at their item's last place. In a first prompt they begin at 0.

    A cache that is longer than the total length has room for them, and keeps its own length.
    """
    _refuse_inputs(k_scale=key_scale, v_scale=value_scale, query_seqlens=query_lengths)
    draft = draft_of(query)
    if key is None or value is None:
        width = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = query.split(
            [n * width for n in (num_heads, kv_num_heads, kv_num_heads)], 2
        )
    q = _heads(query, num_heads)
    k = _heads(key, kv_num_heads)
    v = _heads(value, kv_num_heads)
    batch, _, tokens, width = q.shape
    (total,) = sizes_in(total_length)
    draft.require_at_least(total, tokens)
    ends = draft.with_shape(last_places.reshape(last_places.size), [batch]).astype("int64") + 1
    starts = where(ends.like(total).equals(tokens), 0, ends - tokens)
    places = starts.reshape(batch, 1) + draft.arange(tokens)
    if query_norm and key_norm:
        q = rms_norm(q, query_norm, -1, qk_norm_epsilon, 1)
        k = rms_norm(k, key_norm, -1, qk_norm_epsilon, 1)
    if do_rotary and cos and sin:
        options = dict(interleaved=rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1])
        q, k = (rotary(x, cos, sin, positions or places, **options) for x in (q, k))
    presents = []
    for past, new in (past_key, k), (past_value, v):
        past = past or draft.full((batch, kv_num_heads, 0, width), 0, new.dtype)
        draft.require_at_least(past.shape[2] + tokens, total)
        presents.append(
            updated_cache(past, new, starts, draft.larger(total, past.shape[2]), clears=True)
        )
    k, v = (x.cut(2, Places(0, total)) for x in presents)

    # The query heads that share a key head are more rows of its product.
    rows = q.reshape(batch, kv_num_heads, num_heads // kv_num_heads * tokens, width)
    scores = matmul(rows, transposed(k)).reshape(batch, num_heads, tokens, total)
    scores *= scale or width**-0.5
    if softcap:
        scores = (scores / softcap).apply("tanh") * softcap
    if bias:
        scores += bias.slice(3, 0, total)
    keys = draft.arange(total)
    behind = places.reshape(batch, 1, tokens, 1) - keys
    allowed = keys < ends.reshape(batch, 1, 1, 1).maximum(1)
    if causal:
        allowed &= behind >= 0
    if local_window_size > 0:
        allowed &= behind < local_window_size
    scores = where(allowed, scores, -math.inf)
    if sinks or smooth_softmax == 1:  # one more score, whose weight goes to no value
        sink = (sinks.along(1, 4) if sinks else scores.like(0)).broadcast_to((*scores.shape[:3], 1))
        shares = concat([scores, sink], 3).apply("nn.softmax", axis=3).slice(3, 0, total)
    else:
        shares = scores.apply("nn.softmax", axis=3)
    y = matmul(shares.reshape(*rows.shape[:3], total), v).reshape(batch, num_heads, tokens, width)
    return [y.transpose(0, 2, 1, 3).reshape(batch, tokens, num_heads * width), *presents]
