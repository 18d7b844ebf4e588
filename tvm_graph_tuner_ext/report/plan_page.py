"""The page of a plan."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import cycle
from typing import NamedTuple

from ..graph.layouts import block_of
from ..graph.workloads import MATRIX, Conv, Windowed
from ..planning.parts import Layer
from ..planning.plan import PlanRecord
from . import plots
from .boxes import Box, boxes_of
from .diagram import HEIGHT, Column, columns_of
from .html import render
from .repeats import RepeatedBlock, folded
from .steps import SOURCES, duration, steps_of, why_not_fastest
from .text import price_of, summary_rows

MAX_ROWS = 500  # of a table, and bars of the plot

# The usual layouts have one colour in every report.
_COLOURS = {
    "NCHW": "#fbdf9d",
    "NHWC": "#f6c6dc",
    "NCHW4c": "#d9cdf3",
    "NCHW8c": "#b9dcf7",
    "NCHW16c": "#b5e3c4",
    "NCHW32c": "#f9c9a6",
}
_MORE_COLOURS = ["#a8e2e0", "#dde79f", "#b8c0f0", "#e0c9b2", "#e6b6ef", "#9fc7b4", "#f3b1ab"]


def plan_page(plan: PlanRecord, whole_page: bool = True) -> str:
    boxes = boxes_of(plan)
    drawn, blocks = folded(boxes)
    columns, left_out = columns_of(drawn)
    price = price_of(plan, duration)
    every_step = steps_of(boxes)
    slowest = {step.box for step in sorted(every_step, key=lambda s: -s.seconds)[:MAX_ROWS]}
    steps = [step for step in every_step if step.box in slowest]
    reasons = {box: why_not_fastest(box, plan.optimal, price) for box in boxes if box.layers}
    places = {id(box.conversion): box for box in boxes if box.conversion}
    dearest = sorted(plan.conversions, key=lambda c: -c.seconds)[:MAX_ROWS]
    return render(
        "plan.html",
        whole_page,
        plan=plan,
        summary=summary_rows(plan),
        columns=[(column, _bands(column, blocks)) for column in columns],
        blocks=blocks,
        box_height=HEIGHT,
        left_out=left_out,
        colours=_colours(plan),
        steps=steps,
        step_count=len(every_step),
        times=plots.layer_times(steps, plan.cost if plan.is_estimate else None) if steps else None,
        reasons={box: reason for box, reason in reasons.items() if reason},
        transforms=[(c, places.get(id(c))) for c in dearest],
        sources=SOURCES,
        duration=duration,
        price=price,
        starred={box.number for box, reason in reasons.items() if reason},
        caption=_caption,
        followers=_followers,
    )


class Band(NamedTuple):
    """The rectangle around a repeated block's boxes in one column."""

    block: RepeatedBlock
    left: float
    top: float
    right: float
    bottom: float


def _bands(column: Column, blocks: Mapping[Box, RepeatedBlock]) -> list[Band]:
    members = defaultdict(list)
    for placed in column.boxes:
        if placed.box in blocks and not placed.repeated:
            members[blocks[placed.box]].append(placed)
    return [
        Band(
            block,
            min(box.x - box.width / 2 for box in boxes),
            min(box.y for box in boxes) - HEIGHT / 2,
            max(box.x + box.width / 2 for box in boxes),
            max(box.y for box in boxes) + HEIGHT / 2,
        )
        for block, boxes in members.items()
    ]


def _colours(plan: PlanRecord) -> dict[str, str]:
    names = {layer.layout for layer in plan.layers}
    names.update(c.transform.src for c in plan.conversions)
    names.update(layer.kernel.config.in_layout for layer in plan.layers if layer.kernel)
    layouts = [name for name in names if name and name != MATRIX]
    more = cycle(_MORE_COLOURS)
    ordered = sorted(layouts, key=lambda name: (block_of(name) or 0, name))
    return {name: _COLOURS.get(name) or next(more) for name in ordered}


def _caption(layer: Layer) -> str:
    """An op in a few letters, as in "conv 3×3/2, 64"."""
    name = layer.op.rpartition(".")[2].removesuffix("2d")
    workload = layer.workload
    name = name.removeprefix("integer_")
    if workload is None:
        return name
    if isinstance(workload, Windowed) and "global" not in name:
        stride = f"/{workload.strides[0]}" if workload.strides[0] > 1 else ""
        name = "dwconv" if isinstance(workload, Conv) and workload.is_depthwise else name
        name += f" {'×'.join(map(str, workload.window))}{stride}"
    return f"{name}, {workload.channels}" if workload.has_weight else name


def _followers(box: Box) -> str:
    counts = Counter(_caption(layer) for layer in box.layers[1:])
    return ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())
