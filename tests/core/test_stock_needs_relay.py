import importlib
import sys

import pytest

from tvm_graph_tuner_ext.backends import toolchain
from tvm_graph_tuner_ext.core.errors import WrongTVM


@pytest.mark.parametrize("ir", [None, "relax"])
@pytest.mark.parametrize("module", ["stock", "utils"])
def test_stock_names_explain_that_they_need_relay(monkeypatch, ir, module):
    monkeypatch.setattr(toolchain, "installed_ir", lambda: ir)
    for name in ("stock", "utils"):
        monkeypatch.delitem(sys.modules, f"tvm_graph_tuner_ext.{name}", raising=False)
        monkeypatch.delitem(vars(sys.modules["tvm_graph_tuner_ext"]), name, raising=False)
    with pytest.raises(WrongTVM, match=r"need Relay.*tune\(\)"):
        importlib.import_module(f"tvm_graph_tuner_ext.{module}")
