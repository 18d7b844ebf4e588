"""Translate between our Workload and Config and autotvm's tasks and config entities."""

from collections.abc import Iterable
from typing import Any

from ...core.configs import Config
from ...core.layouts import PLAIN, blocked
from ...core.workloads import MATRIX, Workload

CONV = "conv2d_NCHWc.x86"
CONV_INT8 = "conv2d_NCHWc_int8.x86"
DEPTHWISE = "depthwise_conv2d_NCHWc.x86"
GROUPED = "group_conv2d_nchw.x86"  # only the drop-in tuners meet it
DENSE_PACK = "dense_pack.x86"
DENSE_NOPACK = "dense_nopack.x86"

# The int8 template multiplies groups of 4 input channels into 16 output channels.
INT8_GROUP, INT8_LANES = 4, 16

# For each template, its splits and the number of parts of each.
_CONV_SPLITS = {"tile_ic": 2, "tile_oc": 2, "tile_ow": 2}
_SPLITS = {
    CONV: _CONV_SPLITS,
    CONV_INT8: _CONV_SPLITS,
    DEPTHWISE: _CONV_SPLITS,
    DENSE_PACK: {"tile_y": 3, "tile_x": 3, "tile_k": 2, "tile_inner": 2},
    DENSE_NOPACK: {"tile_y": 2, "tile_x": 2, "tile_k": 2},
}


def task_of(workload: Workload, kernel: str) -> tuple:
    """The autotvm workload under which TVM looks up `kernel` for the op as it was written."""
    w = workload
    tensors = (("TENSOR", w.shape, w.dtypes[0]), ("TENSOR", w.weight_shape, w.dtypes[1]))
    if w.op == "dense":
        return (kernel, *tensors, None, w.dtypes[2])
    return (kernel, *tensors, w.strides, w.padding, w.dilation, PLAIN, PLAIN, w.dtypes[2])


def workload_of(task: tuple) -> Workload | None:
    """The inverse of `task_of`, for older spellings too. None for any other task."""
    try:
        kernel, (_, shape, data_type), (_, weight, weight_type), *rest, out_type = task
        dtypes = (data_type, weight_type, out_type or data_type)
        if kernel in (DENSE_PACK, DENSE_NOPACK) and len(shape) == len(weight) == 2:
            return Workload("dense", shape, weight[0], dtypes=dtypes)
        if kernel not in (CONV, CONV_INT8, DEPTHWISE) or not len(shape) == len(weight) == 4:
            return None
        if any(layout != PLAIN for layout in rest[3:]):
            return None
        strides, padding, dilation = (_spread(v, n) for v, n in zip(rest, (2, 4, 2)))
        groups = shape[1] if kernel == DEPTHWISE else 1
        found = Workload(
            "conv2d", shape, weight[0], weight[2:], strides, padding, dilation, groups, dtypes
        )
        return found if found.weight_shape == weight else None
    except (ValueError, TypeError, ZeroDivisionError):
        return None


def config_of(workload: Workload, kernel: str, knobs: Iterable[tuple[str, Any]]) -> Config | None:
    """The Config with these knobs, or None if the template could not build them.

    Equal schedules give equal Configs: autotvm ignores a split's first part, so that becomes -1.
    """
    given = dict(knobs)
    kept: dict[str, Any] = {}
    for name, parts in _SPLITS[kernel].items():
        sizes = given.get(name, (-1, 1) if name == "tile_inner" else None)  # newer than some logs
        if not (isinstance(sizes, tuple) and len(sizes) == parts and all(map(_counts, sizes[1:]))):
            return None
        kept[name] = (-1, *sizes[1:])
    if workload.op == "dense":
        size, knob = (
            (workload.channels, "tile_x") if kernel == DENSE_PACK else (workload.shape[1], "tile_k")
        )
        return None if size % kept[knob][-1] else Config(kernel, MATRIX, MATRIX, (*kept.items(),))

    block_in, block_out = kept["tile_ic"][-1], kept["tile_oc"][-1]
    if workload.shape[1] % block_in or workload.channels % block_out:
        return None
    if kernel == CONV_INT8 and (block_in % INT8_GROUP or block_out % INT8_LANES):
        return None
    if workload.window == (1, 1) and kernel != DEPTHWISE:
        kept["tile_oh"] = given.get("tile_oh", 1)
        if not _counts(kept["tile_oh"]):
            return None
    else:
        kept["unroll_kw"] = bool(given.get("unroll_kw"))
    return Config(kernel, blocked(block_in), blocked(block_out), (*kept.items(),))


def fits_groups(task: tuple, knobs: Iterable[tuple[str, Any]]) -> bool:
    """False for a grouped conv whose blocks straddle its groups, as TVM's search space allows."""
    if task[0] != GROUPED:
        return True
    (outputs, inputs), groups, given = task[2][1][:2], task[6], dict(knobs)
    sizes = {"tile_ic": inputs, "tile_oc": outputs // groups}
    splits = ((size, given.get(name)) for name, size in sizes.items())
    return all(isinstance(s, tuple) and _counts(s[-1]) and size % s[-1] == 0 for size, s in splits)


def knobs_of(entity: dict[str, Any] | None) -> tuple[tuple[str, Any], ...] | None:
    """The (name, value) pairs of a config entity in JSON form, or None if it is malformed."""
    try:
        rows = (entity or {})["entity"]
        knobs = tuple([(name, tuple(v) if type(v) is list else v) for name, _, v in rows])
        hash(knobs)
    except (ValueError, TypeError, LookupError):
        return None
    return knobs


def entity_of(config: Config, index: int = -1) -> dict[str, Any]:
    """What ConfigEntity.from_json_dict reads."""
    entity = [
        [name, "sp", list(value)] if isinstance(value, tuple) else [name, "ot", value]
        for name, value in config.knobs
    ]
    return {"index": index, "code_hash": None, "entity": entity}


def _counts(value: Any) -> bool:
    return hasattr(value, "__index__") and value > 0


def _spread(value: Any, length: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * (length // len(values))
