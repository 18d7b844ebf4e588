"""The values of a model's open sizes that it is tuned for."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.errors import TunerError, suggest
from .graph import Graph
from .layouts import Shape
from .ops.dynamic import LOOP_END
from .sizes import (
    Point,
    Requirement,
    Symbol,
    at,
    is_open,
    nearest_allowed,
    symbols_in,
    usual_point,
    usual_points,
)

Usual = Mapping[str, Sequence[int]]

_BATCH = (1,)
_TOKENS = (16, 64, 128)
_SIDE = (384,)  # of a picture
_FRAMES = (256,)
_SAMPLES = (16000,)  # of sound
_MOST_MISSES = 4  # a search that finds nothing takes a while
_DECODED = (1, 64)  # the tokens of a step, and of a prompt
_CACHE = "past|cache"
_BY_NAME = {
    "batch": _BATCH,
    f"{_CACHE}|total": (128,),
    "token|seq": _TOKENS,
    "height|width": _SIDE,
    "samples": _SAMPLES,
}


def with_usual(graph: Graph, given: Usual | None) -> Graph:
    """The graph, whose symbols have those usual values, or else sensible ones that it takes."""
    given = {name: tuple(sorted(set(values))) for name, values in (given or {}).items()}
    names = list(usual_of(graph))
    for name in (name for name in given if name not in names):
        listing = f"its open sizes are {', '.join(names)}" if names else "all its sizes are fixed"
        raise TunerError(
            f"the model has no open size {name!r}{suggest(name, names) or f'; {listing}'}"
        )
    if not names:
        return graph
    guessed = _alike(graph, dict(reversed(list(_guesses(graph)))))
    wanted = usual_of(graph) | guessed | given
    free = set(names) - given.keys()
    sizes = [Symbol(name, values).size for name, values in wanted.items()]
    points = [usual_point(sizes), *usual_points(sizes)] if free else []
    found = [likely_point(graph, point, free) or point for point in points]
    usual = {name: tuple(sorted({point[name] for point in found})) for name in free} | given
    middle = {name: values[len(values) // 2] for name, values in usual.items()}
    if free and (point := likely_point(graph, middle, free) or middle) != middle:
        usual |= {name: (point[name],) for name in free}  # they do not go together in every way
        middle = point
    # The other points only weigh prices, and may be left out.
    for unmet in (need for need in caller_requirements(graph) if at(need.gap, middle)):
        name = symbols_in(unmet.gap)[0].name
        raise TunerError(
            f"{unmet.refusal(middle)}; give values that it takes, as in --usual {name}=N"
        )
    return graph.with_symbols(lambda old: replace(old, usual=usual.get(old.name, old.usual)).size)


def caller_requirements(graph: Graph) -> list[Requirement]:
    """What the shapes of the inputs must meet, whatever their values are."""
    chosen = set(graph.symbols)
    return [need for need in graph.requirements if chosen.issuperset(symbols_in(need.gap))]


def likely_point(graph: Graph, wanted: Point, free: Collection[str]) -> dict[str, int] | None:
    """A point near `wanted` that the graph takes, on as many of its paths as can be."""
    met = caller_requirements(graph)
    point = nearest_allowed(met, wanted, free)
    if point is None or not graph.needs_program:
        return point
    misses = 0
    for need in _all_requirements(graph):
        gap = at(need.gap, point)
        if is_open(gap) or misses == _MOST_MISSES:
            continue
        if moved := nearest_allowed([*met, need], point, free) if gap else point:
            point = moved
            met.append(need)
        else:
            misses += 1
    return point


def usual_of(graph: Graph) -> dict[str, tuple[int, ...]]:
    return {symbol.name: symbol.usual for symbol in graph.symbols + graph.measured}


def at_usual_sizes(graph: Graph) -> Graph:
    """The graph with each open size fixed at its middle usual value."""
    point = usual_point(graph.input_types())
    return graph.with_symbols(lambda symbol: point[symbol.name]) if point else graph


def _alike(graph: Graph, guessed: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Of two sizes that broadcast with each other, both get the smaller guess."""
    for need in _all_requirements(graph):
        match symbols_in(need.gap):
            case [a, b] if {a.name, b.name} <= guessed.keys() and "broadcast" in repr(need.gap):
                if not at(need.gap, {a.name: b.size}):
                    guessed[a.name] = guessed[b.name] = min(guessed[a.name], guessed[b.name])
    return guessed


def _all_requirements(graph: Graph) -> list[Requirement]:
    inner = (need for node in graph.nodes for side in node.attrs.get("needs", ()) for need in side)
    return [*graph.requirements, *inner]


def _recurrences(graph: Graph) -> Iterator[Shape]:
    """The steps and the batch of each loop that carries a matrix, as a recurrent layer does."""
    for node in (node for node in graph.nodes if node.op == LOOP_END):
        for shape, dtype in node.attrs["types"][:1]:
            if len(shape) == 2 and "float" in dtype:
                yield node.attrs["trips"], shape[0]


def _guesses(graph: Graph) -> Iterator[tuple[str, tuple[int, ...]]]:
    """By a size's name, or else by the axis at which it stands."""
    has_cache = any(re.search(_CACHE, symbol.name.lower()) for symbol in graph.symbols)
    recurrences = set(_recurrences(graph))
    for shape, dtype in graph.input_types().values():
        batch_axis = 1 if shape and shape[:2] in recurrences else 0
        for axis, size in enumerate(shape or ()):
            symbol: Symbol | None = getattr(size, "symbol", None)
            if symbol is None or shape is None:
                continue
            named = (v for words, v in _BY_NAME.items() if re.search(words, symbol.name.lower()))
            by_place: tuple[int, ...]
            if axis == batch_axis and len(shape) > 1:
                by_place = _BATCH
            elif axis < batch_axis:
                by_place = _TOKENS
            elif len(shape) > 3:
                by_place = _SIDE
            elif "float" not in dtype:
                by_place = _TOKENS
            else:
                by_place = _SAMPLES if len(shape) < 3 or shape[1] == 1 else _FRAMES
            values = next(named, by_place)
            yield symbol.name, _DECODED if has_cache and values is _TOKENS else values
