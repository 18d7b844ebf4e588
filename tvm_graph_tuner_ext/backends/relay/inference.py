"""TVM's type inference, made to print nothing and to fail in one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import relay
from tvm.ir import diagnostics

from ...core.errors import TunerError, one_line
from .walk import Functions

_RENDERER = "diagnostics.OverrideRenderer"


@contextmanager
def _collected() -> Iterator[list[str]]:
    messages: list[str] = []
    previous = tvm.get_global_func(_RENDERER, allow_missing=True)
    diagnostics.override_renderer(lambda ctx: messages.extend(d.message for d in ctx.diagnostics))
    try:
        # A failure leaves its errors in the context, where they would fail the enclosing pass.
        with tvm.transform.PassContext():
            yield messages
    finally:
        if previous is None:
            diagnostics.override_renderer(None)
        else:
            tvm.register_func(_RENDERER, previous, override=True)


def infer(mod: tvm.IRModule) -> tvm.IRModule:
    """A type-checked copy of `mod`."""
    if not isinstance(mod, tvm.IRModule):
        raise TunerError(f"expected an IRModule, not {type(mod).__name__}; use IRModule.from_expr")
    program = Functions(mod)
    # TVM infers each function apart, so it must be told what the others return.
    if any(f.ret_type is None and g.name_hint != "main" for g, f in program.functions.items()):
        known = dict(mod.functions.items())
        for name in program.callees_first():
            if name in program.functions and known[name].ret_type is None:
                needed = {callee: known[callee] for callee in program.callees_first([name])}
                known[name] = typed(tvm.IRModule(needed, mod.type_definitions))[name]
        mod = program.with_functions(known)
    return typed(mod)


def typed(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's pass alone, which keeps the functions in their order."""
    with _collected() as messages:
        try:
            return relay.transform.InferType()(mod)
        except tvm.TVMError as error:
            reason = " ".join(messages[0].split())[:400] if messages else one_line(error)
            raise TunerError(f"the module does not type-check: {reason}") from None


def result_type(call: relay.Call, types: Sequence[relay.Type]) -> relay.Type | None:
    """What the operator of `call` returns for arguments of `types`; None if it rejects them."""
    params = [relay.Var(f"p{index}", of) for index, of in enumerate(types)]
    probe = relay.Function(params, relay.Call(call.op, params, call.attrs))
    try:
        return typed(tvm.IRModule.from_expr(probe))["main"].ret_type
    except (TunerError, tvm.TVMError):
        return None
