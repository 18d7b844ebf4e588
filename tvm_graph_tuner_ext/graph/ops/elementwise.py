"""Ops that work on each element alone, with numpy's broadcasting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..layouts import broadcast_shapes
from .spec import (
    ELEMENTWISE,
    REQUIRED,
    Attrs,
    Native,
    OpCall,
    OpSpec,
    TensorType,
    read_only,
)

# Relay's own `round` takes halves away from zero, so its backend declares this op.
RELAY_ROUND_EVEN = "graph_tuner.round_even"


def broadcast_type(types: Sequence[TensorType], attrs: Attrs, dtype: str = "") -> TensorType:
    sizes = broadcast_shapes(*(type_.shape for type_ in types))
    return TensorType(sizes, attrs.get("dtype") or dtype or types[-1].dtype)


def _op(name: str, numpy: Callable[..., Any], dtype: str = "", **rest: Any) -> OpSpec:
    return OpSpec(name, partial(broadcast_type, dtype=dtype), role=ELEMENTWISE, numpy=numpy, **rest)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


def _relay_round_even(c: OpCall) -> Any:
    return c.ops.Call(c.ops.op.get(RELAY_ROUND_EVEN), c.inputs)


_AS_IN_NUMPY = """
    add subtract multiply maximum minimum power floor_divide negative abs sign floor ceil trunc
    left_shift right_shift bitwise_and bitwise_or bitwise_xor where
    exp log sqrt sin cos tan sinh cosh tanh
"""
_TESTS = """
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not isnan isinf isfinite
"""

OPS = [
    *(_op(name, getattr(np, name)) for name in _AS_IN_NUMPY.split()),
    *(_op(name, getattr(np, name), "bool") for name in _TESTS.split()),
    *(_op(f"a{f}", getattr(np, f"arc{f}")) for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    _op("bitwise_not", np.invert),
    _op("divide", _divide),
    _op("mod", np.fmod),
    _op("floor_mod", np.mod),
    _op("rsqrt", lambda x: 1 / np.sqrt(x)),
    _op("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    _op("erf", _erf),
    _op("round_even", np.rint, relay=_relay_round_even, relax=Native("round")),
    _op("nn.relu", lambda x: np.maximum(x, 0)),
    _op(
        "nn.leaky_relu",
        lambda x, alpha: np.where(x > 0, x, x * alpha),
        attrs={"alpha": 0.01},
        relax=Native("nn.leakyrelu"),
    ),
    _op(
        "clip",
        lambda x, a_min, a_max: np.maximum(np.minimum(x, a_max), a_min),
        attrs={"a_min": REQUIRED, "a_max": REQUIRED},
        relax=lambda c: c.ops.clip(*c.inputs, c.attrs["a_min"], c.attrs["a_max"]),
    ),
    _op("cast", lambda x, dtype: x, attrs={"dtype": REQUIRED}, relax=Native("astype")),
    *read_only(
        """
        trunc_divide copy round log2 log10 fast_exp fast_tanh fast_erf zeros_like ones_like
        atan2 log_add_exp nn.gelu_tanh nn.selu nn.softplus
        """,
        ELEMENTWISE,
    ),
]
