"""TVM's CPU templates as data: what each can run, with which knobs, and which are worth timing."""

import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..graph.layouts import PLAIN, block_of, blocked
from ..graph.workloads import BYTES, MATRIX, Workload
from .spec import Config, Cpu

CONV = "conv2d_NCHWc.x86"
CONV_INT8 = "conv2d_NCHWc_int8.x86"
CONV_INT8_ARM = "conv2d_NCHWc_int8.arm_cpu"
DEPTHWISE = "depthwise_conv2d_NCHWc.x86"
DENSE_PACK = "dense_pack.x86"
DENSE_NOPACK = "dense_nopack.x86"

# The int8 templates multiply groups of 4 input channels into a vector of output channels.
INT8_GROUP = 4
INT8_LANES = {CONV_INT8: 16, CONV_INT8_ARM: 4}
_INT8_BY_TYPES: dict[tuple[str, ...], str] = {
    ("uint8", "int8", "int32"): CONV_INT8,
    ("int8", "int8", "int32"): CONV_INT8_ARM,
    ("uint8", "uint8", "uint32"): CONV_INT8_ARM,
}
_ARM_INT8_DEPTH = 64  # input channels from which TVM uses its ARM template

_NUMBER_TYPE = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bfloat16")
_MOST_PIXELS = 256  # of a conv's unrolled tile: twice the largest that autotvm tries
_LONGEST = (1 << 15) - 1  # vector that TVM has a type for, and loop worth unrolling


@dataclass(frozen=True)
class Template:
    splits: Mapping[str, int]  # the number of parts of each
    versions: Mapping[str, int]  # as a Family's


_VERSIONS = dict(sse=5, avx2=5, avx512=5, neon=5)
_CONV = Template({"tile_ic": 2, "tile_oc": 2, "tile_ow": 2}, _VERSIONS)
TEMPLATES = {
    **dict.fromkeys((CONV, CONV_INT8, CONV_INT8_ARM, DEPTHWISE), _CONV),
    DENSE_PACK: Template({"tile_y": 3, "tile_x": 3, "tile_k": 2, "tile_inner": 2}, _VERSIONS),
    DENSE_NOPACK: Template({"tile_y": 2, "tile_x": 2, "tile_k": 2}, _VERSIONS),
}


def legalised(w: Workload, kernel: str = CONV_INT8) -> Workload:
    """What a template runs in place of the workload.

    For x86's int8 one, TVM makes the data unsigned and the channels whole vectors. Where zero is
    then another number, it pads the data first.
    """
    takes = w.op == "conv2d" and w.groups == 1 and w.dtypes[1:] == ("int8", "int32")
    if kernel != CONV_INT8 or not takes or w.dtypes[0] not in BYTES:
        return w
    (images, inputs, height, width), (top, left, bottom, right) = w.shape, w.padding
    if w.has_zero_point or w.dtypes[0] == "int8":
        height, width = height + top + bottom, width + left + right
        w = replace(w, padding=(0, 0, 0, 0))
    shape = images, inputs + -inputs % INT8_GROUP, height, width
    channels = w.channels + -w.channels % INT8_LANES[CONV_INT8]
    return replace(w, shape=shape, channels=channels, dtypes=("uint8", "int8", "int32"), extra=())


def able_to_run(w: Workload) -> list[str]:
    """The templates for a workload on any target, the one that TVM would pick first."""
    return _as_it_is(w) + [CONV_INT8] * (legalised(w) != w)


def _as_it_is(w: Workload) -> list[str]:
    if w.has_zero_point or not all(map(_NUMBER_TYPE.fullmatch, w.dtypes)):
        return []
    if w.op == "dense" and len(w.shape) == 2:
        return [DENSE_PACK, DENSE_NOPACK]
    if w.op == "conv2d" and w.groups == 1:
        int8 = _INT8_BY_TYPES.get(w.dtypes)
        if not int8 or w.shape[1] % INT8_GROUP or w.channels % INT8_LANES[int8]:
            return [CONV]
        return [int8, CONV] if int8 == CONV_INT8 or w.shape[1] >= _ARM_INT8_DEPTH else [CONV]
    alike = w.dtypes[0] == w.dtypes[1] or w.dtypes[:2] == ("uint8", "int8")
    return [DEPTHWISE] if w.is_depthwise and w.channels == w.groups and alike else []


