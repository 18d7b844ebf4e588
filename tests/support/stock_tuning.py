"""Running the drop-in tuners on synthetic records, and building what they write."""

import numpy as np
import tvm
from tvm import autotvm, relay
from tvm.contrib import graph_executor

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


def execute(mod, params, built, bound=False):
    inputs = random_inputs(mod, params) | (params if _only_weights(params) and not bound else {})
    if isinstance(built, tvm.runtime.vm.Executable):
        results, arrays = [tvm.runtime.vm.VirtualMachine(built, tvm.cpu()).run(**inputs)], []
        while results:
            result = results.pop(0)
            if isinstance(result, tvm.nd.NDArray):
                arrays.append(result.numpy())
            else:
                results[:0] = list(result)
        return arrays
    executor = graph_executor.GraphModule(built["default"](tvm.cpu()))
    executor.run(**inputs)
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def build(mod, params, vm=False, target=TARGET, **context):
    relay.backend.te_compiler.get().clear()
    params = None if _only_weights(params) else params
    with tvm.transform.PassContext(**context):
        return (relay.vm.compile if vm else relay.build)(mod.clone(), target, params=params)


def compiled_with(records, mod, params, vm=False, target=TARGET):
    """TVM's own build under these records, and the transforms that it runs."""
    seen = {}
    with autotvm.apply_graph_best(records) as context:
        built = build(mod, params, vm, target, opt_level=3, instruments=[_Spy(seen)])
    assert seen["used"] == len(context._records)
    return built, sorted(transforms_in(seen["mod"]))


def build_with(records, mod, params, vm=False):
    """`compiled_with`, with the outputs in place of the library."""
    built, transforms = compiled_with(records, mod, params, vm)
    return execute(mod, params, built), transforms


def transforms_with(records, mod, params=None):
    """The transforms that TVM's passes place under these records, with no code generated."""
    seen = {}
    passes = tvm.transform.PassContext(opt_level=3, instruments=[_Spy(seen)])
    with autotvm.apply_graph_best(records) as context, passes:
        relay.optimize(mod.clone(), TARGET, params)
    assert seen["used"] == len(context._records)
    return sorted(transforms_in(seen["mod"]))


def assert_untuned_numbers(outputs, mod, params, vm=False, opt_level=1):
    expected = execute(mod, params, build(mod, params, vm, opt_level=opt_level))
    assert len(outputs) == len(expected)
    for ours, theirs in zip(outputs, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
