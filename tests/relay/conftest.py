import pytest
from tvm.relay.backend import te_compiler

from tvm_graph_tuner_ext.backends.relay.context import build_options


@pytest.fixture(autouse=True)
def quick_lowering(monkeypatch):
    """For the builds that tests ask of TVM itself."""
    monkeypatch.setattr(te_compiler, "libinfo", build_options)
