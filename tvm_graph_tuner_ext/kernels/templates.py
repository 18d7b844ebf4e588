"""TVM's CPU templates: what each can run, with which knobs, and which are worth timing."""

import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..graph.layouts import PLAIN, block_of, blocked
from ..graph.workloads import BYTES, MATRIX, Conv, Dense, Weighted, Workload
from .estimates import Work
from .family import array_shape
from .packing import Blocks
from .provider import ArrayType, Provider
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

_Knobs = dict[str, Any]


class Template(Provider):
    """One of the templates that TVM 0.19 has for CPUs. Relax has none."""

    is_template = True
    versions = dict(sse=5, avx2=5, avx512=5, neon=5)

    def __init__(self, name: str, splits: Mapping[str, int]) -> None:
        self.name = name
        self.splits = splits  # the number of parts of each

    def proposals(
        self, workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
    ) -> Iterable[Config]:
        # Vectors of 8 or more lanes are x86's. A narrower CPU may lack ARM's dot products.
        lacking = {CONV_INT8_ARM} if cpu.lanes >= 8 else INT8_LANES.keys()
        usable = [kernel for kernel in _as_it_is(workload) if kernel not in lacking]
        rows: Iterable[_Knobs] = ()
        if isinstance(workload, Dense) and self.name in usable:
            rows = _dense_knobs(workload, self.name, cpu)
        elif isinstance(workload, Conv) and self.name in usable[:1]:
            rows = _conv_knobs(workload, self.name, in_layout, out_layout)
        for knobs in rows:
            config = config_of(workload, self.name, knobs.items())
            if config and (config.in_layout, config.out_layout) == (in_layout, out_layout):
                yield config

    def fault(self, workload: Workload, config: Config) -> str | None:
        if self.name not in able_to_run(workload):
            return f"{self.name} is not made for this operator, or not for {workload.number_types}"
        knobs = dict(config.knobs)
        names = [*self.splits, *_other_knobs(workload, self.name)]
        if knobs.keys() != set(names):
            return f"its knobs must be {', '.join(names)}"
        for name, parts in self.splits.items():
            sizes = knobs[name]
            whole = type(sizes) is tuple and all(type(size) is int for size in sizes)
            if not (whole and len(sizes) == parts and sizes[0] == -1 and min(sizes[1:]) > 0):
                return f"{name} must be -1 and then {parts - 1} positive whole number(s)"
        check = _dense_fault if isinstance(workload, Dense) else _conv_fault
        if reason := check(legalised(workload, self.name), self.name, knobs):
            return reason
        layouts = _layouts(workload, self.name, knobs)
        if (config.in_layout, config.out_layout) != layouts:
            return "with these knobs it reads {} and writes {}".format(*layouts)
        return None

    def estimate(self, workload: Workload, config: Config, cpu: Cpu) -> float:
        if self.name == DENSE_PACK:
            points = config["tile_y"][-1]
            block = config["tile_x"][-1]
        elif self.name == DENSE_NOPACK:
            points = 1
            block = config["tile_k"][-1]
        else:
            points = dict(config.knobs).get("tile_oh", 1) * config["tile_ow"][-1]
            block = config["tile_oc"][-1]
        cycles = workload.flops / 2 * _cycles_per_product(points, block, cpu)
        return Work(cycles, cpu.threads).seconds(cpu.threads)

    def as_compiled(self, workload: Workload, config: Config) -> tuple[Workload, Config]:
        legal = legalised(workload, self.name)
        return legal, config_of(legal, self.name, config.knobs) or config

    def packing(self, workload: Weighted, config: Config) -> Blocks:
        outputs, inputs, *window = workload.weight_shape
        dtype = workload.dtypes[1]
        if self.name == DENSE_NOPACK:
            return Blocks((outputs, inputs), (0, 1), dtype)
        if self.name == DENSE_PACK:
            block = config["tile_x"][-1]
            return Blocks((outputs // block, block, inputs), (0, 2, 1), dtype)
        block_out = config["tile_oc"][-1]
        block_in = 1 if self.name == DEPTHWISE else config["tile_ic"][-1]
        outer = outputs // block_out, block_out, inputs // block_in
        if self.name in INT8_LANES:
            split = (*outer, block_in // INT8_GROUP, INT8_GROUP, *window)
            return Blocks(split, (0, 2, 5, 6, 3, 1, 4), dtype)
        return Blocks((*outer, block_in, *window), (0, 2, 4, 5, 3, 1), dtype)

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        assert isinstance(workload, Weighted)
        packing = self.packing(workload, config)
        data = array_shape(workload.shape, config.in_layout)
        return [(data, workload.dtypes[0]), (packing.shape, packing.dtype)]


_CONV_SPLITS = {"tile_ic": 2, "tile_oc": 2, "tile_ow": 2}
TEMPLATES = {
    template.name: template
    for template in [
        *(Template(name, _CONV_SPLITS) for name in (CONV, CONV_INT8, CONV_INT8_ARM, DEPTHWISE)),
        Template(DENSE_PACK, {"tile_y": 3, "tile_x": 3, "tile_k": 2, "tile_inner": 2}),
        Template(DENSE_NOPACK, {"tile_y": 2, "tile_x": 2, "tile_k": 2}),
    ]
}


def legalised(w: Workload, kernel: str = CONV_INT8) -> Workload:
    """What a template runs in place of the workload.

    For x86's int8 one, TVM makes the data unsigned and the channels whole vectors. Where zero is
    then another number, it pads the data first.
    """
    if kernel != CONV_INT8 or not isinstance(w, Conv) or w.groups > 1:
        return w
    if w.dtypes[0] not in BYTES or w.dtypes[1:] != ("int8", "int32"):
        return w
    images, inputs, *plane = w.shape
    padding = w.padding
    if w.has_zero_point or w.dtypes[0] == "int8":
        plane = list(w.padded_plane)
        padding = (0, 0, 0, 0)
    return replace(
        w,
        shape=(images, inputs + -inputs % INT8_GROUP, *plane),
        channels=w.channels + -w.channels % INT8_LANES[CONV_INT8],
        padding=padding,
        dtypes=("uint8", "int8", "int32"),
        has_zero_point=False,
    )


def able_to_run(w: Workload) -> list[str]:
    """The templates for a workload on any target, the one that TVM would pick first."""
    return _as_it_is(w) if legalised(w) == w else [*_as_it_is(w), CONV_INT8]


def _as_it_is(w: Workload) -> list[str]:
    if not isinstance(w, Weighted) or w.has_zero_point:
        return []
    if not all(map(_NUMBER_TYPE.fullmatch, w.dtypes)):
        return []
    if not isinstance(w, Conv):
        return [DENSE_PACK, DENSE_NOPACK]
    if w.groups == 1:
        int8 = _INT8_BY_TYPES.get(w.dtypes)
        if not int8 or w.shape[1] % INT8_GROUP or w.channels % INT8_LANES[int8]:
            return [CONV]
        return [int8, CONV] if int8 == CONV_INT8 or w.shape[1] >= _ARM_INT8_DEPTH else [CONV]
    alike = w.dtypes[0] == w.dtypes[1] or w.dtypes[:2] == ("uint8", "int8")
    return [DEPTHWISE] if w.is_channelwise and alike else []


def _other_knobs(w: Workload, kernel: str) -> dict[str, Any]:
    """The knobs that are not splits, with their values for a record that lacks them."""
    if not isinstance(w, Conv):
        return {}
    return {"tile_oh": 1} if w.window == (1, 1) and kernel != DEPTHWISE else {"unroll_kw": False}


def _layouts(w: Workload, kernel: str, knobs: Mapping[str, Any]) -> tuple[str, str]:
    if w.op == "dense":
        return MATRIX, MATRIX
    # Channels are padded and cut in the plain layout.
    legal = legalised(w, kernel)
    blocks = (knobs["tile_ic"][-1], knobs["tile_oc"][-1])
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
            multiple = f" and be a multiple of {step}" if step > 1 else ""
            return f"{name} must divide {size}{multiple}"
        if block > _LONGEST:
            return f"{name} is too large to compile"
    # A tile need not divide the plane: autotvm tries powers of two as well.
    rows = knobs.get("tile_oh", 1)
    columns = knobs["tile_ow"][-1]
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
    return None if TEMPLATES[kernel].fault(workload, config) else config


def _conv_knobs(w: Conv, kernel: str, in_layout: str, out_layout: str) -> Iterator[_Knobs]:
    height, width = w.out_shape[2:]
    pointwise = w.window == (1, 1) and kernel != DEPTHWISE
    blocks = {"tile_ic": (-1, block_of(in_layout) or 1), "tile_oc": (-1, block_of(out_layout) or 1)}
    for columns, unrolls in itertools.product(_divisors(width, 32), (True, False)):
        rows = 2 if pointwise and not unrolls and height % 2 == 0 else 1
        yield {**blocks, "tile_ow": (-1, columns), "tile_oh": rows, "unroll_kw": unrolls}


def _dense_knobs(w: Dense, kernel: str, cpu: Cpu) -> Iterator[_Knobs]:
    if kernel == DENSE_NOPACK:
        for depth in _divisors(w.shape[1], 8 * cpu.lanes):
            yield {"tile_y": (-1, 1), "tile_x": (-1, 1), "tile_k": (-1, depth)}
        return
    tiles = itertools.product(_divisors(w.shape[0], 8), _divisors(w.channels, 8 * cpu.lanes))
    for rows, columns in tiles:
        yield {"tile_y": (-1, 1, rows), "tile_x": (-1, 1, columns), "tile_k": (-1, 1)}


def _cycles_per_product(points: int, block: int, cpu: Cpu) -> float:
    """The time of one multiply-add in a register tile of `points` pixels by `block` channels."""
    vectors = -(-block // cpu.lanes)
    accumulators = points * vectors
    # Two loads and two multiply-adds issue per cycle, and 8 sums in flight hide the latency.
    issue = max(accumulators, points + vectors, 8) + 0.25 * (points + vectors)
    spills = max(0, accumulators + min(points, vectors) + 1 - cpu.registers)
    return (issue + 2 * spills) / (2 * points * block)


def _divisors(size: int, limit: int) -> list[int]:
    return [d for d in range(1, min(size, limit) + 1) if size % d == 0]
