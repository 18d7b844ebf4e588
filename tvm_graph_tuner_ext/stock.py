"""The stand-ins for the tuners of tvm.autotvm.graph_tuner, which only Relay has."""

from .backends.toolchain import installed_ir
from .core.errors import WrongTVM

if installed_ir() != "relay":
    raise WrongTVM(
        "DPTuner, PBQPTuner and their helpers need Relay and autotvm, which left TVM in 0.20; "
        'pip install ".[relay]" in a new environment, or call tune(), which also runs on Relax'
    )

from .drop_in.tuners import BaseGraphTuner, DPTuner, PBQPTuner

__all__ = ["BaseGraphTuner", "DPTuner", "PBQPTuner"]
