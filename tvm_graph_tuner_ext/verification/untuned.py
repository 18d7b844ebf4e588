"""The untuned build of a model: the reference of last resort, and what is delivered instead."""

import hashlib
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import Params, load_backend
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.files import replacing
from ..core.isolation import compile_apart
from ..devices.store import cache_folder
from ..graph.graph import Graph
from ..plan.plan import Plan
from .reference import Reference

# An untuned build that took this many seconds is kept for the next run, and so many are kept.
_WORTH_KEEPING, _KEPT = 8, 4


def with_last_resort(
    reference: Reference, plan: Plan, model: tuple[Any, Params | None], graph: Graph
) -> Reference:
    """The untuned build where there is no other reference, unless that is what is checked."""
    if plan.untuned or not reference.wants_untuned:
        return reference
    with tempfile.TemporaryDirectory() as scratch:

        def build() -> Path:
            path = Path(scratch, "untuned.so")
            build_untuned_library(model, graph, plan.target_here(), path)
            return path

        return reference.or_untuned(build)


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
            builds = sorted(kept.parent.glob("[!.]*.so"), key=lambda p: p.stat().st_mtime)
            for old in builds[:-_KEPT]:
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
