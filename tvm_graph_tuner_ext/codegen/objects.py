"""Our kernels as object files. Each is compiled once: for its trial, or else when first linked."""

import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..core import kept
from ..core.compilers import find_compiler
from ..core.errors import TunerError
from ..core.hardware import usable_cores
from ..core.isolation import compiling_apart
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..kernels.families import are_stretches, function_name
from ..kernels.spec import Kernel
from .compiler import Compiler

_KEPT = 5000  # of a few KB each
_MOST_COMPILERS = 8


def symbol_of(compiler: Compiler, kernels: Sequence[Kernel], info: TargetInfo) -> str:
    rows = [(t.to_json(), c.to_json()) for t, c in kernels]
    text = json.dumps([rows, info.text, compiler.version, kept.source_digest()])
    return f"graph_tuner_{function_name(kernels)}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def _parts(compiler: Compiler, kernels: Sequence[Kernel], info: TargetInfo) -> list[str]:
    """The symbols that a concat calls, where its parts need no code of their own for it."""
    symbols = (
        [symbol_of(compiler, [kernel], info) for kernel in kernels]
        if are_stretches(kernels)
        else []
    )
    # TVM 0.27 declares a function anew for each call, and LLVM then renames the second.
    return symbols if len(set(symbols)) == len(symbols) else []


def plain_name(function: str) -> str:
    """A kernel's kind, without the rest of its symbol."""
    return re.sub(r"^graph_tuner_|_[0-9a-f]{20}$", "", function)


def _fetch(symbol: str, folder: Path) -> bool:
    return kept.fetch("objects", f"{symbol}.o", folder / f"{symbol}.o")


def _compile(
    compiler: Compiler, kernels: Sequence[Kernel], symbol: str, info: TargetInfo, folder: Path
) -> None:
    path = folder / f"{symbol}.o"
    compiler.write_kernels(kernels, symbol, info, path, _parts(compiler, kernels, info))
    kept.keep("objects", path.name, path)


def link_kernel(
    compiler: Compiler, kernel: Kernel, info: TargetInfo, folder: Path
) -> tuple[Path, str]:
    """A library in the folder, and the name of its one function."""
    symbol = symbol_of(compiler, [kernel], info)
    if not _fetch(symbol, folder):
        _compile(compiler, [kernel], symbol, info, folder)
    library, libraries = folder / f"{symbol}.so", ["-nostdlib", "-lm", "-lgcc"]  # C++'s are slow
    command = [find_compiler(info), "-shared", f"{symbol}.o", "-o", library.name, *libraries]
    if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
        raise TunerError(f"cannot link a kernel: {done.stderr.strip()}")
    return library, symbol


def export_graph(compiler: Compiler, graph: Graph, info: TargetInfo, path: Path) -> None:
    """Write the library of a lowered graph. Other processes compile the kernels that it lacks."""
    wanted, nodes = {}, list(graph.nodes)
    for i, node in enumerate(nodes):
        if node.op == "kernel":
            kernels = node.attrs["kernels"]
            wanted[symbol := symbol_of(compiler, kernels, info)] = kernels
            wanted.update((part, [k]) for part, k in zip(_parts(compiler, kernels, info), kernels))
            nodes[i] = replace(node, attrs=node.attrs | {"symbol": symbol})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        missing = [symbol for symbol in wanted if not _fetch(symbol, folder)]

        def compile_some(symbols: Sequence[str]) -> None:
            for symbol in symbols:
                _compile(compiler, wanted[symbol], symbol, info, folder)

        count = min(usable_cores(), _MOST_COMPILERS, len(missing))
        with compiling_apart(partial(compile_some, missing[i::count]) for i in range(count)):
            built = compiler.build(replace(graph, nodes=nodes), info)
        compiler.export(built, path, info, [folder / f"{symbol}.o" for symbol in wanted])
    kept.prune("objects", _KEPT)
