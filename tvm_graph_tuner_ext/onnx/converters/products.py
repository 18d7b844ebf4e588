"""Matrix products, Einsum and attention."""

import math
import operator
import re
from functools import reduce

import numpy as np

from ...graph.builder import Tensor, concat, stack, where
from ...graph.sizes import broadcast, is_open
from ..draft import draft_of
from .reductions import largest, position_of
from .table import choose, converts


@converts("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


def matmul(a: Tensor, b: Tensor, out_dtype: str = "") -> Tensor:
    """It multiplies as numpy does. With one constant matrix it is a dense layer."""
    if a.dtype != b.dtype or not a.rank or not b.rank:
        raise ValueError(f"a {a.dtype} {a.shape} cannot be multiplied by a {b.dtype} {b.shape}")
    draft = draft_of(a)
    batch = draft.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    a = a if a.rank > 1 else a.reshape(1, -1)
    b = b if b.rank > 1 else b.reshape(-1, 1)
    if is_open((a.shape, b.shape)):
        depth = min(a.shape[-1], b.shape[-2], key=is_open)
        a = draft.with_shape(a, (*a.shape[:-1], depth))
        b = draft.with_shape(b, (*b.shape[:-2], depth, b.shape[-1]))
        if not a.size or not b.size:
            return draft.full(shape, 0, out_dtype or a.dtype)
    if not a.size or not b.size or (a.array is not None and b.array is not None):
        arrays = (np.zeros(x.shape) if x.array is None else x.array for x in (a, b))
        dtype = out_dtype or a.dtype
        return a.builder.constant(np.matmul(*(array.astype(dtype) for array in arrays))).reshape(
            *shape
        )
    if math.prod(b.shape[:-2]) != 1:
        a, b = (
            x.broadcast_to(batch + x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])
            for x in (a, b)
        )
    elif b.is_constant:
        rows = a.reshape(-1, a.shape[-1])
        weight = draft.untransposed(b) or b.reshape(*b.shape[-2:]).transpose(1, 0)
        return rows.apply("nn.dense", weight, out_dtype=out_dtype).reshape(*shape)
    else:
        a = a.reshape(1, -1, a.shape[-1])
        b = b.reshape(1, *b.shape[-2:])
    return a.apply("matmul", b, out_dtype=out_dtype).reshape(*shape)


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    y = matmul(transposed(a, transA), transposed(b, transB))
    y = y if alpha == 1 else _scaled(y, alpha)
    return y + (c if beta == 1 else _scaled(c, beta)) if c and c.size and beta else y


def transposed(x: Tensor, asked: int = 1) -> Tensor:
    return x.moveaxis(-1, -2) if asked and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor if x.is_float else (x.astype("float64") * factor).astype(x.dtype)


@converts("Det")
def _determinant(x: Tensor) -> Tensor:
    """Gaussian elimination. Each step swaps the row with the largest first entry to the top."""
    batch = x.shape[:-2]
    size = x.shape[-1]
    if x.shape[-2] != size:
        raise ValueError(f"a matrix of shape {x.shape[-2:]} is not square")
    x = x.reshape(-1, size, size)
    product = x.like(1)
    for left in range(size, 1, -1):
        sizes = abs(x.slice(2, 0, 1))
        place = position_of(sizes.reduce("max", [1]), sizes, 1)
        chosen = place.equals(np.arange(left)[:, None])
        pivot, top = where(chosen, x, 0).reduce("sum", [1]).split([1, left - 1], 2)
        firsts, rest = where(chosen, x.slice(1, 0, 1), x).slice(1, 1, None).split([1, left - 1], 2)
        product *= where(place.equals(0), pivot, -pivot)
        x = rest - firsts / where(pivot.equals(0), 1, pivot) * top
    return (product * x).reshape(*batch)


@converts("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not re.fullmatch(r"([a-zA-Z,]|\.\.\.)*", left + right) or left.count(",") + 1 != len(
        operands
    ):
        raise ValueError(f"its equation {equation!r} does not suit {len(operands)} inputs")
    terms = left.split(",")
    # The axes under an ellipsis get letters that no equation has, counted from the last.
    unnamed = [x.rank - len(term) + 3 if "." in term else 0 for x, term in zip(operands, terms)]
    spare = "".join(chr(0x100 + i) for i in range(max(unnamed)))
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, unnamed)]
    once = "".join(
        sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    )
    result = right.replace("...", spare) if arrow else spare + once

    x, letters = _without(operands[0], terms[0], "".join(terms[1:]) + result)
    for i in range(1, len(operands)):
        later = "".join(terms[i + 1 :]) + result
        x, letters = _contracted(
            x, letters, *_without(operands[i], terms[i], letters + later), later
        )
    return x.transpose(*map(letters.index, result))


def _without(x: Tensor, letters: str, needed: str) -> tuple[Tensor, str]:
    """Take diagonals for repeated letters, and sum over the letters that nothing else has."""
    if len(letters) != x.rank:
        raise ValueError(f"its equation does not suit an input of shape {x.shape}")
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        first = letters.index(repeated[0])
        last = letters.rindex(repeated[0])
        size = x.shape[first]
        square = x.moveaxis(last, first + 1).resized(first, first + 2, size * size)
        if is_open(size):
            x = square.take(x.builder.arange(size) * (size + 1), first)
        else:
            x = square.slice(first, None, None, size + 1)
        letters = letters[:last] + letters[last + 1 :]
    spare = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return x.reduce("sum", spare, keepdims=False), "".join(c for c in letters if c in needed)


