"""What TVM's own strategies offer for a layer in each layout, and how they prepare its weight."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tvm
from tvm import autotvm, relay, te
from tvm.autotvm.task.space import ConfigEntity, FallbackConfigEntity
from tvm.relay.backend import te_compiler
from tvm.target import Target

from ...core.errors import TunerError
from ...graph.layouts import PLAIN, physical_shape
from ...graph.ops import CONV
from ...graph.workloads import MATRIX, Conv, Weighted, Workload
from ...kernels.logged import in_one_type, logged_template
from ...kernels.spec import Config
from . import fixed_schedules, tasks
from .context import offline

# What TVM raises for a layer that a strategy does not take, or a config that a template does not.
REFUSALS = (
    AssertionError,
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)

_CONV_LAYOUTS = {"cuda": [PLAIN, "NHWC", "HWCN", "HWNC"], "arm_cpu": [PLAIN, "NHWC"]}


class Offer(NamedTuple):
    task: tuple  # autotvm's workload: the template's name, then its arguments
    priority: int  # with no records, TVM takes the highest


class Prepared(NamedTuple):
    """A layer as AlterOpLayout leaves it for one config."""

    call: relay.Call  # typed, on variables for the data and the packed weight
    template: str  # the one that runs the call; it differs where a weight is transformed first
    implementation: Any  # of that template
    packing: relay.Function  # from the weight as `as_written` gives it


@lru_cache(maxsize=4096)
def offers(workload: Workload, target: Target) -> dict[str, Offer]:
    """The templates that can run the workload, by name, apart from those in kernels.templates."""
    if isinstance(workload, Conv):
        layouts = [layout for key in target.keys for layout in _CONV_LAYOUTS.get(key, ())]
    else:
        layouts = [MATRIX] if target.kind.name == "cuda" else []
    found = {}
    for layout in layouts:
        for offer in _offers_for(_call_of(in_one_type(workload), layout), target):
            template = logged_template(offer.task[0])
            if template and _written_layout(template.layout) == layout:
                config = Config(template.name, template.layout, template.layout)
                if not template.fault(workload, config):
                    found[template.name] = offer
    return found


def _offers_for(call: relay.Call, target: Target) -> Iterator[Offer]:
    given = _arguments(call)
    # A strategy warns of a layout that it has no template for, though nobody asked to run in it.
    with target, offline(), patch.object(logging.getLogger("strategy"), "disabled", True):
        try:
            implementations = te_compiler.get_valid_implementations(call.op, *given, target)
        except REFUSALS:
            return
        for implementation in implementations:
            try:
                task = _task_run_by(implementation, implementation.compute(*given), given)
            except REFUSALS:
                continue
            if task:
                yield Offer(task, int(implementation.plevel))


def _task_run_by(implementation: Any, results: Any, given: tuple) -> tuple | None:
    return autotvm.task.get_workload(results) or fixed_schedules.task_of(implementation, *given)


def new_task(task: tuple, target: Target) -> autotvm.task.Task:
    with offline():
        return autotvm.task.create(task[0], task[1:], target)


@lru_cache(maxsize=1024)
def _space(task: tuple, target: Target) -> dict[str, dict[Any, Any]]:
    """Each knob's entities, by their values in a Config."""
    knobs = new_task(task, target).config_space.space_map
    return {name: {_value(e): e for e in knob.entities} for name, knob in knobs.items()}


def _value(entity: Any) -> Any:
    """autotvm ignores the first part of a split."""
    if hasattr(entity, "size"):
        return (-1, *map(int, entity.size[1:]))
    (value,) = vars(entity).values()
    return tuple(value) if isinstance(value, list) else value


def config_of(task: tuple, entity: dict[str, Any] | None, target: Target) -> Config | None:
    """The Config of a record, unless it lies outside the template's search space."""
    template = logged_template(task[0])
    assert template is not None
    try:
        given = ConfigEntity.from_json_dict({"index": -1, "code_hash": None, **(entity or {})})
        space = _space(task, target)
        knobs = tuple((name, _value(space[name][_value(given[name])])) for name in space)
    except (*REFUSALS, AttributeError):
        return None
    config = Config(template.name, template.layout, template.layout, knobs)
    return config if tasks.fits_groups(task, knobs) else None


def first_entity(task: tuple, target: Target) -> dict[str, Any]:
    """The start of the search space, in JSON form. TVM runs that with no records and no TopHub."""
    knobs = {name: next(iter(values.values())) for name, values in _space(task, target).items()}
    return ConfigEntity(-1, None, knobs, []).to_json_dict()


def default_configs(workload: Workload, target: Target) -> list[Config]:
    """For each layout, the first config of the exact template that TVM likes best there."""
    by_layout = {}
    for task, _ in sorted(offers(workload, target).values(), key=lambda offer: offer.priority):
        template = logged_template(task[0])
        assert template is not None
        if not (template.rounds_more or template.rounds_to_float16(workload)):
            by_layout[template.layout] = task
    configs = (config_of(task, first_entity(task, target), target) for task in by_layout.values())
    return [config for config in configs if config]


def task_of(workload: Workload, config: Config, target: Target) -> tuple:
    if offer := offers(workload, target).get(config.kernel):
        return offer.task
    raise TunerError(f"{config.kernel} cannot run {workload} on {target}; tune the model again")


def entity_of(task: tuple, config: Config, target: Target) -> ConfigEntity:
    """A new entity, since a template writes into the one that it is given."""
    space = _space(task, target)
    knobs = dict(config.knobs)
    is_known = knobs.keys() == space.keys() and all(knobs[name] in space[name] for name in space)
    if not (is_known and tasks.fits_groups(task, config.knobs)):
        raise TunerError(f"'{config}' is not in its template's search space; tune the model again")
    entity = ConfigEntity(-1, None, {name: space[name][knobs[name]] for name in space}, [])
    entity.cost = 0
    return entity


