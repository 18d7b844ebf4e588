"""The ops that draw random numbers, afresh in each call."""

import math
from collections.abc import Callable, Sequence

from ...graph.builder import Tensor
from ...graph.ops.dynamic import ENTROPY
from .. import draws
from ..number_types import cast, held_as, type_name
from .table import NodeView, converts


def _drawn(
    kind: Callable[[Tensor], Tensor], shape: Sequence[int], seed: float | None, node: NodeView
) -> Tensor:
    draft = node.draft
    (entropy,) = draft.apply(ENTROPY)
    model_seed, call = entropy.unstack(0)
    site = draws.site_within(draft.constant(0, "int64"), node.path)
    places = draft.arange(math.prod(shape))
    bits = draws.random_bits(model_seed, call, site, draws.label_of(node.outputs), seed, places)
    return kind(bits).reshape(*shape)


def _type_for(like: Tensor | None, dtype: int | None) -> str:
    return (like.declared or like.dtype) if like and dtype is None else type_name(dtype or 1)


@converts("RandomNormal RandomNormalLike")
def _normal(
    like: Tensor | None = None,
    *,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    node: NodeView,
) -> Tensor:
    name = _type_for(like, dtype)
    x = _drawn(draws.normal, like.shape if like else shape, seed, node)
    return cast(x.astype(held_as(name)) * scale + mean, name)


@converts("RandomUniform RandomUniformLike")
def _uniform(
    like: Tensor | None = None,
    *,
    low: float,
    high: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    node: NodeView,
) -> Tensor:
    name = _type_for(like, dtype)
    x = _drawn(draws.uniform, like.shape if like else shape, seed, node)
    return cast(x.astype(held_as(name)) * (high - low) + low, name)


@converts("Bernoulli")
def _bernoulli(
    x: Tensor, *, dtype: int | None = None, seed: float | None = None, node: NodeView
) -> Tensor:
    return cast(_drawn(draws.uniform, x.shape, seed, node).astype(x.dtype) < x, _type_for(x, dtype))


@converts("Multinomial")
def _multinomial(
    x: Tensor, *, dtype: int, sample_size: int, seed: float | None = None, node: NodeView
) -> Tensor:
    """It takes the logarithms of the odds. A draw is how many of their running sums it reaches."""
    batch, classes = x.shape
    sums = x.astype("float64").apply("nn.softmax", axis=1).apply("cumsum", axis=1)
    shares = _drawn(draws.uniform, (batch, sample_size, 1), seed, node).astype("float64")
    reached = sums.reshape(batch, 1, classes) <= shares
    return cast(
        reached.astype("int64").reduce("sum", [2], False).minimum(classes - 1), type_name(dtype)
    )
