"""The stand-ins for the tuners of tvm.autotvm.graph_tuner, which only Relay has."""

from .backends.toolchain import installed_ir
from .core.errors import WrongTVM

if installed_ir() != "relay":
    raise WrongTVM(
        "DPTuner, PBQPTuner and their helpers need Relay and autotvm, which left TVM in 0.20; "
        'pip install ".[relay]" in a new environment, or call tune(), which also runs on Relax'
    )

# No tuner here uses these three. They work on what a script gives them, so TVM's own serve.
from tvm.autotvm.graph_tuner.base_graph_tuner import get_infer_layout, layout_transform
from tvm.autotvm.graph_tuner.dynamic_programming_stage import DPStage

from .drop_in.tuners import BaseGraphTuner, DPTuner, PBQPTuner

__all__ = [
    "BaseGraphTuner",
    "DPTuner",
    "PBQPTuner",
    "DPStage",
    "get_infer_layout",
    "layout_transform",
]
