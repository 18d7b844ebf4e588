"""A sound schedule for every operator that has no kernel of ours.

Element-wise stages are inlined. Each stage that is left runs its outer loops on all threads and
its last axis in vectors; a reduction keeps a tile of results while it runs.
"""

import itertools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from ...core.targets import TargetInfo
from .kernels import OPAQUE
from .symbols import defined_before_use
from .toolchain import target as resolve_target

SCHEDULED = "tirx.is_scheduled"

_SERIAL_STEPS = 1 << 13  # fewer are done before other threads would wake
_UNKNOWN_EXTENT = 1 << 13  # what a symbolic extent is taken to be
_TASKS = 64  # outer loops are fused until they give as many
_ROWS = 4  # of a reduction's tile
_SHORTEST_PART = 8  # on average, of a loop that is worth cutting up
_LARGEST_COPY = 64  # nodes of an expression that inlining may repeat
_SCALAR_ONLY = {"tirx.sinh", "tirx.cosh"}  # TVM cannot lower them on vectors


def plain_lowering() -> Any:
    """The pass that gives each operator a function, as TVM's default build does."""
    steps = [
        relax.transform.LambdaLift(),
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.transform.LegalizeOps(),
    ]
    return tvm.transform.Sequential(steps)


def DefaultSchedules(target: Any = None) -> Any:
    """The pass that lowers, fuses and schedules every operator that is left, for a CPU."""
    info = resolve_target(target)

    def schedule_all(module: Any, _: Any) -> Any:
        module = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc) and not function.attrs.get(SCHEDULED):
                module[name] = schedule(function, info)
        return module

    steps = [
        plain_lowering(),
        relax.transform.AnnotateTIROpPattern(),
        tvm.transform.module_pass(_keep_scalars_apart, opt_level=0),
        relax.transform.FuseOps(),
        tvm.transform.module_pass(_release_empty_groups, opt_level=0),
        relax.transform.FuseTIR(),
        tvm.transform.module_pass(defined_before_use, opt_level=0),
        relax.transform.RewriteDataflowReshape(),  # it no longer knows a scheduled reshape
        relax.transform.DeadCodeElimination(),
        tvm.transform.module_pass(schedule_all, opt_level=0, name="ScheduleLoops"),
    ]

    def run(module: Any, _: Any) -> Any:
        with tvm.target.Target(info.options):
            return tvm.transform.Sequential(steps)(module)

    return tvm.transform.module_pass(run, opt_level=0, name="DefaultSchedules")


def _keep_scalars_apart(module: Any, _: Any) -> Any:
    """FuseTIR may fail on a function that takes a symbolic size as a number."""
    module = module.clone()
    for name, function in module.functions_items():
        parameters = function.params if isinstance(function, tirx.PrimFunc) else ()
        if any(isinstance(parameter.ty, tvm.ir.PrimType) for parameter in parameters):
            module[name] = function.with_attr("op_pattern", OPAQUE)
    return module


def _release_empty_groups(module: Any, _: Any) -> Any:
    """FuseOps also groups mere tuple accesses, on which FuseTIR fails."""
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and "Primitive" in function.attrs:
            bindings = (binding for block in function.body.blocks for binding in block.bindings)
            if not any(isinstance(binding.value, relax.Call) for binding in bindings):
                module[name] = function.without_attr("Primitive")
    return module


def schedule(function: Any, info: TargetInfo) -> Any:
    """A stage that is not a plain loop nest, such as a sort or a hand-written one, is kept."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    sch = s_tir.Schedule(function, error_render_level="none")
    root = sch.get_sblock(function.body.block.name_hint)
    for block in sch.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):
            if _is_worth_inlining(sch, block):
                sch.compute_inline(block)
    for block in sch.get_child_blocks(root):
        if not sch.get_loops(block):  # rfactor fails beside a stage that has no loop
            sch.add_unit_loop(block)
    for block in sch.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):
            _split_rows(sch, block, info.lanes)
    for block in sch.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):
            _tile(sch, block, info.lanes)
    return sch.mod["main"].with_attr(SCHEDULED, True)


class _Loop(NamedTuple):
    handle: Any
    extent: int | None
    index: Any  # the stage's own variable


def _loops(sch: Any, block: Any) -> tuple[list[_Loop], list[_Loop]]:
    """A stage's spatial and reduction loops of over one step; none if it is not a plain nest."""
    handles = sch.get_loops(block)
    stage = sch.get(block)
    nest = [sch.get(handle) for handle in handles]
    if not nest or any(loop.kind != tirx.ForKind.SERIAL for loop in nest):
        return [], []
    realize = nest[-1].body
    if not isinstance(realize, s_tir.SBlockRealize):
        return [], []
    axes = dict(zip(realize.iter_values, stage.iter_vars))
    found: dict[int, list[_Loop]] = {tirx.IterVar.DataPar: [], tirx.IterVar.CommReduce: []}
    for handle, loop in zip(handles, nest):
        extent = loop.extent.value if isinstance(loop.extent, tirx.IntImm) else None
        axis = axes.get(loop.loop_var)
        if extent != 1:
            if extent == 0 or axis is None or axis.iter_type not in found:
                return [], []
            found[axis.iter_type].append(_Loop(handle, extent, axis.var))
    return found[tirx.IterVar.DataPar], found[tirx.IterVar.CommReduce]


