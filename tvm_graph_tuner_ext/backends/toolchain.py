"""The installed TVM, behind the few calls that measuring needs."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol, cast

import numpy as np

from ..core.compilers import find_compiler
from ..core.errors import TunerError, WrongTVM, one_line, warn
from ..core.files import PathLike, replacing
from ..core.targets import TargetInfo
from ..graph.layouts import Transform
from ..kernels.transforms import cuda_grid
from ..kernels.transforms.trials import ScheduledTransform

__all__ = ["TargetInfo", "Toolchain", "installed_ir", "load_toolchain"]

_CURE = 'in the project folder run pip install ".[relay]" (TVM 0.19) or ".[relax]" (TVM 0.27)'
_OLDEST = {"relay": (0, 14), "relax": (0, 27)}
_FIRST_CRASHING_FFI = (0, 1, 15)


class Toolchain(Protocol):
    """Implemented by the modules relay.toolchain and relax.toolchain.

    Modules, tensors, devices and sessions are TVM's own objects. Both TVMs give them
    `module.time_evaluator`, `tensor.numpy`, `session.upload` and `session.load_module`.
    """

    name: str  # "relay" or "relax"
    version: str  # of TVM
    transform_version: int  # of the transforms' schedules; see `transform_code`

    def target(self, spec: Any = None) -> TargetInfo:
        """Resolve None (this CPU), an option string, JSON, a dict, a Target or a TargetInfo."""

    def tvm_target(self, info: TargetInfo) -> Any: ...

    def code_generators(self) -> list[str]:
        """Which of "x86_64", "aarch64" and "cuda" this TVM compiles for."""

    def device(self, info: TargetInfo, session: Any = None) -> Any:
        """The device that runs the target's code, here or at the end of an RPC session."""

    def tensor(self, array: np.ndarray, device: Any = None) -> Any:
        """A copy of the array on the device, by default this CPU."""

    def compile_transform(self, transform: Transform, info: TargetInfo) -> Any:
        """A module with the function `transform(source, result)`, scheduled as in a built model."""

    def compile_trials(
        self, trials: Mapping[str, ScheduledTransform], info: TargetInfo, checks: bool = False
    ) -> Any:
        """One module with a function of each name. `checks` of their arguments compile slowly."""

    def export(self, module: Any, path: PathLike, info: TargetInfo) -> None:
        """Link a module, or what a model's build returned, into a shared library, atomically."""

    def write_kernel(
        self, trial: ScheduledTransform, info: TargetInfo, stem: Path
    ) -> tuple[Path, str]:
        """Write a transform for a bundle's runner, and return the file and its function's symbol.

        The file is an object or, for CUDA, source with a function `(source, result)` to launch it.
        """

    def idle_function(self) -> Any:
        """A function that takes any arguments and does nothing, to time the cost of a call."""

    def connect_tracker(self, host: str, port: int) -> Any: ...

    def start_model(
        self, library: Any, inputs: Mapping[str, np.ndarray], device: Any, open_program: Any = None
    ) -> tuple[Callable[[], float], list[np.ndarray]]:
        """Run a model over RPC. Gives a function that times a warm run, and the outputs.

        `open_program` is the library's description, if it is a Program with open sizes.
        """


def installed_ir() -> Literal["relay", "relax"] | None:
    """The graph IR of the installed TVM, found without importing it."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        return None
    return "relay" if (Path(spec.origin).parent / "relay").is_dir() else "relax"


def required_ir() -> str:
    if (ir := installed_ir()) is None:
        raise WrongTVM(f"TVM is not installed; {_CURE}")
    return ir


@cache
def import_tvm() -> Any:
    ir = required_ir()
    try:
        tvm = importlib.import_module("tvm")
    except Exception as error:  # a missing shared library is an OSError or a RuntimeError
        raise WrongTVM(f"TVM does not import ({one_line(error)}); {_CURE}") from error
    if _release(tvm.__version__) < _OLDEST[ir]:
        raise WrongTVM(f"TVM {tvm.__version__} is not supported; in a new environment, {_CURE}")
    if ir == "relax":
        _check_ffi()
    return tvm


def has_compiler() -> bool:
    """Whether TVM is imported, and has LLVM."""
    return "tvm" in sys.modules and bool(code_generators_of(import_tvm()))


@cache
def load_toolchain() -> Toolchain:
    version = import_tvm().__version__
    try:
        if has_compiler():
            return cast(
                Toolchain, importlib.import_module(f"{__package__}.{required_ir()}.toolchain")
            )
    except (ImportError, AttributeError) as error:
        raise WrongTVM(f"TVM {version} is not usable ({one_line(error)}); {_CURE}") from error
    if os.environ.get("TVM_USE_RUNTIME_LIB"):
        raise WrongTVM("this needs TVM's compiler; unset TVM_USE_RUNTIME_LIB")
    raise WrongTVM(f"this TVM {version} was built without LLVM; {_CURE}")


def transform_code(toolchain: Toolchain, info: TargetInfo) -> int:
    """The version of the transforms' code for that target. Stored timings are keyed by it."""
    return toolchain.transform_version + (cuda_grid.REVISION if info.kind == "cuda" else 0)


def compile_one(transform: Transform, info: TargetInfo) -> Any:
    """`Toolchain.compile_transform`, which is the same under both TVMs."""
    trials = {"transform": ScheduledTransform(transform)}
    return load_toolchain().compile_trials(trials, info, checks=True)


def link(module: Any, path: PathLike, info: TargetInfo, objects: Sequence[Path] = ()) -> None:
    """`Toolchain.export`, which is the same under both TVMs."""
    compiler = find_compiler(info)
    try:
        with replacing(path) as scratch:
            module.export_library(str(scratch), addons=list(map(str, objects)), cc=compiler)
    except (OSError, RuntimeError) as error:
        # The linker's own words come before the compiler's, and before TVM's echo of the command.
        said = re.split(r"^(?:collect2|Command line):", str(error), maxsplit=1, flags=re.M)[0]
        cause = one_line(RuntimeError(said))
        raise TunerError(f"cannot write the library {path}: {cause}") from error


def files_of(module: Any, info: TargetInfo, folder: Path) -> list[Path]:
    """The object files that `link` would link, written into the folder."""
    files: list[Path] = []

    def gather(_: str, paths: Sequence[str], **options: Any) -> None:
        # In place of code that a module lacks, TVM writes an empty C file.
        files.extend(Path(path) for path in paths if path.endswith(".o"))

    # A module with no code of its own does not know its target.
    triple = info.options.get("mtriple") or import_tvm().target.codegen.llvm_get_system_triple()
    gather.get_target_triple = lambda: str(triple)  # type: ignore[attr-defined]
    module.export_library(str(folder / "unused.so"), fcompile=gather, workspace_dir=str(folder))
    return files


def code_generators_of(tvm: Any) -> list[str]:
    """`Toolchain.code_generators`, given the `tvm` package."""
    if not tvm.get_global_func("target.build.llvm", True):
        return []
    known = [str(name) for name in tvm.target.codegen.llvm_get_targets()]
    cuda = ["cuda"] if tvm.get_global_func("target.build.cuda", True) else []
    return [arch for arch in ("x86_64", "aarch64") if arch in known] + cuda


def _check_ffi() -> None:
    try:
        version = importlib.metadata.version("apache-tvm-ffi")
    except importlib.metadata.PackageNotFoundError:
        return
    if _release(version) >= _FIRST_CRASHING_FFI:
        warn(
            f"apache-tvm-ffi {version} is known to crash TVM 0.27; "
            "run pip install apache-tvm-ffi==0.1.14.post1"
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))
