"""Building a plan's library, checking it against the untuned model, and publishing the results."""

import hashlib
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .backends.backend import Params, load_backend
from .backends.toolchain import TargetInfo, load_toolchain
from .core import publishing
from .core.configs import Config
from .core.errors import one_line, warn
from .core.files import replacing
from .core.isolation import compile_apart
from .core.workloads import Workload
from .devices import models
from .devices.device import Device
from .devices.jobs import Progress
from .devices.store import cache_folder
from .devices.worker import TrialFailed
from .graph.graph import Graph
from .plan.plan import Conversion, Plan, Timing
from .planning.network import Network
from .report import FILE_NAME as REPORT
from .report import leave_page

FILES = "model.so", "plan.json", "kernels.log", REPORT  # the library is there only with the rest

# An untuned build that took this many seconds is kept for the next run, and so many are kept.
_WORTH_KEEPING, _KEPT = 8, 4


def build_library(plan: Plan, net: Network, info: TargetInfo, path: Path) -> None:
    backend = load_backend()
    compile_apart(lambda: backend.export(backend.build(plan.lower(net), info), path, info))


def check(
    plan: Plan,
    model: tuple[Any, Params | None],
    graph: Graph,
    library: Path,
    device: Device,
    seconds: float,
    progress: Progress,
) -> None:
    """Time `library` against the untuned model, which replaces it if it is wrong or slower."""
    info, untuned = plan.target_here(), library.with_name("untuned.so")
    progress("Compiling the untuned model", None)
    started, libraries = time.monotonic(), [library, untuned]
    try:
        build_untuned_library(model, graph, info, untuned)
    except Exception as error:
        warn(f"TVM cannot build the untuned model ({one_line(error)}), so outputs go unchecked")
        libraries.pop()
    plan.spent["compiling"] += time.monotonic() - started

    progress("Checking and timing the model", seconds)
    started = time.monotonic()
    try:
        runs = models.run_models(device, libraries, plan.inputs, seconds)
    except TrialFailed as error:
        plan.notes.append(f"the model did not run on random inputs ({error}), so it is unchecked")
        warn(plan.notes[-1])
        return
    finally:
        plan.spent["measuring"] += time.monotonic() - started
    times, mismatch = (
        [run.seconds for run in runs],
        models.mismatch(runs[0].outputs, runs[-1].outputs),
    )
    plan.timing = Timing(str(device.machine), times[1] if times[1:] else None, times[0])
    if mismatch or times[-1] < times[0]:
        reason = f"the tuned one is wrong: {mismatch}" if mismatch else "it was the faster"
        plan.notes.append(f"the untuned model is delivered, as {reason}")
        if mismatch:
            warn(plan.notes[-1])
        transforms = load_backend().untuned_transforms(*model, info)
        plan.untuned, plan.conversions = True, [Conversion(t, 0.0, "default") for t in transforms]
        untuned.replace(library)


def publish(
    plan: Plan, library: Path, log: Iterable[tuple[Workload, Config, float]], folder: Path
) -> None:
    with publishing.publishing(folder, FILES) as stage:
        shutil.move(library, stage / "model.so")
        plan.save(stage / "plan.json")
        load_backend().write_records(stage / "kernels.log", log, plan.target_here())
        leave_page(plan, stage)


def build_untuned_library(
    model: tuple[Any, Params | None], graph: Graph, info: TargetInfo, path: Path
) -> None:
    digest = _digest(graph, info)
    kept = cache_folder() / "untuned" / f"{digest}.so"
    with suppress(OSError):
        shutil.copyfile(kept, path)
        return
    started, backend = time.monotonic(), load_backend()
    compile_apart(lambda: backend.export(backend.build_untuned(*model, info), path, info))
    if time.monotonic() - started > _WORTH_KEEPING and all(n.op != "opaque" for n in graph.nodes):
        with suppress(OSError):
            with replacing(kept) as scratch:
                shutil.copyfile(path, scratch)
            for old in sorted(kept.parent.glob("[!.]*.so"), key=lambda p: p.stat().st_mtime)[
                :-_KEPT
            ]:
                old.unlink()


def _digest(graph: Graph, info: TargetInfo) -> str:
    nodes = [(node.op, node.inputs, node.attrs) for node in graph.nodes]
    text = repr(
        (load_toolchain().version, info.text, graph.inputs, graph.values, nodes, graph.outputs)
    )
    digest = hashlib.sha256(text.encode())
    for load in graph.constants.values():
        digest.update(np.ascontiguousarray(load()).tobytes())
    return digest.hexdigest()[:32]
