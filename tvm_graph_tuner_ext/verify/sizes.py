"""The values of open sizes at which a library is checked."""

from collections.abc import Iterator, Mapping, Sequence

from ..graph.graph import Graph
from ..graph.sizes import Point, Symbol, usual_point
from ..graph.usual import likely_point

# The smallest, one past each register tile and each vector, and one past some whole vectors.
_LENGTHS = (*range(1, 18), 33, 65)
_COUNTS = (1, 2, 3)
_FEW = 4  # a size that is usually this small, such as a batch, only takes the counts


def other_points(graph: Graph) -> list[dict[str, int]]:
    """Distinct points that the graph takes, beside the usual one."""
    symbols = graph.symbols
    names = [symbol.name for symbol in symbols]
    found = [usual_point(graph.input_types())]
    ones = dict.fromkeys(names, 1)
    smallest = likely_point(graph, ones, names) or ones
    for wanted in _wanted_points(symbols, smallest) if symbols else ():
        point = likely_point(graph, wanted, names)
        if point and point not in found:
            found.append(point)
    return found[1:]


def _wanted_points(symbols: Sequence[Symbol], smallest: Point) -> Iterator[dict[str, int]]:
    """In all but the first the sizes differ from each other, so that none can stand for another."""
    yield dict(smallest)
    for turn in range(1, len(_LENGTHS)):
        rows = (_COUNTS if max(symbol.usual) <= _FEW else _LENGTHS for symbol in symbols)
        values = (row[(turn + 7 * place) % len(row)] for place, row in enumerate(rows))
        yield {s.name: smallest[s.name] - 1 + value for s, value in zip(symbols, values)}
    for eighths in (3, 9):  # far enough from the smallest to reach the last layers of a picture
        sizes = (
            symbol.usual[-1] * eighths // 8 + 2 * place for place, symbol in enumerate(symbols)
        )
        yield {symbol.name: size | 1 for symbol, size in zip(symbols, sizes)}


def label_of(point: Point) -> str:
    """The words that follow "inputs" in a message."""
    return "with " + " and ".join(f"{name} = {value}" for name, value in point.items())


def point_of(
    shapes: Mapping[str, Sequence[int] | None], given: Mapping[str, Sequence[int]]
) -> Point:
    """The values that the `given` shapes of some inputs have for the open sizes in `shapes`."""
    point: dict[str, int] = {}
    for name, sizes in given.items():
        for size, value in zip(shapes[name] or (), sizes):
            if symbol := getattr(size, "symbol", None):
                point.setdefault(symbol.name, value)
    return point
