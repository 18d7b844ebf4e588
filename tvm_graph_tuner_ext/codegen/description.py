"""What a library says of itself, at its end. runtime/model.py reads it."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..graph.sizes import named_sizes
from ..runtime.model import FOOTER, FORMAT, MAGIC, VERSION
from .program import Program
from .sequencing import output_names


def describe_program(
    path: Path, graph: Graph, program: Program, info: TargetInfo, threads: int, weights: range
) -> None:
    """`weights` are the bytes of the file that hold them."""
    calls = [(call.name, [named_sizes(x.shape) for x in call.tensors]) for call in program.calls]
    details: dict[str, Any] = {
        "needs_tvm": "",
        "weights": (weights.start, len(weights)),
        "calls": calls,
        "symbols": [call.symbol for call in program.calls],
    }
    details["has_late_outputs"] = program.has_late_outputs
    details["is_random"] = program.is_random
    details["caches"] = list(program.caches.items())
    _append(path, _common(graph, info, threads) | details)


def describe_module(path: Path, graph: Graph, info: TargetInfo, threads: int, reason: str) -> None:
    """Describe a library that runs on TVM's executor."""
    _append(path, _common(graph, info, threads) | {"needs_tvm": reason})


def _common(graph: Graph, info: TargetInfo, threads: int) -> dict[str, Any]:
    def tensors(named: Iterable[tuple[str, int]]) -> list[dict[str, Any]]:
        return [
            {"name": name, "type": dtype, "shape": shape and named_sizes(shape)}
            for name, value in named
            for shape, dtype, _ in [graph.values[value]]
        ]

    return {
        "format": FORMAT,
        "version": VERSION,
        "inputs": tensors(graph.inputs.items()),
        "outputs": tensors(zip(output_names(graph), graph.outputs)),
        "threads": threads,
        "arch": info.arch,
        "instructions": info.flags.split(),
    }


def _append(path: Path, description: dict[str, Any]) -> None:
    text = json.dumps(description, separators=(",", ":")).encode()
    checksum = 0
    with open(path, "r+b") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        file.write(text + FOOTER.pack(len(text), zlib.crc32(text, checksum), MAGIC))
