"""Where a Program's buffers lie: the temporary ones in an arena, and the weights in one file."""

import bisect
import hashlib
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..graph.sizes import ceil_div, larger, most_usual, smaller
from .program import Buffer, Kind, Program, Repeat, Until
from .size_table import Entry, SizeTable

ALIGNMENT = 64  # a cache line


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


class Arena(NamedTuple):
    """Where the temporaries lie, as entries of the table of sizes."""

    offsets: dict[Buffer, Entry]
    bytes: Entry


def _aligned(offset: int) -> int:
    return ceil_div(offset, ALIGNMENT) * ALIGNMENT


def own_bytes(program: Program, buffer: Buffer) -> int:
    """There are none in a call in which it lies in another buffer."""
    return buffer.bytes * _is_apart(program, buffer)


def _is_apart(program: Program, buffer: Buffer) -> int:
    if buffer not in program.aliases:
        return 1
    gap = buffer.bytes - program.aliases[buffer].bytes
    return smaller(larger(gap, -gap), 1)


def _lifetimes(program: Program, kind: Kind = "temporary") -> dict[Buffer, tuple[int, int]]:
    """The first and the last step of each buffer of that kind, in the order of the first."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    loops = []  # when each that is under way began
    for time, step in enumerate(program.steps):
        for tensor in step.tensors:
            buffer: Buffer | None = tensor.buffer
            while buffer and buffer.kind == kind:
                first_use.setdefault(buffer, time)
                last_use[buffer] = time
                buffer = program.aliases.get(buffer)
        if isinstance(step, Repeat):
            loops.append(time)
        elif isinstance(step, Until):  # the next step reads again what came from outside
            start = loops.pop()
            last_use.update({x: time for x in first_use if first_use[x] <= start <= last_use[x]})
    return {buffer: (time, last_use[buffer]) for buffer, time in first_use.items()}


def place_slots(program: Program) -> dict[Buffer, int]:
    """A number for each slot's memory. It takes the one that was freed last, if any is free."""
    numbers = {}
    ends: list[int] = []  # by number, the last step of the slot that is in it
    for buffer, (first, last) in _lifetimes(program, "slot").items():
        free = (number for number, end in enumerate(ends) if end < first)
        numbers[buffer] = number = max(free, key=ends.__getitem__, default=len(ends))
        ends[number : number + 1] = [last]
    return numbers


def place_temporaries(program: Program) -> Placement:
    """Each takes the first gap that is free while it lives. That is most often still in a cache.

    Open sizes have their largest usual values.
    """
    lifetimes = _lifetimes(program)
    sizes = {
        x: max(most_usual(own_bytes(program, x)), int(bool(program.symbols))) for x in lifetimes
    }
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []  # by offset
    for buffer, (time, _) in lifetimes.items():
        live = [other for other in live if lifetimes[other][1] >= time]
        offset = 0
        for other in live:
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, _aligned(offsets[other] + sizes[other]))
        offsets[buffer] = offset
        bisect.insort(live, buffer, key=offsets.__getitem__)
    return Placement(offsets, max((at + sizes[x] for x, at in offsets.items()), default=0))


def arena_of(program: Program, table: SizeTable) -> Arena:
    """With open sizes, a buffer begins where the last of those ends that are usually below it."""
    usual = place_temporaries(program)
    if not program.symbols:
        offsets = {buffer: table.entry(offset) for buffer, offset in usual.offsets.items()}
        return Arena(offsets, table.entry(usual.bytes))
    below: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in usual.offsets}
    lifetimes = _lifetimes(program)
    live: list[Buffer] = []
    for buffer, (time, _) in lifetimes.items():
        live = [other for other in live if lifetimes[other][1] >= time]
        for other in live:
            lower, upper = sorted((buffer, other), key=usual.offsets.__getitem__)
            below[upper].append(lower)
        live.append(buffer)
    offsets = {}
    ends: dict[Buffer, Entry] = {}
    for buffer in sorted(below, key=usual.offsets.__getitem__):
        offsets[buffer] = reduce(Entry.larger, (ends[x] for x in below[buffer]), table.entry(0))
        ends[buffer] = offsets[buffer] + table.entry(_aligned(own_bytes(program, buffer)))
    for buffer, holder in program.aliases.items():
        is_apart = _is_apart(program, buffer)
        own = offsets[buffer] * table.entry(is_apart)
        offsets[buffer] = own + offsets[holder] * table.entry(1 - is_apart)
    return Arena(offsets, reduce(Entry.larger, ends.values(), table.entry(0)))


def write_weights(program: Program, path: Path) -> Placement:
    """Write the weights in the order in which they are read. Equal ones are written once."""
    offsets: dict[Buffer, int] = {}
    written: dict[bytes, int] = {}
    with open(path, "wb") as file:
        for buffer, load in program.weights.items():
            data = np.ascontiguousarray(load()).reshape(-1).view("uint8").data
            assert len(data) == buffer.bytes
            digest = hashlib.sha256(data).digest()
            if digest not in written:
                written[digest] = file.tell()
                file.write(data)
                file.write(bytes(_aligned(len(data)) - len(data)))
            offsets[buffer] = written[digest]
        return Placement(offsets, file.tell())
