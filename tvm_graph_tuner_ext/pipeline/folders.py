"""The folder that `tune` and `build` write."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.backend import load_backend
from ..codegen.linking import RUNTIME_FOLDER
from ..core import publishing
from ..core.errors import TunerError
from ..graph.workloads import Workload
from ..kernels.spec import Config
from ..report import FILE_NAME as REPORT
from ..report import leave_page
from ..runtime.model import Library
from .plan import Plan

if TYPE_CHECKING:  # it needs the onnx package
    from ..verify.onnx_model import OnnxModel

_INTERFACES = "model.py", "model.h"
_MARK = b"Written by tvm-graph-tuner"  # in the first line of each
_ON_EXECUTOR = "model.so needs TVM, and has no C API, as"
FILES = "model.so", *_INTERFACES, "plan.json", "kernels.log", REPORT


def prepare(folder: Path) -> None:
    """Fail now, not after the search, if the folder cannot take the results."""
    publishing.prepare(folder, FILES)
    for path in (folder / name for name in _INTERFACES):
        if path.is_file() and _MARK not in path.read_bytes().partition(b"\n")[0]:
            raise TunerError(
                f"{path} is not one of ours, and would be replaced; choose another output folder"
            )


def publish(
    plan: Plan,
    path: Path,
    model: "OnnxModel | None",
    log: Iterable[tuple[Workload, Config, float]] | Path,
    folder: Path,
) -> None:
    """`path` is the library. `log` is the entries of kernels.log, or an earlier one to keep."""
    info, library = plan.target_here(), Library(path)
    assert library.description
    needs_tvm = library.description["needs_tvm"]
    plan.instructions = info.arch, *info.flags.split()
    plan.library_digest = library.digest
    plan.model_digest = model.digest() if model else ""
    plan.notes = [note for note in plan.notes if not note.startswith(_ON_EXECUTOR)]
    if needs_tvm:
        plan.notes.append(f"{_ON_EXECUTOR} {needs_tvm}")
    prepare(folder)
    with publishing.publishing(folder, FILES) as stage:
        shutil.move(path, stage / "model.so")
        for name in () if needs_tvm else _INTERFACES:
            shutil.copyfile(RUNTIME_FOLDER / name, stage / name)
        plan.save(stage / "plan.json")
        if not isinstance(log, Path):
            load_backend().write_records(stage / "kernels.log", log, info)
        elif log.is_file():
            shutil.copyfile(log, stage / "kernels.log")
        leave_page(plan, stage)
