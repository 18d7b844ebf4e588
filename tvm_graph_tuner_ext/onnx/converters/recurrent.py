"""RNN, GRU and LSTM: as a loop, or for few steps and for a module, written out."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...graph.builder import Tensor, concat, stack, where
from ...graph.graph import check_size
from ...graph.layouts import Shape
from ..blocks import Step, repeated, repeats, row_of
from ..draft import draft_of
from . import arithmetic
from .indexing import reverse_sequences
from .products import matmul, transposed
from .table import choose, converts

Activation = Callable[[Tensor], Tensor]


class Cell(NamedTuple):
    project: Activation  # all that rows of the input go through before they meet a state
    # From those and the states to the next states, the hidden one first.
    step: Callable[..., list[Tensor]]
    joined_step: Callable[..., list[Tensor]] | None = None  # both, with one product


class QuantizedWeight(NamedTuple):
    """Its product rounds the other operand to bytes."""

    product: Activation
    shape: Shape  # outputs by inputs


# Each with how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (lambda x: x.apply("nn.relu"), 0),
    "tanh": (lambda x: x.apply("tanh"), 0),
    "sigmoid": (lambda x: x.apply("sigmoid"), 0),
    "softsign": (arithmetic.softsign, 0),
    "softplus": (arithmetic.softplus, 0),
    "leakyrelu": (arithmetic.leaky_relu, 1),
    "thresholdedrelu": (arithmetic.thresholded_relu, 1),
    "elu": (arithmetic.elu, 1),
    "hardsigmoid": (arithmetic.hard_sigmoid, 2),
    "affine": (arithmetic.affine, 2),
    "scaledtanh": (arithmetic.scaled_tanh, 2),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    supplies = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function, count = choose("activations", name.lower(), _ACTIVATIONS)
        wanted = list(supplies)[:count]
        yield partial(function, **{key: supplies[key].pop(0) for key in wanted if supplies[key]})


def activation_of(name: str, alphas: Sequence[float], betas: Sequence[float]) -> Activation:
    return next(_activations([name], alphas, betas))


def _linear(x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return weight.product(x)
    if weight.is_constant and not x.is_constant and x.size and weight.size:
        return x.apply("nn.dense", weight)  # every step then holds the same constant
    return matmul(x, transposed(weight))


def _rnn_cell(w: Tensor, r: Tensor, biases: list[Tensor], limit: Activation, f: Activation) -> Cell:
    bias = biases[0] + biases[1]
    return Cell(lambda x: _linear(x, w) + bias, lambda x, h: [f(limit(x + _linear(h, r)))])


def _gru_cell(
    w: Tensor,
    r: Tensor,
    biases: list[Tensor],
    limit: Activation,
    f: Activation,
    g: Activation,
    *,
    linear_before_reset: int,
) -> Cell:
    size = r.shape[1]
    gate_weight, state_weight = r.split([2 * size, size], 0)
    gate_bias, state_bias = biases[1].split([2 * size, size], 0)

    def step(x: Tensor, h: Tensor) -> list[Tensor]:
        given = x.split([size] * 3, 1)
        if linear_before_reset:
            kept = (_linear(h, r) + biases[1]).split([size] * 3, 1)
        else:
            kept = (_linear(h, gate_weight) + gate_bias).split([size] * 2, 1)
        update, reset = (f(limit(given[i] + kept[i])) for i in (0, 1))
        if linear_before_reset:
            old = reset * kept[2]
        else:
            old = _linear(reset * h, state_weight) + state_bias
        return [(1 - update) * g(limit(given[2] + old)) + update * h]

    return Cell(lambda x: _linear(x, w) + biases[0], step)


def _lstm_cell(
    w: Any,
    r: Any,
    biases: list[Tensor],
    limit: Activation,
    f: Activation,
    g: Activation,
    output: Activation,
    *,
    input_forget: int,
    peepholes: Tensor | None,
) -> Cell:
    bias = biases[0] + biases[1]
    size = r.shape[1]
    peeps = peepholes.split([size] * 3, 0) if peepholes else None

    def by_gate(x: Tensor) -> list[Tensor]:
        return x.split([size] * 4, 1)

    def gated(sums: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        def gate(i: int, state: Tensor) -> Tensor:
            return f(limit(sums[i] + peeps[i] * state if peeps else sums[i]))

        entry = gate(0, c)
        c = (1 - entry if input_forget else gate(2, c)) * c + entry * g(limit(sums[3]))
        return [gate(1, c) * output(c), c]

    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        # Added gate by gate, the step's row is read where it lies.
        return gated([a + b for a, b in zip(by_gate(_linear(h, r)), by_gate(x))], c)

    def joined_step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        return gated(by_gate(_linear(concat([x, h], 1), both) + bias), c)

    if isinstance(w, QuantizedWeight):
        return Cell(lambda x: _linear(x, w) + bias, step)
    both = concat([w, r], 1)
    return Cell(lambda x: _linear(x, w) + bias, step, joined_step)


def _run(
    cell: Cell, x: Tensor, states: list[Tensor], lengths: Tensor | None, at_once: bool
) -> list[Tensor]:
    """The hidden state at every step, then the last states.

    All the inputs are projected `at_once` if that is asked for, or if the steps are a loop.
    """
    draft = draft_of(x)
    steps, batch, features = x.shape
    is_loop = not steps or repeats(draft, steps)
    advance = cell.step
    if is_loop or at_once:
        x = cell.project(x.reshape(steps * batch, features))
        x = x.reshape(steps, batch, x.shape[1])
    else:
        advance = cell.joined_step or (lambda row, *old: cell.step(cell.project(row), *old))

    def one_step(time: Any, row: Tensor, old: Sequence[Tensor]) -> Step:
        new = advance(row, *old)
        if lengths is None:
            return Step(new, new[:1])
        live = lengths.reshape(-1, 1) > time
        return Step([where(live, a, b) for a, b in zip(new, old)], [where(live, new[0], 0)])

    def body(counter: Tensor, old: Sequence[Tensor]) -> Step:
        time = counter.astype(lengths.dtype) if lengths else None
        return one_step(time, row_of(x, 0, counter), old)

    if is_loop:
        states = [draft.with_shape(state, (batch, state.shape[1])) for state in states]
        states, (every,) = repeated(draft, steps, states, body)
    else:
        check_size(10 * steps)
        hidden: list[Tensor] = []
        for time, row in enumerate(x.unstack(0)):
            step = one_step(time, row, states)
            states = list(step.states)
            hidden += step.rows
        every = stack(hidden, 0)
    if lengths:  # an empty sequence has no state
        states = [where(lengths.reshape(-1, 1) > 0, state, 0) for state in states]
    return [every, *states]


def _layer(make_cell: Callable[..., Cell], defaults: list[str]) -> Callable[..., list[Tensor]]:
    def convert(
        x: Tensor,
        w: Any,
        r: Any,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        memory: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        input_forget: int | None = None,  # of LSTM alone
        linear_before_reset: int = 0,  # of GRU alone
    ) -> list[Tensor]:
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        backward = choose("direction", direction, ways)
        is_quantized = isinstance(w, list)
        w, r = (each if is_quantized else each.unstack(0) for each in (w, r))
        gates, size = r[0].shape
        if hidden_size not in (None, size) or len(backward) != len(w):
            raise ValueError("its hidden_size or direction does not suit its weights")
        x = x.moveaxis(layout, 0)
        initial = [hidden, memory][: 1 + (make_cell is _lstm_cell)]
        zeros = x.builder.full((len(backward), x.shape[1], size), 0, x.dtype)
        starts = [state.moveaxis(layout, 0) if state else zeros for state in initial]
        b = b or x.like(np.zeros((len(backward), 2 * gates)))
        if lengths and lengths.array is not None and (lengths.array == x.shape[0]).all():
            lengths = None
        named = activations or defaults * len(backward)
        functions = list(_activations(named, activation_alpha, activation_beta))

        def limit(y: Tensor) -> Tensor:
            return y if clip is None else y.clip(-clip, clip)

        def flipped(y: Tensor, is_backward: bool) -> Tensor:
            if is_backward and lengths:
                return reverse_sequences(y, lengths, batch_axis=1, time_axis=0)
            return y.slice(0, None, None, -1 if is_backward else 1)

        results = []
        for i, is_backward in enumerate(backward):
            extras: dict[str, Any] = {}
            if make_cell is _lstm_cell:
                extras.update(
                    input_forget=input_forget, peepholes=peepholes and peepholes.unstack(0)[i]
                )
            elif make_cell is _gru_cell:
                extras.update(linear_before_reset=linear_before_reset)
            own = functions[i * len(defaults) :][: len(defaults)]
            weights = w[i], r[i], b.reshape(-1, gates).unstack(0)[2 * i : 2 * i + 2]
            cell = make_cell(*weights, limit, *own, **extras)
            states = [s.unstack(0)[i] for s in starts]
            every, *last = _run(cell, flipped(x, is_backward), states, lengths, is_quantized)
            results.append([flipped(every, is_backward), *last])
        every, *last = (stack(parts, parts[0].rank - 2) for parts in zip(*results))
        return [every.moveaxis(2, 0) if layout else every, *(s.moveaxis(0, layout) for s in last)]

    return convert


converts("RNN")(_layer(_rnn_cell, ["Tanh"]))
converts("GRU")(_layer(_gru_cell, ["Sigmoid", "Tanh"]))
lstm = converts("LSTM")(_layer(_lstm_cell, ["Sigmoid", "Tanh", "Tanh"]))
