"""Mixtures of experts. Each expert is two dense layers, on the tokens that chose it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...graph.builder import Tensor, concat, where
from ...graph.ops.quantized import unpacked
from ..draft import Unsupported, draft_of
from . import arithmetic
from .narrow_weights import IN_BYTES, widened
from .products import matmul
from .selection import true_places
from .table import MICROSOFT, choose, converts

_LONGEST_BLOCK = 128  # where a whole row has one scale


class Layer(NamedTuple):
    weight: Callable[[int], Tensor]  # an expert's, as outputs by inputs
    bias: Tensor | None

    def apply(self, x: Tensor, expert: int) -> Tensor:
        y = matmul(x, self.weight(expert).transpose(1, 0))
        return y + self.bias.take(np.array(expert), 0) if self.bias else y


class Activation(NamedTuple):
    name: str
    alpha: float
    beta: float
    limit: float
    fusion: int  # 1 where gates and values take turns in a row, and 2 where they are its halves

    def apply(self, x: Tensor, value: Tensor | None) -> Tensor:
        if self.name != "swiglu":
            functions: dict[str, Callable[[Tensor], Tensor]] = {
                "relu": lambda y: y.apply("nn.relu"),
                "gelu": lambda y: arithmetic.gelu(y, "tanh"),
                "silu": arithmetic.swish,
                "identity": lambda y: y,
            }
            y = choose("activation_type", self.name, functions)(x)
            return y * value if value else y
        if value is None:
            half = x.shape[1] // 2
            x, value = (
                x.split([half] * 2, 1) if self.fusion == 2 else x.resized(1, 2, half, 2).unstack(2)
            )
        gate = arithmetic.swish(x.minimum(self.limit), self.alpha)
        return gate * (value.clip(-self.limit, self.limit) + self.beta)


def _mixture(
    x: Tensor,
    scores: Tensor,
    layers: list[Layer],
    activation: Activation,
    count: int,
    normalises: int,
) -> Tensor:
    """The results of all the experts lie in a row, from which each token takes its own."""
    draft = draft_of(x)
    first, last, *beside = layers
    tokens = x.reshape(x.size // x.shape[-1], x.shape[-1])
    scores = draft.with_shape(scores, (tokens.shape[0], scores.shape[1]))
    chosen = scores.apply("argsort", axis=1).slice(1, -count, None)  # a later expert wins a tie
    is_chosen = chosen.resized(2, 2, 1).equals(np.arange(scores.shape[1]))
    shares = where(is_chosen, scores.apply("nn.softmax", axis=1).resized(1, 1, 1), 0).reduce(
        "sum", [2]
    )
    if normalises:
        shares /= shares.reduce("sum", [1])
    choices = chosen.reshape(chosen.size)
    results = []
    for expert in range(scores.shape[1]):
        places = true_places(choices.equals(expert), usual=1) / count
        rows = tokens.apply("take", places, axis=0, mode="fast")
        value = beside[0].apply(rows, expert) if beside else None
        results.append(last.apply(activation.apply(first.apply(rows, expert), value), expert))
    order = choices.apply("argsort").apply("argsort").reshape(*chosen.shape)
    own = concat(results, 0).apply("take", order, axis=0, mode="fast")
    return (own * shares).reduce("sum", [1], False).reshape(*x.shape)


def _converter(read_layers: Callable[..., list[Layer]]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor,
        scores: Tensor,
        *weights: Any,
        k: int = 1,
        activation_type: str = "relu",
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        swiglu_fusion: int = 0,
        swiglu_limit: float = math.inf,
        normalize_routing_weights: int = 0,
        use_sparse_mixer: int = 0,
        expert_weight_bits: int = 4,  # this and the rest are QMoE's alone
        block_size: int = 0,
        quant_type: str = "int",
        accuracy_level: int = 0,
        weights_prepacked: int = -1,
    ) -> Tensor:
        choose("use_sparse_mixer", use_sparse_mixer, {0: None})
        choose("quant_type", quant_type, {"int": None})
        choose("weights_prepacked", weights_prepacked, dict.fromkeys((-1, 0)))
        choose("expert_weight_bits", expert_weight_bits, dict.fromkeys((2, 4, 8)))
        layers = read_layers(
            [*weights, *[None] * 12], expert_weight_bits, accuracy_level == IN_BYTES
        )
        numbers = activation_alpha, activation_beta, swiglu_limit, swiglu_fusion
        return _mixture(
            x, scores, layers, Activation(activation_type, *numbers), k, normalize_routing_weights
        )

    return convert


def _float_layers(inputs: list[Any], bits: int, rounds: bool) -> list[Layer]:
    def layer(weights: Tensor, bias: Tensor | None) -> Layer:
        return Layer(lambda expert: weights.take(np.array(expert), 0), bias)

    return [layer(*inputs[i : i + 2]) for i in (0, 2, 4) if inputs[i]]


def _quantized_layers(inputs: list[Any], bits: int, rounds: bool) -> list[Layer]:
    """Each has its codes, scales and bias. The zero points of all three follow."""
    if any(inputs[12:]):
        raise Unsupported(
            "its router_weights and global scales are not supported", "leave them out"
        )

    def layer(codes: Tensor, scales: Tensor, bias: Tensor | None, zeros: Tensor | None) -> Layer:
        experts, outputs, length = codes.shape
        columns = length * 8 // bits
        blocks = scales.size // (experts * outputs)
        repeats = 1 if blocks > 1 else columns // math.gcd(columns, _LONGEST_BLOCK)
        shape = experts, outputs, blocks
        points = np.full(shape, 2 ** (bits - 1))
        if zeros:
            points = unpacked(zeros.known(), bits)[..., : scales.shape[-1]].reshape(shape)
        points, factors = (x.repeat(repeats, 2) for x in (points, scales.known().reshape(shape)))
        block = columns // (blocks * repeats)

        def weight(i: int) -> Tensor:
            own = scales.like(factors[i])
            return widened(
                codes.known()[i], own, points[i], bits, block, columns, rounds and blocks > 1
            )

        return Layer(weight, bias)

    parts = ((*inputs[3 * i : 3 * i + 3], inputs[9 + i]) for i in range(3))
    return [layer(*part) for part in parts if part[0]]


converts("MoE", MICROSOFT)(_converter(_float_layers))
converts("QMoE", MICROSOFT)(_converter(_quantized_layers))
