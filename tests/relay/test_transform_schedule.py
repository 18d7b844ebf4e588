import re

import pytest
import tvm
from tvm import relay

from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relay import toolchain
from tvm_graph_tuner_ext.core.errors import WrongTVM

T = Transform((1, 32, 6, 20), "NCHW8c", "NCHW")


@tvm.instrument.pass_instrument
class Loops:
    """The kind and extent of each loop that reaches vectorisation."""

    def __init__(self, found):
        self.found = found

    def run_before_pass(self, mod, info):
        if info.name == "tir.VectorizeLoop":
            self.found += re.findall(r"for .* in (.*):", mod.script())


@pytest.mark.parametrize("target", [None, "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"])
def test_a_transform_is_timed_under_the_schedule_of_a_built_model(target, monkeypatch):
    info = toolchain.target(target)
    built = []
    timed = []
    context = tvm.transform.PassContext
    x = relay.var("x", shape=T.src_shape)
    mod = tvm.IRModule.from_expr(relay.layout_transform(x, T.src, T.dst))
    relay.backend.te_compiler.get().clear()
    with context(opt_level=3, instruments=[Loops(built)]):
        relay.build(mod, toolchain.tvm_target(info))
    monkeypatch.setattr(
        tvm.transform,
        "PassContext",
        lambda **options: context(**options, instruments=[Loops(timed)]),
    )
    toolchain.compile_transform(T, info)
    assert timed == built and any("parallel" in loop for loop in built)


def test_cuda_is_sent_to_relax():
    with pytest.raises(WrongTVM, match=r"\[relax\]"):
        toolchain.compile_transform(T, toolchain.target("cuda -arch=sm_80"))
