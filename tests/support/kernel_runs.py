"""Runs our kernels under the installed TVM, alone or inside a model."""

import ctypes
from functools import lru_cache

import numpy as np
import tvm

from tests.conftest import IR
from tests.support.guards import guarded
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.kernels.arguments import signature

if IR == "relay":
    from tvm import relay
    from tvm.contrib import graph_executor

    from tvm_graph_tuner_ext.backends.relay.kernels import call, compile_kernels

    tensor = tvm.nd.array

    def in_place(array):
        view, _ = array_with_shape = tvm.runtime.ndarray.numpyasarray(array)
        handle = tvm.runtime.ndarray._make_array(ctypes.pointer(view), True, False)
        return handle, array_with_shape
else:
    import tvm_ffi
    from tvm import relax

    from tvm_graph_tuner_ext.backends.relax.kernels import call, compile_kernels
    from tvm_graph_tuner_ext.backends.relax.sizes import SizeVariables

    tensor = tvm.runtime.tensor

    def in_place(array):
        return tvm_ffi.from_dlpack(array), array


# Not by the name of the CPU, which under a hypervisor may imply other instructions than it has.
HOST = load_toolchain().tvm_target(load_toolchain().target())


def compile_kernel(kernel, target):
    return compile_kernels([kernel], target)


@lru_cache(1)
def _compiled_here(kernel):
    return compile_kernel(kernel, HOST)


def run_alone(kernel, arguments):
    shape, dtype = signature(kernel)[-1]
    out = tensor(np.full(shape, np.nan if dtype == "float32" else 99, dtype))
    _compiled_here(kernel)["main"](*map(tensor, arguments), out)
    return out.numpy()


def run_guarded(kernel, arguments, point):
    """At those sizes, with each array's end against a page that cannot be touched."""
    shape, dtype = at(signature(kernel)[-1], point)
    arrays = [guarded(x) for x in (*arguments, np.full(shape, 99, dtype))]
    held = list(map(in_place, arrays))
    _compiled_here(kernel)["main"](*(handle for handle, _ in held))
    return arrays[-1]


def run_in_model(calls, executor="graph"):
    """The result of each (kernels, arguments) pair, from one model. Later vectors are constants."""
    inputs = [x for _, arguments in calls for i, x in enumerate(arguments) if x.ndim > 1 or not i]

    def bind(arguments, variables, const):
        return [
            next(variables) if array.ndim > 1 or not i else const(array, str(array.dtype))
            for i, array in enumerate(arguments)
        ]

    if IR == "relay":
        params = [
            relay.var(f"x{i}", shape=array.shape, dtype=str(array.dtype))
            for i, array in enumerate(inputs)
        ]
        variables = iter(params)
        results = [call(kernels, bind(args, variables, relay.const)) for kernels, args in calls]
        module = tvm.IRModule.from_expr(relay.Function(params, relay.Tuple(results)))
        with tvm.transform.PassContext(opt_level=3):
            if executor == "vm":
                machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(module, HOST), tvm.cpu())
                return [out.numpy() for out in machine.run(*inputs)]
            model = graph_executor.GraphModule(relay.build(module, HOST)["default"](tvm.cpu()))
        model.run(**{f"x{i}": array for i, array in enumerate(inputs)})
        return [model.get_output(i).numpy() for i in range(len(calls))]
    params = [relax.Var("x", relax.TensorType(x.shape, str(x.dtype))) for x in inputs]
    variables = iter(params)
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            results = [
                call(builder, ks, bind(args, variables, relax.const), SizeVariables())
                for ks, args in calls
            ]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    module = relax.get_pipeline("zero")(builder.get())
    machine = relax.VirtualMachine(tvm.compile(module, HOST), tvm.cpu())
    return [out.numpy() for out in machine["main"](*map(tensor, inputs))]
