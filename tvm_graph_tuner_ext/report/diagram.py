"""Where the boxes go. A deep network is cut into columns that stand side by side."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from . import layered
from .boxes import Box

MAX_POINTS = 2000  # boxes, and bends of the edges that pass them
MAX_ACROSS = 100  # such points in one row
HEIGHT = 32
_WIDTHS = {"layer": 150, "transform": 150, "input": 64, "output": 64}
_GAP_X = 10
_GAP_Y = 13
_MARGIN = 4
_PAGE = 1170  # the width that the columns aim to fill
_FEWEST_ROWS = 12
_MOST_ROWS = 30


class Placed(NamedTuple):
    box: Box
    x: float  # of its centre
    y: float
    width: int
    repeated: bool  # it ended the column before


@dataclass
class Column:
    width: float
    height: float
    boxes: list[Placed]
    edges: list[str]  # SVG paths


def columns_of(boxes: list[Box]) -> tuple[list[Column], int]:
    """The columns, and how many boxes past the size limit were left out."""
    rows, across = _rows(boxes)
    shown = list(rows)
    depth = max(rows.values())
    widest = max(across.values()) * (_WIDTHS["layer"] + _GAP_X) + 2 * _GAP_X
    abreast = max(1, _PAGE // widest)
    count = min(abreast * ceil(depth / (abreast * _MOST_ROWS)), ceil(depth / _FEWEST_ROWS))
    narrows = _narrows(shown)
    cuts = {0, len(shown) - 1}
    for k in range(1, count):
        cuts.add(min(narrows, key=lambda i: abs(rows[shown[i]] - k * depth / count)))
    columns = [_column(shown[a : b + 1], rows, repeats=a > 0) for a, b in pairwise(sorted(cuts))]
    return columns, len(boxes) - len(shown)


def _rows(boxes: list[Box]) -> tuple[dict[Box, int], dict[int, int]]:
    """The row of each box, as far as the limits allow, and the number of boxes in each row."""
    rows: dict[Box, int] = {}
    across: dict[int, int] = {}
    points = [0] * len(boxes)
    total = 0
    for box in boxes:
        row = max((rows[source] + 1 for source in box.inputs), default=0)
        passed = [row, *(r for source in box.inputs for r in range(rows[source] + 1, row))]
        total += len(passed)
        for r in passed:
            points[r] += 1
        if total > MAX_POINTS or max(points[r] for r in passed) > MAX_ACROSS:
            break
        rows[box] = row
        across[row] = across.get(row, 0) + 1
    return rows, across


def _narrows(boxes: list[Box]) -> list[int]:
    """The places of the boxes that every path from an earlier box to a later one goes through."""
    place = {box: i for i, box in enumerate(boxes)}
    furthest = [max((place.get(r, 0) for r in box.readers), default=0) for box in boxes]
    return [i for i, reach in enumerate([0, *accumulate(furthest[:-1], max)]) if reach <= i]


def _column(boxes: list[Box], box_rows: dict[Box, int], repeats: bool) -> Column:
    # The points are the boxes, then a bend for each row that an edge passes.
    points = {box: i for i, box in enumerate(boxes)}
    rows = [box_rows[box] - box_rows[boxes[0]] for box in boxes]
    routes = []
    for box in boxes[1:]:
        for source in box.inputs:
            passed = range(rows[points[source]] + 1, rows[points[box]])
            routes.append([points[source], *range(len(rows), len(rows) + len(passed)), points[box]])
            rows += passed
    widths = [_WIDTHS[box.kind] for box in boxes] + [0] * (len(rows) - len(boxes))
    links = [link for route in routes for link in pairwise(route)]
    xs = [x + _MARGIN for x in layered.place(rows, widths, links, _GAP_X)]
    ys = [row * (HEIGHT + _GAP_Y) + HEIGHT / 2 + _MARGIN for row in rows]

    placed = [Placed(box, xs[i], ys[i], widths[i], repeats and not i) for box, i in points.items()]
    paths = [_path([(xs[i], ys[i]) for i in route]) for route in routes]
    right = max(x + width / 2 for x, width in zip(xs, widths))
    return Column(right + _MARGIN, max(ys) + HEIGHT / 2 + _MARGIN, placed, paths)


def _path(centres: list[tuple[float, float]]) -> str:
    """Straight down beside the boxes, and curved between the rows, so that it crosses no box."""
    steps = [f"M{centres[0][0]:.0f} {centres[0][1]:.0f}"]
    for (x0, y0), (x1, y1) in pairwise(centres):
        middle = (y0 + y1) / 2
        steps.append(
            f"V{y0 + HEIGHT / 2:.0f}C{x0:.0f} {middle + 2:.0f} {x1:.0f} {middle - 2:.0f} "
            f"{x1:.0f} {y1 - HEIGHT / 2:.0f}"
        )
    return "".join(steps)
