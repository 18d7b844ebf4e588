"""Our kernels as object files. Each is compiled once: for its trial, or else when first linked."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..core import kept
from ..core.hardware import usable_cores
from ..core.isolation import compiling_apart
from ..core.targets import TargetInfo
from ..kernels.families import function_name
from ..kernels.spec import Kernel
from .compiler import Compiler
from .linking import run_compiler

_KEPT = 5000  # of a few KB each
_MOST_COMPILERS = 8


def symbol_of(compiler: Compiler, kernels: Sequence[Kernel], info: TargetInfo) -> str:
    rows = [(task.anonymous.to_json(), config.to_json()) for task, config in kernels]
    text = json.dumps([rows, info.text, compiler.version, kept.source_digest()])
    return f"graph_tuner_{function_name(kernels)}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def linker_name(compiler: Compiler, kernels: Sequence[Kernel], info: TargetInfo) -> str:
    return compiler.symbol_prefix + symbol_of(compiler, kernels, info)


def _fetch(symbol: str, folder: Path) -> bool:
    return kept.fetch("objects", f"{symbol}.o", folder / f"{symbol}.o")


def _compile(
    compiler: Compiler, kernels: Sequence[Kernel], symbol: str, info: TargetInfo, folder: Path
) -> None:
    path = folder / f"{symbol}.o"
    compiler.write_kernels(kernels, symbol, info, path)
    kept.keep("objects", path.name, path)


def write_kernel(compiler: Compiler, kernel: Kernel, info: TargetInfo, folder: Path) -> str:
    """Put its object file into the folder, unless it is there. Gives the function's name."""
    symbol = symbol_of(compiler, [kernel], info)
    if not ((folder / f"{symbol}.o").exists() or _fetch(symbol, folder)):
        _compile(compiler, [kernel], symbol, info, folder)
    return symbol


def link_kernels(symbols: Sequence[str], info: TargetInfo, folder: Path) -> Path:
    """A library of those functions alone, from their object files in the folder."""
    library = folder / f"{uuid.uuid4().hex}.so"  # dlopen answers a known name with the old library
    objects = [f"{symbol}.o" for symbol in dict.fromkeys(symbols)]
    libraries = "-nostdlib", "-lm", "-lgcc"  # C++'s are slow to link
    run_compiler(info, folder, "-shared", "-Wl,-Bsymbolic", *objects, "-o", library, *libraries)
    return library


@contextmanager
def compiling_kernels(
    compiler: Compiler, functions: Iterable[Sequence[Kernel]], info: TargetInfo, folder: Path
) -> Iterator[list[Path]]:
    """The functions' object files, which other processes write while the block runs."""
    wanted = {symbol_of(compiler, kernels, info): kernels for kernels in functions}
    missing = [symbol for symbol in wanted if not _fetch(symbol, folder)]

    def compile_some(symbols: Sequence[str]) -> None:
        for symbol in symbols:
            _compile(compiler, wanted[symbol], symbol, info, folder)

    count = min(usable_cores(), _MOST_COMPILERS, len(missing))
    with compiling_apart(partial(compile_some, missing[i::count]) for i in range(count)):
        yield [folder / f"{symbol}.o" for symbol in wanted]
    kept.prune("objects", _KEPT)
