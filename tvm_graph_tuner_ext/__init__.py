"""A graph-level layout tuner for Apache TVM. Names load lazily, so importing needs no TVM."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "tune": "pipeline.tuning",
    "extract_tasks": "pipeline.extraction",
    "load": "pipeline.serving",
    "load_model": "backends.reading",
    "Plan": "pipeline.plan",
    "Transform": "graph.layouts",
    "OPT_OUT_OP": "graph.roles",
    "register_role": "graph.roles",
    "measure_transforms": "measure.transforms",
    "CostModel": "report.cost_model",
    "BaseGraphTuner": "stock",
    "DPTuner": "stock",
    "PBQPTuner": "stock",
    "TunerError": "core.errors",
    "TunerWarning": "core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