class _OneRecord(autotvm.task.DispatchContext):
    """Only one template has a record, so TVM takes that one."""

    def __init__(self, template: str, entity: ConfigEntity) -> None:
        super().__init__()
        self.template = template
        self._entity = entity

    def _query_inside(self, target: Any, workload: tuple) -> Any:
        return self._entity if workload[0] == self.template else FallbackConfigEntity()

    def update(self, target: Any, workload: tuple, cfg: Any) -> None:
        self.template = workload[0]


@lru_cache(maxsize=1024)
def prepared(workload: Workload, config: Config, target: Target) -> Prepared:
    """`workload` is in one type."""
    entity = entity_of(task_of(workload, config, target), config, target)
    dispatcher = _OneRecord(config.kernel, entity)
    with target, offline(dispatcher):
        call, packing = _altered(_call_of(workload, _written_layout(config.in_layout)), config)
        given = _arguments(call)
        implementation, results = te_compiler.select_implementation(call.op, *given, target)
    chosen = _task_run_by(implementation, results, given)
    if not chosen or chosen[0] != dispatcher.template:
        raise TunerError(f"TVM does not run {workload} by {config.kernel}; tune the model again")
    return Prepared(call, dispatcher.template, implementation, packing)


def _altered(call: relay.Call, config: Config) -> tuple[relay.Call, relay.Function]:
    """The call that TVM's hook puts in its place, and what the hook does to the weight."""
    data, weight = call.args
    attrs, tensors, result_type = _arguments(call)
    hook = _in_fragments if config.in_layout == "HWNC" else call.op.get_attr("FTVMAlterOpLayout")
    new = hook(attrs, call.args, tensors, result_type) if call.op.name == CONV else None
    if new is None:
        return call, relay.Function([weight], weight)
    if new.args[0] != data or new.attrs.data_layout != config.in_layout:
        raise TunerError(f"TVM rewrites the data of {config.kernel}, which a plan cannot hold")
    packed = new.args[1]
    if new.attrs.kernel_layout != attrs.kernel_layout:
        packed = relay.layout_transform(packed, attrs.kernel_layout, new.attrs.kernel_layout)
    if new.attrs.data_layout != attrs.data_layout:
        data = relay.layout_transform(data, attrs.data_layout, new.attrs.data_layout)
    variables = [relay.var("operand", _typed(x).checked_type) for x in (data, packed)]
    return _typed(relay.Call(new.op, variables, new.attrs)), relay.Function([weight], packed)


def _in_fragments(attrs: Any, inputs: Any, *_: Any) -> relay.Call:
    """Block the weight for int8 tensor cores. TVM's own hook does so only with a GPU at hand."""
    return relay.nn.conv2d(*inputs, **{**attrs, "kernel_layout": "HWOI32o16i"})


@contextmanager
def configured(workload: Workload, config: Config, target: Target) -> Iterator[None]:
    """In the block, the prepared implementation computes and schedules by the config."""
    entity = entity_of(task_of(workload, config, target), config, target)
    with target, offline(_OneRecord(prepared(workload, config, target).template, entity)):
        yield
    if not entity.valid():
        raise TunerError(f"'{config}' cannot run {workload}: {entity.errors[0]}")


def as_written(workload: Workload, layout: str, weight: np.ndarray) -> np.ndarray:
    """An OIHW weight, as TVM wants it beside data in that layout."""
    if not isinstance(workload, Conv):
        return weight
    if workload.is_depthwise:  # TVM tells one by its first axis, which then counts the inputs
        weight = weight.reshape(workload.groups, -1, *workload.window)
    order = _kernel_layout(workload, _written_layout(layout))
    return weight.transpose(["OIHW".index(axis) for axis in order])


def _written_layout(layout: str) -> str:
    """TVM offers its blocked templates for a plain conv, and blocks it once one is chosen."""
    return layout if layout == MATRIX else layout[:4]


def _kernel_layout(conv: Conv, layout: str) -> str:
    if layout == PLAIN:
        return "OIHW"
    return "HWOI" if conv.is_depthwise or layout == "HWNC" else "HWIO"


def _call_of(w: Workload, layout: str) -> relay.Call:
    assert isinstance(w, Weighted)
    weight_shape = as_written(w, layout, np.broadcast_to(0, w.weight_shape)).shape
    weight = relay.var("weight", shape=weight_shape, dtype=w.dtypes[1])
    if not isinstance(w, Conv):
        data = relay.var("data", shape=w.shape, dtype=w.dtypes[0])
        return _typed(relay.nn.dense(data, weight, w.channels, w.dtypes[2]))
    data = relay.var("data", shape=physical_shape(w.shape, layout), dtype=w.dtypes[0])
    geometry = w.strides, w.padding, w.dilation, w.groups, w.channels, w.window
    layouts = layout, _kernel_layout(w, layout), ""
    return _typed(relay.nn.conv2d(data, weight, *geometry, *layouts, w.dtypes[2]))


def _typed(expr: relay.Expr) -> relay.Expr:
    return relay.transform.InferType()(tvm.IRModule.from_expr(expr))["main"].body


def _arguments(call: relay.Call) -> tuple[Any, list[te.Tensor], Any]:
    """What a strategy takes."""
    types = [arg.checked_type for arg in call.args]
    tensors = [te.placeholder(type_.shape, type_.dtype) for type_ in types]
    return call.attrs, tensors, call.checked_type
