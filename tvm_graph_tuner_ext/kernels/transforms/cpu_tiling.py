"""How the Relax schedule cuts a transform up on a CPU. The cost model reads it too."""

from typing import NamedTuple

from ...graph.layouts import Transform
from .nest import Axis, Nest, nest_of

SERIAL_BYTES = 16 << 10  # less than this is moved before other threads would wake
TASK_BYTES = 8 << 10
LONGEST_VECTOR = 32
_STRIP_BYTES = 128  # of the shorter axis, moved for each step along the longer one
_STREAMS = 16  # at most this many places are read or written in turn


class Cut(NamedTuple):
    """An axis, in tiles of `side` steps, of which a task takes `share`."""

    axis: Axis
    side: int
    share: int

    @property
    def tiles(self) -> int:
        return -(-self.axis.extent // self.side)

    @property
    def parts(self) -> int:
        return -(-self.tiles // self.share)


class Tiling(NamedTuple):
    """A task steps along its part of the long axis, and at each step across that of the short."""

    nest: Nest
    long: Cut
    short: Cut

    @property
    def sides(self) -> tuple[int, int]:
        """A tile's runs in a row of the source, and in a row of the result."""
        sides = self.long.side, self.short.side
        return sides if self.long.axis is self.nest.read else sides[::-1]

    @property
    def extents(self) -> list[int]:
        """The lengths of the loops over tasks, outermost first."""
        return [*(axis.extent for axis in self.nest.others), self.short.parts, self.long.parts]


def tiling_of(transform: Transform, lanes: int) -> Tiling:
    nest = nest_of(transform)
    run_bytes = nest.run * transform.item_size
    side = max(1, min(lanes, 8) // nest.run) if nest.is_transpose else 1
    long, short = sorted((nest.read, nest.write), key=lambda axis: -axis.extent)
    short_side = short.extent if short.extent < side else floor_power(side)
    strip = _cut(short, short_side, min(_STRIP_BYTES // run_bytes, _STREAMS))
    step_bytes = run_bytes * strip.side * strip.share
    along = _cut(long, floor_power(min(side, long.extent)), TASK_BYTES // step_bytes)
    return Tiling(nest, along, strip)


def _cut(axis: Axis, side: int, most: int) -> Cut:
    """Cut a loop into the fewest near-equal parts of at most `most` steps."""
    tiles = -(-axis.extent // side)
    return Cut(axis, side, -(-tiles // -(-tiles // max(most // side, 1))))


def floor_power(n: int) -> int:
    return 1 << (n.bit_length() - 1)
