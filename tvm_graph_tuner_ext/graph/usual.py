"""The values of a model's open sizes that it is tuned for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.errors import TunerError, suggest
from .graph import Graph
from .sizes import Requirement, Symbol, at, nearest_allowed, symbols_in, usual_point, usual_points

Usual = Mapping[str, Sequence[int]]

_BATCH = (1,)
_TOKENS = (16, 64, 128)
_SIDE = (384,)  # of a picture
_FRAMES = (256,)
_SAMPLES = (16000,)  # of sound
_BY_NAME = {
    "batch": _BATCH,
    "past|cache": (128,),
    "token|seq": _TOKENS,
    "height|width": _SIDE,
    "samples": _SAMPLES,
}


def with_usual(graph: Graph, given: Usual | None) -> Graph:
    """The graph, whose symbols have those usual values, or else sensible ones that it takes."""
    given = {name: tuple(sorted(set(values))) for name, values in (given or {}).items()}
    names = [symbol.name for symbol in graph.symbols]
    for name in (name for name in given if name not in names):
        listing = f"its open sizes are {', '.join(names)}" if names else "all its sizes are fixed"
        raise TunerError(
            f"the model has no open size {name!r}{suggest(name, names) or f'; {listing}'}"
        )
    if not names:
        return graph
    guessed = dict(reversed(list(_guesses(graph))))
    graph = _tuned_for(graph, guessed | given)
    free = set(names) - given.keys()
    allowed = {name: set[int]() for name in free}
    for point in [usual_point(graph.input_types()), *usual_points(graph.input_types())]:
        found = nearest_allowed(graph.requirements, point, free) or point
        for name in free:
            allowed[name].add(found[name])
    graph = _tuned_for(graph, {name: sorted(values) for name, values in allowed.items()} | given)
    if _first_unmet(graph):  # the values do not go together in every way
        point = usual_point(graph.input_types())
        point = nearest_allowed(graph.requirements, point, free) or point
        graph = _tuned_for(graph, {name: [point[name]] for name in free} | given)
    if unmet := _first_unmet(graph):
        refusal = unmet.refusal(usual_point(graph.input_types()))
        name = symbols_in(unmet.gap)[0].name
        raise TunerError(f"{refusal}; give values that it takes, as in --usual {name}=N")
    return graph


def usual_of(graph: Graph) -> dict[str, tuple[int, ...]]:
    return {symbol.name: symbol.usual for symbol in graph.symbols}


def at_usual_sizes(graph: Graph) -> Graph:
    """The graph with each open size fixed at its middle usual value."""
    point = usual_point(graph.input_types())
    return graph.with_symbols(lambda symbol: point[symbol.name]) if point else graph


def _tuned_for(graph: Graph, usual: Usual) -> Graph:
    return graph.with_symbols(lambda old: replace(old, usual=tuple(usual[old.name])).size)


def _first_unmet(graph: Graph) -> Requirement | None:
    """Of the middle point alone. The others only weigh prices, and may be left out."""
    point = usual_point(graph.input_types())
    return next((each for each in graph.requirements if at(each.gap, point)), None)


def _guesses(graph: Graph) -> Iterator[tuple[str, tuple[int, ...]]]:
    """By a size's name, or else by the axis at which it stands."""
    for shape, dtype in graph.input_types().values():
        for axis, size in enumerate(shape or ()):
            symbol: Symbol | None = getattr(size, "symbol", None)
            if symbol is None or shape is None:
                continue
            named = (v for words, v in _BY_NAME.items() if re.search(words, symbol.name.lower()))
            by_place: tuple[int, ...]
            if axis == 0 and len(shape) > 1:
                by_place = _BATCH
            elif len(shape) > 3:
                by_place = _SIDE
            elif "float" not in dtype:
                by_place = _TOKENS
            else:
                by_place = _SAMPLES if len(shape) < 3 or shape[1] == 1 else _FRAMES
            yield symbol.name, next(named, by_place)
