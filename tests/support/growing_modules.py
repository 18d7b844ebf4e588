"""Modules of the installed TVM whose `depth` functions inline to 2 ** depth operators."""

import tvm

from tests.conftest import IR

if IR == "relay":
    from tvm import relay

    TENSOR = relay.TensorType((2,))
    FUNCTION = relay.FuncType([TENSOR], TENSOR)

    def function(body):
        x = relay.Var("x", TENSOR)
        return relay.Function([x], body(x), TENSOR)

    def doubling(depth, reach):
        """`reach(f)` is an expression for the function f."""
        functions = {}
        call = relay.tanh
        for name in [*(f"f{i}" for i in range(depth - 1)), "main"]:
            callee = relay.GlobalVar(name)
            functions[callee] = function(lambda x, call=call: call(call(x)))
            call = lambda x, callee=callee: relay.Call(reach(callee), [x])  # noqa: E731
        return tvm.IRModule(functions)

    def named(f):
        return relay.Let(name := relay.Var("name"), f, name)

    def in_a_tuple(f):
        return relay.TupleGetItem(relay.Tuple([relay.const(0), f]), 1)

    def passed(depth):
        """No function names the one that it calls."""
        made = function(relay.tanh)
        for _ in range(depth):
            f = relay.Var("f", FUNCTION)
            made = relay.Function([f], function(lambda x, f=f: f(f(x))), FUNCTION)(made)
        return tvm.IRModule({"main": function(lambda x: relay.Call(made, [x]))})

    def chain(length):
        def body(x):
            for _ in range(length):
                x = relay.tanh(x)
            return x

        return tvm.IRModule({"main": function(body)})

else:
    from tvm import relax

    TENSOR = relax.TensorType((2,), "float32")
    FUNCTION = relax.FuncType([TENSOR], TENSOR)

    def add(builder, name, body, *more):
        x = relax.Var("x", TENSOR)
        with builder.function(name, [x, *more]):
            return builder.emit_func_output(builder.emit(body(x, *more)))

    def doubling(depth, reach):
        builder = relax.BlockBuilder()
        call = relax.op.tanh
        for name in [*(f"f{i}" for i in range(depth - 1)), "main"]:
            callee = add(builder, name, lambda x, call=call: call(builder.emit(call(x))))
            call = lambda x, callee=callee: relax.Call(reach(callee), [x])  # noqa: E731
        return builder.get()

    def named(f):
        return relax.BlockBuilder.current().emit(f)

    def in_a_tuple(f):
        return named(relax.TupleGetItem(named(relax.Tuple([relax.const(0), f])), 1))

    def passed(depth):
        builder = relax.BlockBuilder()
        made = add(builder, "f", relax.op.tanh)
        for name in [*(f"f{i}" for i in range(depth - 1)), "main"]:
            f = relax.Var("f", FUNCTION)
            twice = add(builder, f"twice_{name}", lambda x, f: f(named(f(x))), f)
            made = add(builder, name, lambda x, twice=twice, made=made: twice(x, made))
        return builder.get()

    def chain(length):
        def body(x):
            for _ in range(length - 1):
                x = named(relax.op.tanh(x))
            return relax.op.tanh(x)

        add(builder := relax.BlockBuilder(), "main", body)
        return builder.get()


MODULES = {
    "calls": lambda depth: doubling(depth, lambda f: f),
    "aliases": lambda depth: doubling(depth, named),
    "tuples": lambda depth: doubling(depth, in_a_tuple),
    "arguments": passed,
}
