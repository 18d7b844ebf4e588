"""Blocks of boxes that follow one another unchanged, so that one can stand for them all."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .boxes import Box

_LONGEST = 200  # boxes in a block


class RepeatedBlock(NamedTuple):
    times: int
    last_number: int  # of the last layer of its last repeat


class Folded(NamedTuple):
    boxes: list[Box]  # copies, with only the first of each block's repeats
    blocks: Mapping[Box, RepeatedBlock]  # for the boxes that stand for several


def folded(boxes: Sequence[Box]) -> Folded:
    finder = _Finder(boxes)
    stand_ins: dict[Box, Box] = {}
    kept: list[Box] = []
    blocks = {}
    start = 0
    while start < len(boxes):
        length, times = finder.block_at(start)
        run = boxes[start : start + length * times]
        for box in run[:length]:
            inputs = list(dict.fromkeys(stand_ins[source] for source in box.inputs))
            stand_ins[box] = copy = replace(box, inputs=inputs, readers=[])
            kept.append(copy)
            for source in inputs:
                source.readers.append(copy)
            if times > 1:
                blocks[copy] = RepeatedBlock(times, max(each.number for each in run))
        stand_ins.update({box: stand_ins[run[i % length]] for i, box in enumerate(run)})
        start += len(run)
    return Folded(kept, blocks)


class _Finder:
    def __init__(self, boxes: Sequence[Box]) -> None:
        places = {box: i for i, box in enumerate(boxes)}
        kinds: dict[Hashable, int] = {}
        self._kinds = [kinds.setdefault(_kind_of(box), len(kinds)) for box in boxes]
        self._inputs = [[places[source] for source in box.inputs] for box in boxes]

    def block_at(self, start: int) -> tuple[int, int]:
        """The length and the repeats of the block from here that spares the most boxes."""
        best = 1, 1
        for length in range(1, min(_LONGEST, (len(self._kinds) - start) // 2) + 1):
            end = start + length
            while end < len(self._kinds) and self._repeats(end, length, start):
                end += 1
            times = (end - start) // length
            if length * (times - 1) > best[0] * (best[1] - 1):
                best = length, times
        return best

    def _repeats(self, later: int, length: int, start: int) -> bool:
        """Whether a box does as the one a block earlier, on like boxes or on the same ones."""
        earlier = later - length
        if self._kinds[earlier] != self._kinds[later]:
            return False
        pairs = zip(self._inputs[earlier], self._inputs[later])
        # The first repeat reads from outside what the others read from the one before them.
        return all(b == a + length or b == a < start or a < start <= b for a, b in pairs)


def _kind_of(box: Box) -> Hashable:
    layers = tuple((x.op, x.workload, x.shape, x.layout) for x in box.layers)
    return box.kind, layers, box.conversion and box.conversion.transform, len(box.inputs)
