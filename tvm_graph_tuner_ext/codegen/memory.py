"""Where a Program's buffers lie: the temporary ones in an arena, and the weights in one file."""

import bisect
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .program import Buffer, Program

ALIGNMENT = 64  # a cache line


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def place_temporaries(program: Program) -> Placement:
    """Each takes the first gap that is free while it lives. That is most often still in a cache."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for time, step in enumerate(program.steps):
        for tensor in step.tensors:
            if tensor.buffer.kind == "temporary":
                first_use.setdefault(tensor.buffer, time)
                last_use[tensor.buffer] = time
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []  # by offset
    for buffer, time in first_use.items():
        live = [other for other in live if last_use[other] >= time]
        offset = 0
        for other in live:
            if offset + buffer.bytes <= offsets[other]:
                break
            offset = max(offset, _aligned(offsets[other] + other.bytes))
        offsets[buffer] = offset
        bisect.insort(live, buffer, key=offsets.__getitem__)
    return Placement(offsets, max((at + x.bytes for x, at in offsets.items()), default=0))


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
