"""From C and object files to a shared library that needs only libc and libm."""

import hashlib
import json
import mmap
import re
import struct
import subprocess
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from elftools.elf.elffile import ELFFile

from .. import runtime
from ..core import kept
from ..core.compilers import find_compiler
from ..core.errors import TunerError
from ..core.isolation import compiling_apart
from ..core.targets import TargetInfo
from .compiler import Compiler, NeedsExecutor
from .render import WEIGHTS_SECTION

RUNTIME_FOLDER = Path(runtime.__file__).parent
C_OPTIONS = "-std=gnu11", "-fPIC", "-U_FORTIFY_SOURCE", f"-I{RUNTIME_FOLDER}"
# Integers wrap around, and floats are rounded after each op, as numpy's are.
_LOOP_OPTIONS = "-O3", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"
_VECTOR_OPTIONS = {
    "sse4_1": "-msse4.1",
    "fma": "-mfma",
    **{flag: f"-m{flag}" for flag in ("avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl")},
}

HOOKS = [f"__TVMBackend{name}" for name in ("ParallelLaunch", "AllocWorkspace", "FreeWorkspace")]
_SEALED = ".text", ".ltext", ".rodata", ".lrodata", WEIGHTS_SECTION
_SEAL = struct.Struct("<qQQ")  # runtime/seals.c has its fields

# Our entries, and what Python and each TVM look for.
_EXPORTS = """{
  global: model_*; PyInit_model; __tvm_dev_mblob; __tvm_ffi_model_*; __tvm_ffi__library_bin;
    __tvm_ffi_shape_func; "default";
  local: *;
};
"""
# The weights come last, since code must lie within 2 GB of the data that it refers to.
_LAYOUT = f"""SECTIONS {{
  {WEIGHTS_SECTION} ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : {{
    *({WEIGHTS_SECTION})
  }}
}} INSERT AFTER .bss;
"""


def run_compiler(info: TargetInfo, folder: Path, *arguments: object) -> None:
    command = [find_compiler(info), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if not line.startswith("collect2")]
        raise TunerError(f"cannot write the library: {' '.join(said[-2:])[-400:]}")


def compile_c(source: Path, info: TargetInfo, folder: Path, *options: str) -> Path:
    """The object file, in the folder."""
    result = folder / f"{source.stem}.o"
    run_compiler(info, folder, *C_OPTIONS, *options, "-x", "c", "-c", source, "-o", result)
    return result


def write_runtime(compiler: Compiler, info: TargetInfo, folder: Path) -> None:
    """runtime.o, which is compiled once."""
    key = json.dumps([find_compiler(info), compiler.c_options, kept.source_digest()])
    name = f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.o"
    if not kept.fetch("runtimes", name, folder / "runtime.o"):
        compiled = compile_c(RUNTIME_FOLDER / "runtime.c", info, folder, "-O1", *compiler.c_options)
        kept.keep("runtimes", name, compiled)
        kept.prune("runtimes", 8)


@contextmanager
def compiling_loops(source: str, info: TargetInfo, folder: Path) -> Iterator[list[Path]]:
    """The object file of generated loops, if there are any. It is written while the block runs."""
    vectors = [option for flag, option in _VECTOR_OPTIONS.items() if flag in info.flags.split()]

    def write() -> None:
        (folder / "loops.c").write_text(source)
        compile_c(folder / "loops.c", info, folder, *_LOOP_OPTIONS, *vectors)

    with compiling_apart([write] if source else []):
        yield [folder / "loops.o"] if source else []


def check_needs_no_tvm(objects: Sequence[Path]) -> None:
    """Raises NeedsExecutor if compiled code calls more of TVM than our runtime stands in for."""
    for path in objects:
        with open(path, "rb") as file:
            symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()  # type: ignore
            names = {x.name for x in symbols if x.entry.st_info.bind != "STB_LOCAL"}
        if any(re.match(r"_*TVM", name) for name in names.difference(HOOKS)):
            raise NeedsExecutor("one of its ops is a function of TVM's runtime")


def link(objects: Sequence[Path], info: TargetInfo, folder: Path, path: Path) -> None:
    (folder / "exports.map").write_text(_EXPORTS)
    (folder / "layout.ld").write_text(_LAYOUT)
    options = [
        "-Wl,--version-script=exports.map,-T,layout.ld",
        "-Wl,-Bsymbolic",  # so that two models in one process each call their own functions
        "-Wl,-z,defs,-z,noexecstack,--as-needed",
    ]
    libraries = "-nodefaultlibs", "-lm", "-lpthread", "-lc", "-lgcc"
    run_compiler(info, folder, "-shared", *objects, "-o", path.absolute(), *options, *libraries)


def seal(path: Path) -> int:
    """Write the checksums of a library's code and weights into it. Gives the weights' offset."""
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        sections = {section.name: section.header for section in ELFFile(file).iter_sections()}
        table = sections[".model_seals"]
        sealed = [sections[name] for name in _SEALED if name in sections and sections[name].sh_size]
        for i, header in enumerate(sealed):
            with memoryview(memory)[header.sh_offset :][: header.sh_size] as data:
                fields = header.sh_addr - table.sh_addr, header.sh_size, zlib.crc32(data)
            _SEAL.pack_into(memory, table.sh_offset + i * _SEAL.size, *fields)
    return int(sections[WEIGHTS_SECTION].sh_offset)
