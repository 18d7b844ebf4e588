"""TVM's own build of a model: the reference of last resort, and the baseline of its timing."""

import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import Params, target_of
from ..backends.libraries import write_tvms_own
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core import kept
from ..core.isolation import compile_apart
from ..graph.graph import Graph
from ..planning.plan import PlanRecord
from .reference import Reference

# An untuned build that took this many seconds is kept for the next run, and so many are kept.
_WORTH_KEEPING = 8
_KEPT = 4


def with_last_resort(
    reference: Reference,
    plan: PlanRecord,
    model: tuple[Any, Params | None],
    graph: Graph,
    scratch: Path,
) -> Reference:
    """The untuned build where there is no other reference, unless that is what is checked."""
    if plan.untuned or reference.name:
        return reference

    def build() -> Path:
        build_untuned_library(model, graph, target_of(plan), scratch / "untuned.so")
        return scratch / "untuned.so"

    return reference.or_untuned(build)


def build_untuned_library(
    model: tuple[Any, Params | None], graph: Graph, info: TargetInfo, path: Path
) -> None:
    name = f"{_digest(graph, info)}.so"
    if kept.fetch("untuned", name, path):
        return
    started = time.monotonic()
    compile_apart(lambda: write_tvms_own(*model, info, path))
    if time.monotonic() - started > _WORTH_KEEPING and all(n.op != "opaque" for n in graph.nodes):
        kept.keep("untuned", name, path)
        kept.prune("untuned", _KEPT)


def _digest(graph: Graph, info: TargetInfo) -> str:
    nodes = [(node.op, node.inputs, node.attrs) for node in graph.nodes]
    compiler = kept.source_digest(), load_toolchain().version, info.text
    text = repr((compiler, graph.inputs, graph.values, nodes, graph.outputs))
    digest = hashlib.sha256(text.encode())
    for load in graph.constants.values():
        digest.update(np.ascontiguousarray(load()).tobytes())
    return digest.hexdigest()[:32]
