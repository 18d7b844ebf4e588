"""The stand-ins for the tuners of tvm.autotvm.graph_tuner, which only Relay has."""

from .errors import WrongTVM
from .toolchain import installed_ir

if installed_ir() != "relay":
    raise WrongTVM(
        "DPTuner, PBQPTuner and their helpers need Relay and autotvm, which left TVM in 0.20; "
        'pip install ".[relay]" in a new environment, or call tune(), which also runs on Relax'
    )

from .relay.stock.tuners import BaseGraphTuner, DPTuner, PBQPTuner

__all__ = ["BaseGraphTuner", "DPTuner", "PBQPTuner"]