def fault(w: Workload, config: Config) -> str | None:
    """Why a template's config cannot run a sound workload, if it cannot."""
    if config.kernel not in able_to_run(w):
        return f"{config.kernel} is not made for this operator, or not for {w.number_types}"
    splits, knobs = TEMPLATES[config.kernel].splits, dict(config.knobs)
    names = [*splits, *_other_knobs(w, config.kernel)]
    if knobs.keys() != set(names):
        return f"its knobs must be {', '.join(names)}"
    for name, parts in splits.items():
        sizes = knobs[name]
        whole = type(sizes) is tuple and all(type(size) is int for size in sizes)
        if not (whole and len(sizes) == parts and sizes[0] == -1 and min(sizes[1:]) > 0):
            return f"{name} must be -1 and then {parts - 1} positive whole number(s)"
    check = _dense_fault if w.op == "dense" else _conv_fault
    if reason := check(legalised(w, config.kernel), config.kernel, knobs):
        return reason
    if (config.in_layout, config.out_layout) != (layouts := _layouts(w, config.kernel, knobs)):
        return "with these knobs it reads {} and writes {}".format(*layouts)
    return None


def _other_knobs(w: Workload, kernel: str) -> dict[str, Any]:
    """Those that are not splits, with their values for a record that lacks them."""
    if w.op == "dense":
        return {}
    return {"tile_oh": 1} if w.window == (1, 1) and kernel != DEPTHWISE else {"unroll_kw": False}


def _layouts(w: Workload, kernel: str, knobs: Mapping[str, Any]) -> tuple[str, str]:
    if w.op == "dense":
        return MATRIX, MATRIX
    # Channels are padded and cut in the plain layout.
    legal, blocks = legalised(w, kernel), (knobs["tile_ic"][-1], knobs["tile_oc"][-1])
    return (
        blocked(blocks[0]) if legal.shape[1] == w.shape[1] else PLAIN,
        blocked(blocks[1]) if legal.channels == w.channels else PLAIN,
    )


def _dense_fault(w: Workload, kernel: str, knobs: Mapping[str, Any]) -> str | None:
    sizes = dict(tile_y=w.shape[0], tile_x=w.channels, tile_k=w.shape[1], tile_inner=w.shape[0])
    for name, split in knobs.items():
        if sizes[name] % math.prod(split[1:]):
            return f"{name} must divide {sizes[name]}"
    rows, columns, depth = (knobs[name][-1] for name in ("tile_y", "tile_x", "tile_k"))
    unrolled, vector = (rows * depth, columns) if kernel == DENSE_PACK else (rows * columns, depth)
    return "its tile is too large to compile" if max(unrolled, vector) > _LONGEST else None


def _conv_fault(w: Workload, kernel: str, knobs: Mapping[str, Any]) -> str | None:
    steps = (INT8_GROUP, INT8_LANES[kernel]) if kernel in INT8_LANES else (1, 1)
    for name, size, step in zip(("tile_ic", "tile_oc"), (w.shape[1], w.channels), steps):
        block = knobs[name][-1]
        if size % block or block % step:
            return f"{name} must divide {size}" + (f" and be a multiple of {step}" * (step > 1))
        if block > _LONGEST:
            return f"{name} is too large to compile"
    # A tile need not divide the plane: autotvm tries powers of two as well.
    rows, columns = knobs.get("tile_oh", 1), knobs["tile_ow"][-1]
    if type(rows) is not int or rows < 1:
        return "tile_oh must be a positive whole number"
    if rows * columns > _MOST_PIXELS:
        return f"a tile may have {_MOST_PIXELS} pixels at most"
    if type(knobs.get("unroll_kw", False)) is not bool:
        return "unroll_kw must be true or false"
    return None


