"""What each layer costs, and why it does not run its fastest kernel."""

from collections.abc import Callable
from typing import NamedTuple

from ..kernels.spec import Candidate
from ..planning.parts import Conversion
from .boxes import Box

SOURCES = {"record": "from the log", "default": "estimated"}


class CostRow(NamedTuple):
    """A layer or an output, with the transforms that it is the first to read."""

    box: Box
    kernel: Candidate | None
    conversions: list[Conversion]

    @property
    def default_seconds(self) -> float:
        return sum(layer.seconds for layer in (*self.box.layers, *self.box.undrawn))

    @property
    def seconds(self) -> float:
        own = self.default_seconds + (self.kernel.seconds if self.kernel else 0)
        return own + sum(conversion.seconds for conversion in self.conversions)


def steps_of(boxes: list[Box]) -> list[CostRow]:
    """The rows of the boxes that take time, in order."""
    steps = []
    uncounted: dict[Box, list[Conversion]] = {}
    for box in boxes:
        before = [c for source in box.inputs for c in uncounted.pop(source, ())]
        kernel = box.layers[0].kernel if box.layers else None
        if box.conversion:
            uncounted[box] = [*before, box.conversion]
        elif kernel or before or any(layer.seconds for layer in box.layers):
            steps.append(CostRow(box, kernel, before))
    return steps


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 0.9995e-3 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def why_not_fastest(
    box: Box, optimal: bool, price: Callable[[float], str] = duration
) -> str | None:
    """Why the layer does not run its fastest kernel, or None if it does."""
    chosen = box.layers[0].kernel
    fastest = box.layers[0].fastest
    if chosen is None or fastest is None or fastest.seconds >= chosen.seconds:
        return None
    reads = fastest.config.in_layout
    writes = fastest.config.out_layout
    clashes = []
    if reads != chosen.config.in_layout and reads not in (held := _offered(box, chosen)):
        clashes.append(f"reads {reads}, where its input is {held[0]}")
    if writes != chosen.config.out_layout:
        wanted = sorted({str(r.layout) if r.conversion else str(box.layout) for r in box.readers})
        if wanted != [writes]:
            clashes.append(f"writes {writes}, where what follows takes {' and '.join(wanted)}")
        elif len(box.inputs) > 1:
            clashes.append(f"writes {writes}, where it is fused with a tensor in {box.layout}")
    clash = ", and ".join(clashes) or f"runs {reads} to {writes}"
    verdict = (
        "Transforms, or other kernels around it, would cost at least that."
        if optimal
        else "The solver found no cheaper plan that uses it."
    )
    return f"It would save {price(chosen.seconds - fastest.seconds)}, but {clash}. {verdict}"


def _offered(box: Box, chosen: Candidate) -> list[str]:
    """The layouts in which the plan holds a layer's first input, its producer's first."""
    source = box.inputs[0]
    held = source.conversion.transform.src if source.conversion else chosen.config.in_layout
    producer = source.inputs[0] if source.conversion else source
    copies = [r.conversion.transform for r in producer.readers if r.conversion]
    return [held, *(t.dst for t in copies if t.src == held)]
