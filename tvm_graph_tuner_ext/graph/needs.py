"""What each op needs of open sizes, beyond what its shape rule has proved."""

import math
from collections.abc import Iterable, Iterator

from .layouts import Shape, logical_shape
from .ops.spec import Attrs
from .sizes import LARGEST, Requirement, at_least, equal, is_open, one_if_negative

_EXACT_IN_FLOAT32 = 1 << 24  # the whole numbers up to it


def listed(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def needs_of(
    op: str, attrs: Attrs, data: Shape, result: Shape, label: str
) -> Iterator[Requirement]:
    """`data` is the shape of the first operand, and `label` names the op in an error."""
    if op == "reshape":
        reason = f"{label} cannot reshape {listed(data)} to {listed(result)}"
        yield equal(math.prod(data), math.prod(result), reason)
    elif "dilation" in attrs or op == "image.resize2d":
        layout = attrs.get("data_layout") or attrs["layout"]
        plane = logical_shape(data, layout)[2:]
        for size in plane:
            yield at_least(size, 1, f"{label} is given an empty picture")
        for size in logical_shape(result, attrs.get("out_layout") or layout)[2:]:
            reason = f"the window of {label} does not fit in a picture of {listed(plane)}"
            yield at_least(size, int("dilation" in attrs), reason)
    if op == "take" and attrs["axis"] is not None:
        is_empty = one_if_negative(data[attrs["axis"]] - 1)
        yield equal(is_empty * math.prod(result), 0, f"{label} looks into an empty axis")
    if op == "image.resize2d":
        for size in (*data, *result):
            reason = f"{label} takes no axis longer than {_EXACT_IN_FLOAT32}"
            yield at_least(_EXACT_IN_FLOAT32, size, reason)
    for size in result:
        yield at_least(size, 0, f"{label} would give an axis of the size {size}, which is negative")


def needs_of_tensor(shape: Shape) -> Iterator[Requirement]:
    """A model's own requirements imply most of these, but no access to memory rests on that."""
    for size in filter(is_open, shape):
        yield at_least(size, 0, f"a tensor cannot have the shape {listed(shape)}")
    if is_open(shape):
        reason = f"a tensor of {listed(shape)} would have over {LARGEST} elements"
        yield at_least(LARGEST, math.prod(shape), reason)


def distinct(requirements: Iterable[Requirement]) -> list[Requirement]:
    """The first for each gap, without those that always hold."""
    firsts: dict[int, Requirement] = {}
    for requirement in requirements:
        firsts.setdefault(requirement.gap, requirement)
    return [requirement for gap, requirement in firsts.items() if gap]
