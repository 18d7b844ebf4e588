"""Counting the nodes of an ONNX file before it is parsed, which takes many times its size."""

from pathlib import Path
from typing import IO

from ..graph.graph import check_size

# For each message of onnx.proto that leads to nodes, those fields by number.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph"},
}
# protobuf's wire types
_VARINT = 0
_SIZED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALL = 128  # bytes of a node that is not worth looking into


def check_file_size(path: Path) -> None:
    """Refuse a file of too many nodes. A damaged one is left for the parser to describe."""
    nodes = 0
    at = 0
    within = [("model", path.stat().st_size)]
    with path.open("rb") as file:
        while within:
            message, end = within[-1]
            if at >= end:
                within.pop()
                continue
            key, at = _varint(file, at)
            number, wire_type = divmod(key, 8)
            if wire_type == _SIZED:
                size, at = _varint(file, at)
            elif wire_type == _VARINT:
                size = 0
                at = _varint(file, at)[1]
            else:
                size = _FIXED_BYTES.get(wire_type, -1)
            if not number or not 0 <= size <= end - at:
                return
            field = _FIELDS[message].get(number)
            check_size(nodes := nodes + (field == "node"))
            if field and (field != "node" or size > _SMALL):
                within.append((field, at + size))
            else:
                at += size


def _varint(file: IO[bytes], at: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    file.seek(at)
    value = 0
    for place, byte in enumerate(file.read(10)):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, at + 10