def config_of(workload: Workload, kernel: str, knobs: Iterable[tuple[str, Any]]) -> Config | None:
    """The Config with a record's knobs, or None if the template could not build them.

    Equal schedules give equal Configs: autotvm ignores a split's first part, so that becomes -1.
    """
    given: dict[str, Any] = {"tile_inner": (-1, 1), **dict(knobs)}  # it is newer than some logs
    kept: dict[str, Any] = {}
    try:
        for name in TEMPLATES[kernel].splits:
            kept[name] = (-1, *map(operator.index, given[name][1:]))
        for name, missing in _other_knobs(workload, kernel).items():
            convert = bool if name == "unroll_kw" else operator.index
            kept[name] = convert(given.get(name, missing))
    except (KeyError, TypeError):
        return None
    config = Config(kernel, *_layouts(workload, kernel, kept), (*kept.items(),))
    return None if fault(workload, config) else config


def proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> list[Config]:
    """Configs worth timing between these layouts, the most promising first."""
    # Vectors of 8 or more lanes are x86's. Whether a CPU is ARM, with its instructions, is unknown.
    lacking = {CONV_INT8_ARM} if cpu.lanes >= 8 else INT8_LANES.keys()
    kernels = [kernel for kernel in _as_it_is(workload) if kernel not in lacking]
    if not kernels:
        return []
    if workload.op == "dense":
        scored = _dense_knobs(workload, cpu) if in_layout == out_layout == MATRIX else []
    else:
        blocks = block_of(in_layout), block_of(out_layout)
        scored = _conv_knobs(workload, kernels[0], blocks[0] or 1, blocks[1] or 1, cpu)
    scored.sort(key=lambda item: item[0])
    configs = (config_of(workload, kernel, knobs.items()) for _, kernel, knobs in scored)
    layouts = (in_layout, out_layout)
    return list(dict.fromkeys(c for c in configs if c and (c.in_layout, c.out_layout) == layouts))


_Scored = list[tuple[float, str, dict[str, Any]]]


def _conv_knobs(w: Workload, kernel: str, block_in: int, block_out: int, cpu: Cpu) -> _Scored:
    height, width = w.out_shape[2:]
    pointwise = w.window == (1, 1) and kernel != DEPTHWISE
    blocks = {"tile_ic": (-1, block_in), "tile_oc": (-1, block_out)}
    scored: _Scored = []
    for columns, other in itertools.product(_divisors(width, 32), (False, True)):
        rows = 2 if pointwise and other and height % 2 == 0 else 1
        knobs = {**blocks, "tile_ow": (-1, columns), "tile_oh": rows, "unroll_kw": not other}
        scored.append((_tile_cost(rows * columns, block_out, cpu), kernel, knobs))
    return scored


def _dense_knobs(w: Workload, cpu: Cpu) -> _Scored:
    scored: _Scored = []
    for rows, columns in itertools.product(
        _divisors(w.shape[0], 8), _divisors(w.channels, 8 * cpu.lanes)
    ):
        knobs = {"tile_y": (-1, 1, rows), "tile_x": (-1, 1, columns), "tile_k": (-1, 1)}
        scored.append((_tile_cost(rows, columns, cpu), DENSE_PACK, knobs))
    for depth in _divisors(w.shape[1], 8 * cpu.lanes):
        knobs = {"tile_y": (-1, 1), "tile_x": (-1, 1), "tile_k": (-1, depth)}
        scored.append((_tile_cost(1, depth, cpu), DENSE_NOPACK, knobs))
    return scored


def _tile_cost(points: int, block: int, cpu: Cpu) -> float:
    """Relative time per output of a register tile: `points` positions by `block` channels."""
    vectors = -(-block // cpu.lanes)
    accumulators = points * vectors
    # Two loads and two multiply-adds issue per cycle, and 8 sums in flight hide the latency.
    issue = max(accumulators, points + vectors, 8) + 0.25 * (points + vectors)
    spills = max(0, accumulators + min(points, vectors) + 1 - cpu.registers)
    return (issue + 2 * spills) / (points * block)


def _divisors(size: int, limit: int) -> list[int]:
    return [d for d in range(1, min(size, limit) + 1) if size % d == 0]
