"""Ops that neither TVM has, written as other ops of the table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..layouts import Shape
from ..strided import Strided
from .spec import Attrs, OpCall, OpSpec, TensorType


@dataclass(frozen=True)
class Term:
    """An expression of either IR, on which the table's other ops can be called."""

    ir: str
    call: OpCall
    expr: Any
    type: TensorType

    def apply(self, op: str, *others: "Term | float | np.ndarray", **attrs: Any) -> "Term":
        from . import OPS

        spec, terms = OPS[op], [self, *map(self._term, others)]
        assert spec.shape is not None
        attrs, types = {**spec.attrs, **attrs}, [term.type for term in terms]
        (type_,) = [t for t in [spec.shape(types, attrs)] if isinstance(t, TensorType)]
        if self.ir == "relax":
            attrs = {name: None if value == "" else value for name, value in attrs.items()}
        call = self.call._replace(inputs=[term.expr for term in terms], types=types, attrs=attrs)
        return Term(self.ir, self.call, spec.emit(self.ir, call), type_)

    def _term(self, value: "Term | float | np.ndarray") -> "Term":
        if isinstance(value, Term):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, self.type.dtype)
        dtype = str(array.dtype)
        expr = getattr(self.call.tvm, self.ir).const(array, dtype)
        return Term(self.ir, self.call, expr, TensorType(array.shape, dtype))

    def reshape(self, *shape: int) -> "Term":
        return self.apply("reshape", newshape=shape)

    def through(self, view: Strided, shape: Shape) -> "Term":
        if view.is_whole:
            return self.reshape(*shape)
        return self.apply("take", view.indices(shape)).apply("broadcast_to", shape=shape)

    def into(self, view: Strided) -> "Term":
        flat = self.reshape(view.size)
        return (
            flat if view.is_whole else flat.apply("take", np.argsort(view.indices(flat.type.shape)))
        )


def spelled(name: str, shape: Any, attrs: Attrs, spell: Callable[..., Term], **rest: Any) -> OpSpec:
    def emitter(ir: str) -> Callable[[OpCall], Any]:
        return lambda c: spell(*(Term(ir, c, *x) for x in zip(c.inputs, c.types)), **c.attrs).expr

    return OpSpec(
        name, shape, attrs, **{"relay": emitter("relay"), "relax": emitter("relax"), **rest}
    )
