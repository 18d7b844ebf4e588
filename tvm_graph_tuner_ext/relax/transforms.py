"""Scheduled layout transforms."""

from typing import Any

from tvm import s_tir, te, tirx

from ..planning.layouts import Transform, block_of
from ..targets import TargetInfo


def transform_func(transform: Transform, info: TargetInfo) -> tirx.PrimFunc:
    """The function `(source, result)`, vectorised and parallel."""
    source = te.placeholder(transform.src_shape, transform.dtype, "source")

    def element(*indices: Any) -> Any:
        at = dict(zip(transform.dst[:4], indices))
        if block := block_of(transform.dst):
            at["C"] = at["C"] * block + indices[4]
        inner = []
        if block := block_of(transform.src):
            at["C"], inner = at["C"] // block, [at["C"] % block]
        return source(*(at[axis] for axis in transform.src[:4]), *inner)

    result = te.compute(transform.dst_shape, element, "result")
    schedule = s_tir.Schedule(te.create_prim_func([source, result]))
    loops = schedule.get_loops(schedule.get_sblock("result"))
    width = max(n for n in range(1, 17) if transform.dst_shape[-1] % n == 0)
    schedule.vectorize(schedule.split(loops[-1], [None, width])[1])
    schedule.parallel(schedule.fuse(*loops[:3]))
    return schedule.mod["main"].without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
