"""Running the drop-in tuners on synthetic records, and building what they write."""

import numpy as np
import tvm
from tvm import autotvm, relay

from tests.support.checks import run_built, untuned_numbers
from tests.support.records import CONV2D, TARGET, conv_records, rate_record
from tests.support.relay_graphs import input_shapes, random_inputs
from tvm_graph_tuner_ext import DPTuner
from tvm_graph_tuner_ext.backends.relay.backend import transforms_in
from tvm_graph_tuner_ext.utils import expr2graph

QUIET = dict(verbose=False, log_file=None)


def records_for(mod, ops=(CONV2D,), count=4, seed=0):
    """Synthetic records for each conv as it is written; extracting tasks would compile."""
    nodes = []
    for function in mod.functions.values():
        expr2graph(function, ops, {}, nodes, TARGET)
    workloads = dict.fromkeys(w for node in nodes for w in node.get("workloads", ()))
    return conv_records([autotvm.task.create(w[0], w[1:], TARGET) for w in workloads], count, seed)


def make(mod, params, records=None, tuner=DPTuner, ops=(CONV2D,), target=TARGET, **options):
    records = records_for(mod) if records is None else records
    return tuner(mod, input_shapes(mod, params), records, ops, target, **QUIET, **options)


def tuned(*args, **options):
    tuner = make(*args, **options)
    tuner.benchmark_layout_transform(layout_records=rate_record(), infer_layout=True)
    tuner.run()
    return tuner


@tvm.instrument.pass_instrument
class _Spy:
    """Keeps the module that is about to be fused, and how many records were used up by then."""

    def __init__(self, seen):
        self.seen = seen

    def run_before_pass(self, mod, info):
        if info.name == "FuseOps" and not self.seen:
            self.seen.update(mod=mod, used=getattr(autotvm.DispatchContext.current, "_counter", 0))


def _only_weights(params):
    """Such params stay unbound: folding compiles each, and changes nothing that is checked."""
    return all(name.startswith("w") for name in params)


def compiled_with(records, mod, params, vm=False, target=f"{TARGET} -opt-level=0"):
    """TVM's own build under these records, and the transforms that it runs."""
    seen = {}
    build = relay.vm.compile if vm else relay.build
    relay.backend.te_compiler.get().clear()
    passes = tvm.transform.PassContext(opt_level=3, instruments=[_Spy(seen)])
    with autotvm.apply_graph_best(records) as context, passes:
        built = build(mod.clone(), target, params=None if _only_weights(params) else params)
    assert seen["used"] == len(context._records)
    return built, sorted(transforms_in(seen["mod"]))


def assert_builds_right(records, mod, params, vm=False, untuned=None):
    """Returns the transforms that the build runs. `untuned` is what `untuned_numbers` gave."""
    inputs, expected = untuned or untuned_numbers(mod, params, random_inputs(mod, params))
    built, transforms = compiled_with(records, mod, params, vm)
    if _only_weights(params):
        inputs = {x.name_hint: (inputs | params)[x.name_hint] for x in mod["main"].params}
    for ours, theirs in zip(run_built(built, inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return transforms


def transforms_with(records, mod, params=None):
    """The transforms that TVM's passes place under these records, with no code generated."""
    seen = {}
    passes = tvm.transform.PassContext(opt_level=3, instruments=[_Spy(seen)])
    with autotvm.apply_graph_best(records) as context, passes:
        relay.optimize(mod.clone(), TARGET, params)
    assert seen["used"] == len(context._records)
    return sorted(transforms_in(seen["mod"]))
