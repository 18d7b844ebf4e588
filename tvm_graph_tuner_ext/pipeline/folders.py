"""The folder that `tune` and `build` write."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..backends.backend import load_backend
from ..codegen.linking import RUNTIME_FOLDER
from ..core import publishing
from ..core.errors import TunerError
from ..graph.workloads import Workload
from ..kernels.spec import Config
from ..report import FILE_NAME as REPORT
from ..report import leave_page
from ..runtime.model import Library
from ..verify.reference import model_of
from .job import BuildJob
from .plan import Plan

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


def publish_plan(plan: Plan, folder: Path) -> None:
    """The folder of a plan for a GPU, which has no library."""
    with publishing.publishing(folder, FILES) as stage:
        plan.save(stage / "plan.json")
        leave_page(plan, stage)


def published(
    job: BuildJob, plan: Plan, log: Iterable[tuple[Workload, Config, float]] | Path, folder: Path
) -> Plan:
    """Move the job's library into the folder, and give the plan that is saved beside it.

    `log` is the entries of kernels.log, or an earlier one to keep.
    """
    info = plan.target_here()
    library = Library(job.library)
    assert library.description
    needs_tvm = library.description["needs_tvm"]
    model = job.reference.model if job.reference else model_of(job.model[0], job.net.graph)[0]
    plan = replace(
        plan,
        instructions=(info.arch, *info.flags.split()),
        library_digest=library.digest,
        model_digest=model.digest() if model else "",
        notes=tuple(note for note in plan.notes if not note.startswith(_ON_EXECUTOR)),
    )
    if needs_tvm:
        plan = plan.noting(f"{_ON_EXECUTOR} {needs_tvm}")
    prepare(folder)
    with publishing.publishing(folder, FILES) as stage:
        shutil.move(job.library, stage / "model.so")
        for name in () if needs_tvm else _INTERFACES:
            shutil.copyfile(RUNTIME_FOLDER / name, stage / name)
        plan.save(stage / "plan.json")
        if not isinstance(log, Path):
            load_backend().write_records(stage / "kernels.log", log, info)
        elif log.is_file():
            shutil.copyfile(log, stage / "kernels.log")
        leave_page(plan, stage)
    return plan