def _steps(loops: list[_Loop]) -> int:
    return math.prod(loop.extent or _UNKNOWN_EXTENT for loop in loops)


def _nodes(root: Any, kind: type = tvm.ir.Expr) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def _is_worth_inlining(sch: Any, block: Any) -> bool:
    """Whether each element would still be computed about once."""
    stage = sch.get(block)
    spatial, reduced = _loops(sch, block)
    readers = sch.get_consumers(block)
    if reduced or not readers or len(stage.writes) != 1:
        return False
    if not stage.reads:
        return True
    result = stage.writes[0].source
    loads = 0
    for reader in readers:
        if _steps(sum(_loops(sch, reader), [])) > _steps(spatial):
            return False
        reads = _nodes(sch.get(reader).body, tvm.ir.TensorLoad)
        loads += sum(read.source.same_as(result) for read in reads)
    nodes = _nodes(stage.body)
    is_cheap = len(nodes) <= _LARGEST_COPY and not any(isinstance(n, tvm.ir.Call) for n in nodes)
    return loads == 1 or is_cheap


def _divisor(extent: int | None, most: int, lanes: int = 1) -> int:
    """The best part of an extent: whole vectors if possible, and as long as allowed."""
    divisors = [n for n in range(1, most + 1) if extent and extent % n == 0]
    return max(divisors, key=lambda n: (n % lanes == 0, n), default=1)


def _split_rows(sch: Any, block: Any, lanes: int) -> None:
    """A reduction along the rows of its operands becomes one for each lane, and a last sum."""
    spatial, reduced = _loops(sch, block)
    stage = sch.get(block)
    if not reduced or len(stage.writes) != 1:
        return
    last = [read.region[-1].min for read in stage.reads if read.region]
    if spatial and any(spatial[-1].index in set(_nodes(index)) for index in last):
        return
    width = _divisor(reduced[-1].extent, 4 * lanes, lanes)
    if 1 < width < _steps(reduced):
        sch.rfactor(sch.split(reduced[-1].handle, [None, width])[1], factor_axis=-1)


def _needs_stored_truths(sch: Any, block: Any) -> bool:
    """TVM loads a vector of a kernel's own booleans as bytes, which it then cannot store as
    booleans, and LLVM joins none with a test."""
    stored = (write.source for other in sch.get_producers(block) for write in sch.get(other).writes)
    stage = sch.get(block)
    return any(buffer.dtype == "bool" for buffer in stored) and (
        any(write.source.dtype == "bool" for write in stage.writes)
        or any(
            isinstance(node, tirx.And | tirx.Or)
            or getattr(getattr(node, "op", None), "name", "").endswith("bitwise_xor")
            for node in _nodes(stage.body)
        )
    )


def _cuts(stage: Any, loop: _Loop) -> list[int]:
    """Where along a loop a concat or a padding turns to another source."""
    places = set()
    for node in _nodes(stage.body):
        for kind, shift in (tirx.LT, 0), (tirx.GE, 0), (tirx.LE, 1), (tirx.GT, 1):
            if isinstance(node, kind):
                for index, bound, past in (node.a, node.b, shift), (node.b, node.a, 1 - shift):
                    if index.same_as(loop.index) and isinstance(bound, tirx.IntImm):
                        places.add(bound.value + past)
    inside = sorted(place for place in places if 0 < place < (loop.extent or 0))
    return inside if len(inside) * _SHORTEST_PART <= (loop.extent or 0) else []


def _tile(sch: Any, block: Any, lanes: int) -> None:
    spatial, reduced = _loops(sch, block)
    if not spatial:
        return
    outer = [(loop.handle, loop.extent or _UNKNOWN_EXTENT) for loop in spatial]
    inner: list[Any] = []

    def take(position: int, part: int) -> Any:
        handle, extent = outer[position]
        rest, taken = sch.split(handle, [None, part])
        outer[position] = rest, extent // part
        inner.insert(0, taken)
        return taken

    called = {getattr(call.op, "name", "") for call in _nodes(sch.get(block).body, tvm.ir.Call)}
    is_scalar = called & _SCALAR_ONLY or _needs_stored_truths(sch, block)
    cuts = [] if reduced else _cuts(sch.get(block), spatial[-1])
    width = 1 if is_scalar or cuts else _divisor(spatial[-1].extent, 2 * lanes, lanes)
    rows = _divisor(spatial[-2].extent, _ROWS) if reduced and spatial[1:] else 1
    vector = take(-1, width) if width > 1 else None
    unrolled = take(-2, rows) if rows > 1 else None
    if reduced:
        sch.reorder(*(handle for handle, _ in outer), *(loop.handle for loop in reduced), *inner)
    last = outer.pop()[0] if cuts else None
    if outer and _steps(spatial + reduced) >= _SERIAL_STEPS:
        count = 1
        while count < len(outer) and math.prod(extent for _, extent in outer[:count]) < _TASKS:
            count += 1
        sch.parallel(sch.fuse(*(handle for handle, _ in outer[:count])))
    if cuts:  # each part is then a plain loop, which LLVM puts in vectors
        sch.loop_partition(last, [*(b - a for a, b in itertools.pairwise([0, *cuts])), None])
    if unrolled is not None:
        sch.unroll(unrolled)
    if vector is not None:
        sch.vectorize(vector)
    if reduced:
        sch.decompose_reduction(block, reduced[0].handle)
