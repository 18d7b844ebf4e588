"""Translate between our Workload and Config and autotvm's tasks and config entities."""

from collections.abc import Iterable
from typing import Any

from ...graph.layouts import PLAIN
from ...graph.workloads import Conv, Dense, Weighted, Workload
from ...kernels.spec import Config
from ...kernels.templates import DENSE_NOPACK, DENSE_PACK, DEPTHWISE, TEMPLATES, legalised

_GROUPED = ("group_conv2d_nchw.x86", "group_conv2d_nchw.arm_cpu")  # only drop-in tuners meet them


def task_of(workload: Workload, kernel: str) -> tuple:
    """The autotvm workload under which TVM looks up `kernel` for the op as it was written."""
    w = legalised(workload, kernel)
    assert isinstance(w, Weighted)
    tensors = (("TENSOR", w.shape, w.dtypes[0]), ("TENSOR", w.weight_shape, w.dtypes[1]))
    if not isinstance(w, Conv):
        return (kernel, *tensors, None, w.dtypes[2])
    return (kernel, *tensors, w.strides, w.padding, w.dilation, PLAIN, PLAIN, w.dtypes[2])


def workload_of(task: tuple) -> Workload | None:
    """The inverse of `task_of`, for older spellings too. None for any other task."""
    try:
        kernel, (_, shape, data_type), (_, weight, weight_type), *rest, out_type = task
        dtypes = (data_type, weight_type, out_type or data_type)
        if kernel in (DENSE_PACK, DENSE_NOPACK) and len(shape) == len(weight) == 2:
            return Dense("dense", shape, weight[0], dtypes=dtypes)
        if kernel not in TEMPLATES or not len(shape) == len(weight) == 4:
            return None
        if any(layout != PLAIN for layout in rest[3:]):
            return None
        strides, padding, dilation = (_spread(v, n) for v, n in zip(rest, (2, 4, 2)))
        groups = shape[1] if kernel == DEPTHWISE else 1
        geometry = weight[2:], strides, padding, dilation
        found = Conv("conv2d", shape, weight[0], *geometry, groups=groups, dtypes=dtypes)
        return found if found.weight_shape == weight else None
    except (ValueError, TypeError, ZeroDivisionError):
        return None


def fits_groups(task: tuple, knobs: Iterable[tuple[str, Any]]) -> bool:
    """False for a grouped conv whose blocks straddle its groups, as TVM's search space allows."""
    if task[0] not in _GROUPED:
        return True
    outputs, inputs = task[2][1][:2]
    groups = task[6]
    given = dict(knobs)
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


def entity_of(config: Config) -> dict[str, Any]:
    """What ConfigEntity.from_json_dict reads."""
    entity = [
        [name, "sp", list(value)] if isinstance(value, tuple) else [name, "ot", value]
        for name, value in config.knobs
    ]
    return {"index": -1, "code_hash": None, "entity": entity}


def _counts(value: Any) -> bool:
    return hasattr(value, "__index__") and value > 0


def _spread(value: Any, length: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * (length // len(values))
