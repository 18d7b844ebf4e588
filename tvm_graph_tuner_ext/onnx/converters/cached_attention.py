"""The attention ops of ONNX Runtime's model builder that keep a cache of keys and values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...graph.builder import Tensor, concat, stack, where
from ...graph.ops.dynamic import CACHE_SLIDE
from ...graph.ops.movement import Places
from ..draft import draft_of, sizes_in
from .decoders import refuse_inputs
from .indexing import updated_cache
from .products import matmul, rotary, transposed
from .reductions import rms_norm
from .table import MICROSOFT, choose, converts

_IS_QUANTIZED = {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True}
_ZERO_NIBBLE = 8


class _Tokens(NamedTuple):
    """Where a call's new tokens lie in each item's sequence."""

    starts: Tensor
    ends: Tensor
    places: Tensor  # by item and token
    total: int  # the longest item's length

    @staticmethod
    def of(q: Tensor, lengths: Tensor, total_length: Tensor) -> "_Tokens":
        """They end where their item does. In a first prompt they begin at 0, and may be padded."""
        draft = draft_of(q)
        batch, _, tokens, _ = q.shape
        (total,) = sizes_in(total_length)
        draft.require_at_least(total, tokens)
        ends = draft.with_shape(lengths.reshape(lengths.size), [batch]).astype("int64")
        starts = where(ends.like(total).equals(tokens), 0, ends - tokens)
        return _Tokens(starts, ends, starts.reshape(batch, 1) + draft.arange(tokens), total)

    def may_see(self, keys: Tensor, is_causal: int, window: int) -> Tensor:
        """Which tokens may see the keys at those places. It has the axes of the scores."""
        batch, tokens = self.places.shape
        behind = self.places.reshape(batch, 1, tokens, 1) - keys
        allowed = keys < self.ends.reshape(batch, 1, 1, 1).maximum(1)
        if is_causal:
            allowed &= behind >= 0
        return allowed & (behind < window) if window > 0 else allowed


class _Cached(NamedTuple):
    present: Tensor  # the cache for the next call
    rows: Tensor  # that this call reads
    places: Tensor  # of those rows in the sequence


def _growing(past: Tensor, new: Tensor, tokens: _Tokens) -> _Cached:
    """A cache that is longer than the total length has room, and keeps its own length."""
    draft = draft_of(new)
    draft.require_at_least(past.shape[2] + new.shape[2], tokens.total)
    length = draft.larger(tokens.total, past.shape[2])
    present = updated_cache(past, new, tokens.starts, length, clears=True)
    return _Cached(present, present.cut(2, Places(0, tokens.total)), draft.arange(tokens.total))


def _sliding(past: Tensor, new: Tensor, tokens: _Tokens, window: int) -> _Cached:
    """The cache keeps its length. When it is full it drops all that no later token can see."""
    draft = draft_of(new)
    batch, heads, added, width = new.shape
    capacity = past.shape[2]
    past = draft.with_shape(past, (batch, heads, capacity, width))
    draft.require_at_least(capacity, draft.smaller(window, tokens.total))
    at_once = draft.larger(capacity - window + 1, 1)

    def dropped(count: Tensor) -> Tensor:
        return ((count - capacity).maximum(0) + (at_once - 1)) / at_once * at_once

    before = dropped(tokens.starts)
    after = dropped(tokens.ends)
    held = tokens.starts - before
    # A token may see rows that a later one of the same call drops, so they read a copy.
    length = draft.smaller(tokens.total, capacity + added)
    rows = updated_cache(past, new, held, length, clears=True)
    counts = stack([held, after - before, tokens.ends - after], 1)
    places = before.reshape(batch, 1, 1, 1) + draft.arange(length)
    return _Cached(past.apply(CACHE_SLIDE, new, counts), rows, places)


class _Coding(NamedTuple):
    """How a cache holds its numbers: as they are, in int8, or two to a byte."""

    scale: Tensor | None
    bits: int

    def encoded(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        half = 2 ** (self.bits - 1)
        codes = (x * (1 / self._scales(x))).apply("round_even").clip(-half, half - 1)
        if self.bits == 8:
            return codes.astype("int8")
        low, high = (codes + _ZERO_NIBBLE).resized(3, 4, x.shape[3] // 2, 2).unstack(4)
        return (low + 16 * high).astype("uint8")

    def decoded(self, codes: Tensor) -> Tensor:
        if self.scale is None:
            return codes
        if self.bits == 4:
            nibbles = stack([codes % 16, codes / 16], 4).resized(3, 5, 2 * codes.shape[3])
            codes = nibbles.astype("int8") - _ZERO_NIBBLE
        return codes.astype("float32") * self._scales(codes)

    def _scales(self, x: Tensor) -> Tensor:
        assert self.scale is not None
        return self.scale.reshape(*((x.shape[1], 1, -1) if self.scale.size > 1 else ()))


def _coding(name: str, kind: str, scale: Tensor | None, bits: int) -> _Coding:
    if not choose(name, kind, _IS_QUANTIZED):
        return _Coding(None, 32)
    if scale is None:
        raise ValueError(f"its {name} is {kind}, and it has no scale")
    return _Coding(scale, choose("kv_cache_bit_width", bits, {4: 4, 8: 8}))


def _in_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, own: int, shared: int
) -> list[Tensor]:
    """The three, each by batch, heads, tokens and features. They may all come in the query."""
    counts = own, shared, shared
    if key and value:
        parts = [query, key, value]
    else:
        width = query.shape[2] // sum(counts)
        parts = query.split([count * width for count in counts], 2)
    return [
        x.resized(2, 3, n, x.shape[2] // n).transpose(0, 2, 1, 3) for x, n in zip(parts, counts)
    ]


def _turned(
    parts: Sequence[Tensor], cos: Tensor | None, sin: Tensor | None, at: Tensor, interleaved: int
) -> list[Tensor]:
    if cos is None or sin is None:
        raise ValueError("do_rotary is set, and it has no cos_cache and sin_cache")
    options = dict(interleaved=interleaved, rotary_embedding_dim=2 * cos.shape[1])
    return [rotary(x, cos, sin, at, **options) for x in parts]


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """The query heads that share a key head are more rows of its product."""
    batch, heads, tokens, width = q.shape
    rows = q.reshape(batch, k.shape[1], heads // k.shape[1] * tokens, width)
    scores = matmul(rows, transposed(k)).reshape(batch, heads, tokens, k.shape[2])
    return scores * (scale or width**-0.5)


def _mixed(shares: Tensor, v: Tensor) -> Tensor:
    batch, heads, tokens, keys = shares.shape
    rows = shares.reshape(batch, v.shape[1], heads // v.shape[1] * tokens, keys)
    y = matmul(rows, v).reshape(batch, heads, tokens, v.shape[3])
    return y.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * v.shape[3])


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
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: int = 1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
) -> list[Tensor]:
    refuse_inputs(
        query_seqlens=query_lengths, attention_bias=bias if sliding_window_cache else None
    )
    if sliding_window_cache and local_window_size < 1:
        raise ValueError("sliding_window_cache is set, and it has no local_window_size")
    q, k, v = _in_heads(query, key, value, num_heads, kv_num_heads)
    tokens = _Tokens.of(q, last_places + 1, total_length)
    if query_norm and key_norm:
        q = rms_norm(q, query_norm, -1, q_norm_epsilon or qk_norm_epsilon, 1)
        k = rms_norm(k, key_norm, -1, k_norm_epsilon or qk_norm_epsilon, 1)
    if do_rotary:
        q, k = _turned([q, k], cos, sin, positions or tokens.places, rotary_interleaved)

    def cached(past: Tensor | None, new: Tensor, coding: _Coding) -> _Cached:
        new = coding.encoded(new)
        past = past or new.builder.full((*new.shape[:2], 0, new.shape[3]), 0, new.dtype)
        if past.dtype != new.dtype:
            raise ValueError(f"its cache is {past.declared or past.dtype}, not {new.dtype}")
        if sliding_window_cache:
            found = _sliding(past, new, tokens, local_window_size)
        else:
            found = _growing(past, new, tokens)
        return found._replace(rows=coding.decoded(found.rows))

    keys = cached(past_key, k, _coding("k_quant_type", k_quant_type, key_scale, kv_cache_bit_width))
    values = cached(
        past_value, v, _coding("v_quant_type", v_quant_type, value_scale, kv_cache_bit_width)
    )
    scores = _scores(q, keys.rows, scale)
    if softcap:
        scores = (scores / softcap).apply("tanh") * softcap
    if bias:
        scores += bias.slice(3, 0, tokens.total)
    scores = where(tokens.may_see(keys.places, causal, local_window_size), scores, -math.inf)
    if sinks or smooth_softmax == 1:  # one more score, whose weight goes to no value
        sink = (sinks.along(1, 4) if sinks else scores.like(0)).broadcast_to((*scores.shape[:3], 1))
        shares = concat([scores, sink], 3).apply("nn.softmax", axis=3).slice(3, 0, scores.shape[3])
    else:
        shares = scores.apply("nn.softmax", axis=3)
    return [_mixed(shares, values.rows), keys.present, values.present]


@converts("SparseAttention", MICROSOFT)
def _sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total_length: Tensor,
    lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Tensor]:
    """The heads take turns among some patterns of blocks. Scores outside those are masked."""
    q, k, v = _in_heads(query, key, value, num_heads, kv_num_heads)
    tokens = _Tokens.of(q, lengths, total_length)
    if do_rotary:
        q, k = _turned([q, k], cos, sin, tokens.places, rotary_interleaved)
    keys = _growing(past_key, k, tokens)
    values = _growing(past_value, v, tokens)
    patterns = q.builder.constant(_patterns(row_starts.known(), columns.known()))
    by_token = patterns.take(tokens.places / sparse_block_size, 1).moveaxis(0, 1)
    by_head = by_token.take(np.arange(num_heads) % patterns.shape[0], 1)
    allowed = by_head.take(keys.places / sparse_block_size, 3) & tokens.may_see(keys.places, 1, -1)
    scores = where(allowed, _scores(q, keys.rows, scale), -math.inf)
    return [_mixed(scores.apply("nn.softmax", axis=3), values.rows), keys.present, values.present]


def _patterns(row_starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Square masks, from their compressed sparse rows."""
    count = row_starts.shape[1] - 1
    masks = np.zeros((len(columns), count, count), bool)
    for mask, starts, listed in zip(masks, row_starts, columns, strict=True):
        mask[np.repeat(np.arange(count), np.diff(starts)), listed[: starts[-1]]] = True
    return masks
