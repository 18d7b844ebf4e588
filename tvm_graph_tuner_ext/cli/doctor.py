"""tvm-graph-tuner doctor."""

import importlib.util
import platform
from collections.abc import Callable

import typer

from .. import __version__
from ..core.errors import TunerError


def doctor() -> None:
    """Show the TVM, CPU and profiles found, and what to install for what is missing."""
    from ..backends.toolchain import load_toolchain
    from ..core.compilers import find_compiler
    from ..core.hardware import default_threads, this_machine
    from ..core.kept import cache_folder
    from ..cost.shipped import shipped_model

    def show(label: str, find: Callable[[], object]) -> bool:
        try:
            print(f"{label:<16} {find()}")
        except TunerError as error:
            print(f"{label:<16} MISSING: {error}")
            return False
        return True

    def generators() -> str:
        found = load_toolchain().code_generators()
        cuda = "" if "cuda" in found else ' (CUDA comes with pip install ".[relax]")'
        return ", ".join(found) + cuda

    def target() -> str:
        info = load_toolchain().target()
        return f"{info} ({info.lanes} float32 lanes, {info.registers} vector registers)"

    def onnx() -> str:
        if importlib.util.find_spec("onnx") is None:
            raise TunerError(f'run pip install ".[{load_toolchain().name}]" in the project folder')
        return "installed"

    def profiles() -> str:
        toolchain = load_toolchain()
        counts = range(1, this_machine().cores + 1)
        matching = [n for n in counts if shipped_model(toolchain.target(), n, toolchain.name)]
        if not matching:
            return "none for this CPU; `tune` scales the nearest, or run `tvm-graph-tuner profile`"
        return f"shipped for this CPU at threads = {', '.join(map(str, matching))}"

    show("tvm-graph-tuner", lambda: f"{__version__}, Python {platform.python_version()}")
    show("CPU", lambda: "; ".join([str(this_machine()), *this_machine().assumptions]))
    show("store", cache_folder)
    sound = [show("threads", default_threads)]
    sound.append(show("TVM", lambda: f"{load_toolchain().version} ({load_toolchain().name})"))
    if sound[-1]:
        sound += [show("code generators", generators), show("target", target), show("onnx", onnx)]
        sound.append(show("C++ compiler", lambda: find_compiler(load_toolchain().target())))
        sound.append(show("profiles", profiles))
    raise typer.Exit(0 if all(sound) else 1)