def _contracted(a: Tensor, of_a: str, b: Tensor, of_b: str, needed: str) -> tuple[Tensor, str]:
    shared = [letter for letter in of_a if letter in of_b]
    batch, inner = ([c for c in shared if (c in needed) == kept] for kept in (True, False))
    rows, columns = ([c for c in letters if c not in shared] for letters in (of_a, of_b))
    sizes = dict(zip(of_a, a.shape))
    sizes |= {c: broadcast(sizes.get(c, 1), n) for c, n in zip(of_b, b.shape)}

    def stacked(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        order = [letter for group in groups for letter in group]
        x = x.transpose(*map(letters.index, order)).broadcast_to([sizes[c] for c in order])
        return x.reshape(*(math.prod(sizes[c] for c in group) for group in groups))

    y = matmul(stacked(a, of_a, batch, rows, inner), stacked(b, of_b, batch, inner, columns))
    letters = "".join(batch + rows + columns)
    return y.reshape(*(sizes[c] for c in letters)), letters


def _heads(x: Tensor, count: int | None) -> Tensor:
    """Batch, heads, positions and features."""
    if x.rank == 4:
        return x
    if not count:
        raise ValueError("it needs q_num_heads and kv_num_heads for inputs of three axes")
    return x.resized(2, 3, count, -1).transpose(0, 2, 1, 3)


def _sees_a_key(conditions: list[Tensor]) -> Tensor | None:
    """Whether each query sees any key, or None if all do. The masks alone tell it, since
    a softmax that is NaN for another reason must stay so."""
    if not conditions:
        return None
    allowed = reduce(operator.and_, conditions)
    sees = largest(allowed.resized(0, 0, *[1] * (4 - allowed.rank)), [3])
    return None if sees.array is not None and sees.array.all() else sees


# The softmax is never in less than float32, so any `softmax_precision` short of double is met.
@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    q = _heads(query, q_num_heads)
    k = _heads(key, kv_num_heads)
    v = _heads(value, kv_num_heads)
    if past_key and past_value:
        k = concat([past_key, k], 2)
        v = concat([past_value, v], 2)
    batch, heads, queries, features = q.shape
    keys = k.shape[2]
    # The query heads that share a key head are more rows of its product.
    scores = matmul(q.reshape(batch, k.shape[1], -1, features), transposed(k))
    if scale is None and is_open(features):
        scores *= scores.like(features).apply("rsqrt")
        scale = 1.0
    scores = scores.reshape(batch, heads, queries, keys) * (
        features**-0.5 if scale is None else scale
    )
    capped = (scores / softcap).apply("tanh") * softcap if softcap else scores

    places = q.builder.arange(keys)
    ends = lengths.reshape(-1, 1, 1, 1) if lengths else None
    first = places.like(past_key.shape[2] if past_key else ends - queries if ends else 0)
    ahead = places - (first + q.builder.arange(queries).along(0, 2))
    conditions = []
    if is_causal:
        conditions.append(ahead <= 0)
    if right_window_size >= 0:
        conditions.append(ahead <= right_window_size)
    if ends:
        conditions.append(places < ends)
    if left_window_size >= 0:
        conditions.append(ahead >= -left_window_size)
    biased = capped
    if mask:
        draft_of(q).require_at_least(keys, mask.shape[-1])
        missing = [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])]
        if mask.dtype == "bool":
            conditions.append(mask.astype("uint8").pad(missing) > 0)
        else:
            if mask.shape[-1] != keys:
                conditions.append(places < mask.shape[-1])
            biased += mask.astype(q.dtype).pad(missing)
    for condition in conditions:
        biased = where(condition, biased, -math.inf)

    wide = biased.astype("float64") if softmax_precision == 11 else biased
    shares = wide.apply("nn.softmax", axis=3).astype(q.dtype)
    y = matmul(shares.astype(v.dtype).reshape(batch, v.shape[1], -1, keys), v).astype(q.dtype)
    y = y.reshape(batch, heads, queries, -1)
    order = (0, 1, 2, 3) if query.rank == 4 else (0, 2, 1, 3)
    y = y.transpose(*order)
    if mask and mask.dtype != "bool":
        conditions.append(~mask.pad(missing).equals(-math.inf))
    if (sees := _sees_a_key(conditions)) is not None:  # a query that may see nothing gives zeros
        shares = where(sees, shares, 0)
        y = where(sees.transpose(*order), y, 0)
    y = y if query.rank == 4 else y.resized(2, 4, -1)
    stages = dict(enumerate((scores, capped, biased, shares)))
    return [y, k, v, choose("qk_matmul_output_mode", qk_matmul_output_mode, stages)]


@converts("RotaryEmbedding")
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    y = _heads(x, num_heads)
    half = (rotary_embedding_dim or y.shape[3]) // 2
    cos, sin = ((t.take(positions, 0) if positions else t).slice(2, 0, half) for t in (cos, sin))
    cos = cos.resized(1, 1, 1)
    sin = sin.resized(1, 1, 1)
    turning, rest = y.split([2 * half, y.shape[3] - 2 * half], 3)
    axis, pairs = (4, (half, 2)) if interleaved else (3, (2, half))
    a, b = turning.resized(3, 4, *pairs).unstack(axis)
    y = concat([stack([a * cos - b * sin, a * sin + b * cos], axis).resized(3, 5, -1), rest], 3)
    return y if x.rank == 4 else y.transpose(0, 2, 1, 3).reshape(*x.shape)
