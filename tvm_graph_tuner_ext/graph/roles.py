"""The one table of what each op may do about layouts.

A *tuned* op has kernel candidates (see workloads.py). A *flexible* op runs in any layout that
its rule accepts. Every other op is *fixed* to its written layout, so an unknown op is never wrong.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.errors import TunerError
from ..core.layouts import PLAIN, block_of

# The ops that the tuners look through unless told otherwise.
OPT_OUT_OP = ["layout_transform"]

Attrs = dict[str, Any]


class Move(NamedTuple):
    """An op as written, and the layout that it is asked to run in."""

    attrs: Attrs
    channels: int  # of its first operand
    written: str
    layout: str

    @property
    def block(self) -> int | None:
        return block_of(self.layout)

    def letter(self, axis: int) -> str:
        return self.written[axis % 4]

    def axis(self, axis: int) -> int:
        """Where a written axis lies in the new layout."""
        return self.layout.index(self.letter(axis))


class Rule(NamedTuple):
    # The attributes that change, or None if the op cannot run in that layout. The block is
    # already known to divide the channels of every operand and result.
    move: Callable[[Move], Attrs | None]
    operands: slice = slice(None)  # those that follow the layout
    counts_axes: bool = True  # its attributes number the axes of a four-axis tensor


def _named_layout(m: Move) -> Attrs | None:
    if m.layout[:4] != PLAIN and m.layout != "NHWC":
        return None
    return {"layout": m.layout} | ({"out_layout": ""} if m.attrs.get("out_layout") else {})


def _along_axis(m: Move) -> Attrs:
    return {"axis": m.axis(m.attrs["axis"])}


def _whole_axis(m: Move) -> Attrs | None:
    return None if m.block else _along_axis(m)


def _split(m: Move) -> Attrs | None:
    cuts = m.attrs["indices_or_sections"]
    if m.block and m.letter(m.attrs["axis"]) == "C" and isinstance(cuts, tuple):
        cuts = tuple(cut // m.block for cut in cuts)
    return _along_axis(m) | {"indices_or_sections": cuts}


def _reduce(m: Move) -> Attrs | None:
    listed = {m.letter(axis) for axis in m.attrs["axis"] or ()}
    letters = set(PLAIN) - listed if m.attrs["exclude"] else listed
    if not listed or not letters or not m.attrs["keepdims"] or (m.block and "C" in letters):
        return None
    return {"axis": tuple(sorted(map(m.layout.index, letters))), "exclude": False}


def _pad(m: Move) -> Attrs | None:
    widths = dict(zip(m.written, m.attrs["pad_width"]))
    if m.block and any(widths["C"]):
        return None
    inner = ((0, 0),) if m.block else ()
    return {"pad_width": tuple(widths[letter] for letter in m.layout[:4]) + inner}


def _slice(m: Move) -> Attrs | None:
    begin, end = list(m.attrs["begin"]), list(m.attrs["end"])
    axes, strides = m.attrs["axes"] or range(len(begin)), m.attrs["strides"] or ()
    strides = (*strides, *[1] * (len(begin) - len(strides)))
    if m.attrs["slice_mode"] != "end" or not len(axes) == len(begin) == len(end) == len(strides):
        return None
    for i, axis in enumerate(axes):
        if m.block and m.letter(axis) == "C":
            first, last, step = slice(begin[i], end[i], strides[i]).indices(m.channels)
            if step != 1 or first % m.block:
                return None
            begin[i], end[i] = first // m.block, last // m.block
    moved = tuple(map(m.axis, axes))
    return {"begin": tuple(begin), "end": tuple(end), "strides": strides, "axes": moved}


_FIRST = slice(1)
ELEMENTWISE = Rule(lambda m: {}, counts_axes=False)

_TABLE = {
    """
    add subtract multiply divide maximum minimum power mod floor_mod floor_divide trunc_divide
    left_shift right_shift bitwise_and bitwise_or bitwise_xor bitwise_not where
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not isnan isinf isfinite
    nn.relu nn.leaky_relu clip cast copy negative abs sign round floor ceil trunc
    sigmoid tanh exp log log2 log10 sqrt rsqrt erf fast_exp fast_tanh fast_erf
    sin cos tan sinh cosh asin acos atan asinh acosh atanh zeros_like ones_like
    atan2 log_add_exp nn.gelu nn.gelu_tanh nn.selu nn.softplus
    """: ELEMENTWISE,
    """
    nn.max_pool2d nn.avg_pool2d nn.global_max_pool2d nn.global_avg_pool2d
    nn.adaptive_max_pool2d nn.adaptive_avg_pool2d nn.upsampling image.resize2d
    """: Rule(_named_layout, _FIRST, counts_axes=False),
    "sum mean max min prod": Rule(_reduce),
    "nn.softmax nn.log_softmax nn.bias_add nn.batch_norm nn.prelu": Rule(_whole_axis, _FIRST),
    "graph_tuner.channel_shuffle": Rule(lambda m: {"layout": m.layout}, counts_axes=False),
    "concatenate": Rule(_along_axis),
    "split": Rule(_split),
    "nn.pad": Rule(_pad, _FIRST),
    "strided_slice": Rule(_slice),
    "if": Rule(lambda m: {}, slice(1, None), counts_axes=False),
}
RULES: dict[str, Rule] = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}


def register_role(op: str, role: str | Rule) -> None:
    """Declare an op "elementwise" (it runs in any layout) or "fixed", or give it a Rule."""
    if role == "fixed":
        RULES.pop(op, None)
    elif role == "elementwise":
        RULES[op] = ELEMENTWISE
    elif isinstance(role, Rule):
        RULES[op] = role
    else:
        raise TunerError(f"unknown role {role!r} for {op}; use 'elementwise', 'fixed' or a Rule")
