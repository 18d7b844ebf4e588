"""The plots, each as an SVG in a data URL, which keeps its styles and ids to itself."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from ..graph.layouts import Transform, block_of
from .steps import SOURCES, CostRow

KERNEL = "#3b6fb0"
TRANSFORM = "#c8372d"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a0",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "hatch.color": "white",
    "svg.hashsalt": "tvm-graph-tuner",  # the same page every time
}
_HATCHES = {"predicted": "////", "default": "....", "given": "xxxx"}
_MOST_LAYOUTS = 10


def layer_times(steps: Sequence[CostRow], whole: float | None = None) -> str:
    """In milliseconds, or as percentages of the `whole` if that is given."""
    unit = 100 / whole if whole else 1e3
    bars = defaultdict(list)
    for x, step in enumerate(steps):
        parts = [("transform", c.source, c.seconds) for c in step.conversions]
        if step.default_seconds:
            parts.insert(0, ("other ops", "predicted", step.default_seconds))
        if step.kernel:
            parts.insert(0, ("kernel", step.kernel.source, step.kernel.seconds))
        top = 0.0
        for kind, source, seconds in parts:
            bars[kind, source].append((x, seconds * unit, top))
            top += seconds * unit
    with _axes(11.8, 2.6) as axes:
        for (kind, source), rows in sorted(bars.items()):
            xs, heights, bottoms = zip(*rows)
            label = f"{kind}, {SOURCES.get(source, source):.20}"
            colour = {"kernel": KERNEL, "transform": TRANSFORM}.get(kind, "grey")
            axes.bar(
                xs, heights, bottom=bottoms, color=colour, hatch=_HATCHES.get(source), label=label
            )
        ticks = range(0, len(steps), 1 + len(steps) // 45)
        axes.set_xticks(ticks, [str(steps[x].box.number or "out") for x in ticks])
        axes.set(
            xlabel="layer",
            ylabel="% of the estimate" if whole else "ms",
            xlim=(-0.7, max(len(steps), 12) - 0.3),
        )
        axes.xaxis.grid(False)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        legend = axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a source comes from a file
        return _url(axes)


def predicted_against_measured(
    measured: Sequence[float], predicted: Mapping[str, Sequence[float]]
) -> str:
    """The first of the predictions is drawn on top."""
    with _axes(4.6, 4.2) as axes:
        for (label, seconds), colour, z in zip(predicted.items(), (KERNEL, "#e0a458"), (3, 2)):
            axes.scatter(measured, seconds, 9, colour, alpha=0.7, lw=0, label=label, zorder=z)
        ends = min(measured) / 2, max(measured) * 2
        axes.plot(ends, ends, color="#1c2430", lw=0.7, zorder=4)
        axes.set(xscale="log", yscale="log", xlabel="measured", ylabel="predicted")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=EngFormatter("s"), minor_formatter=NullFormatter())
        axes.legend(loc="upper left", markerscale=2)
        return _url(axes)


def bandwidth_by_size(timings: Mapping[Transform, float], caches: Sequence[int]) -> str:
    groups = defaultdict(list)
    for t, seconds in timings.items():
        ends = ("blocked" if block_of(layout) else layout for layout in (t.src, t.dst))
        groups[" → ".join(ends)].append((t.nbytes, bandwidth(t, seconds)))
    with _axes(7.1, 4.2) as axes:
        for label, points in sorted(groups.items()):
            sizes, rates = zip(*points)
            axes.scatter(sizes, rates, s=9, alpha=0.75, lw=0, label=label)
        axes.set(xscale="log", yscale="log", xlabel="size of the tensor", ylabel="GB/s")
        axes.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.set_yticks(_round_numbers(*axes.get_ylim()))
        for level, size in enumerate(caches, 1):
            if axes.get_xlim()[0] < size / 2 < axes.get_xlim()[1]:
                axes.axvline(size / 2, color="#8a93a0", lw=0.7, ls="--")
                axes.text(size / 2, 1, f"L{level}", transform=axes.get_xaxis_transform())
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), markerscale=2)
        return _url(axes)


def bandwidth_by_pair(timings: Mapping[Transform, float]) -> str:
    """Medians, for the layouts with the most samples."""
    cells = defaultdict(list)
    counts = defaultdict[str, int](int)
    for t, seconds in timings.items():
        cells[t.src, t.dst].append(bandwidth(t, seconds))
        counts[t.src] += 1
        counts[t.dst] += 1
    common = sorted(counts, key=lambda name: (-counts[name], name))[:_MOST_LAYOUTS]
    names = sorted(common, key=lambda name: (block_of(name) or 0, name))
    table = np.array([[np.median(cells.get((a, b), np.nan)) for b in names] for a in names])
    with _axes(2.4 + 0.5 * len(names), 1.5 + 0.3 * len(names)) as axes:
        image = axes.pcolormesh(table, cmap="Blues", vmin=0, edgecolors="white", lw=1)
        for (y, x), value in np.ndenumerate(table):
            if not np.isnan(value):
                colour = "white" if value > 0.6 * np.nanmax(table) else "black"
                text = f"{value:.{int(value < 10)}f}"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=40, ha="right")
        axes.set_yticks(np.arange(len(names)) + 0.5, names)
        axes.set(xlabel="to", ylabel="from", ylim=(len(names), 0))
        axes.grid(False)
        axes.figure.colorbar(image, label="GB/s")
        return _url(axes)


def bandwidth(transform: Transform, seconds: float) -> float:
    """The bandwidth in GB/s. Each byte is read and written."""
    return 2 * transform.nbytes / seconds / 1e9


def _round_numbers(low: float, high: float) -> list[float]:
    return [n for power in range(-4, 6) for m in (1, 2, 5) if low <= (n := m * 10.0**power) <= high]


@contextmanager
def _axes(width: float, height: float) -> Iterator[Axes]:
    """No pyplot, so that a caller's figures, backend and style stay as they are."""
    with style.context(["default", _STYLE]):
        yield Figure((width, height), layout="constrained").add_subplot()


def _url(axes: Axes) -> str:
    figure = axes.figure
    svg = io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
