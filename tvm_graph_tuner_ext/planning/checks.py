"""A plan may have been edited or damaged. Whatever passes these checks builds the right numbers."""

import math
from collections import Counter

from ..core.errors import TunerError
from ..core.targets import TargetInfo
from ..graph.layouts import fits, is_layout
from ..kernels.families import config_fault, is_for_gpu, runs_on
from ..kernels.spec import Candidate
from .network import Network, Op
from .parts import Layer
from .plan import PlanRecord
from .problem import chosen_groups, conversions


def check_alone(plan: PlanRecord) -> None:
    """What can be told with no model and no TVM."""
    cpu = plan.cpu
    count = len(plan.layers)
    if (
        cpu.lanes not in (4, 8, 16)
        or cpu.registers < 8
        or not 0 < cpu.threads <= 1 << 16
        or cpu.cache < 1 << 10
    ):
        raise TunerError(f"the plan is for no real CPU ({cpu}); tune again")
    ends = [i for layer in plan.layers for i in layer.inputs]
    ends += [i for c in plan.conversions for i in (c.producer or 0, *c.readers)]
    if not all(0 <= i <= count for i in ends):
        raise TunerError("the plan refers to a layer that it does not have; tune again")
    for i, layer in enumerate(plan.layers):
        fault = _fault(layer)
        if not fault and layer.kernel and not runs_on(layer.kernel.config, cpu):
            fault = f"its CPU has no instruction for '{layer.kernel.config}'"
        if not fault and layer.kernel and is_for_gpu(layer.kernel.config) != plan.is_for_gpu:
            fault = f"{layer.kernel.config.kernel} is for another kind of device"
        if fault:
            raise TunerError(f"{_label(i, layer)} of the plan is wrong: {fault}; tune again")


def check_against(plan: PlanRecord, net: Network, info: TargetInfo) -> None:
    # LLVM aborts on an instruction that its target lacks.
    if plan.cpu.dots and not (plan.cpu.lanes == info.lanes and {*plan.cpu.dots} <= {*info.dots}):
        raise TunerError(f"the plan's CPU has instructions that {info} lacks; tune again")
    fault = _first_misfit(plan, net)
    if fault is None and not has_its_transforms(plan, net):
        fault = "its transforms are not those that its layouts call for"
    if fault:
        raise TunerError(
            f"the plan does not fit its graph ({fault}): it was edited, or made with other "
            "registered roles; tune again"
        )


def has_its_transforms(plan: PlanRecord, net: Network) -> bool:
    if plan.drop_in:
        return True  # it lists those of a build under apply_graph_best
    placed = [t for _, t in conversions(net, plan.choice)]
    kept = [op.transform for op in net.ops if op.transform]
    return Counter(placed + kept) == Counter(plan.transforms)


def fits_by_position(plan: PlanRecord, net: Network) -> bool:
    return _first_misfit(plan, net) is None


def _first_misfit(plan: PlanRecord, net: Network) -> str | None:
    for i, (op, layer) in enumerate(zip(net.ops, plan.layers)):
        if fault := _misfit(net, op, layer):
            return f"{_label(i, layer)} {fault}"
    if len(net.ops) != len(plan.layers):
        return f"it has {len(plan.layers)} layers, not {len(net.ops)}"
    choice = plan.choice
    for anchor, group in chosen_groups(net, choice).items():
        for member in group.members:
            if choice[member].layout != choice[anchor].layout:
                return (
                    f"{_label(member, plan.layers[member])} fuses into a kernel of another layout"
                )
    return None


def _label(index: int, layer: Layer) -> str:
    return f"layer {index} ({layer.op}{f' {layer.name!r}' if layer.name else ''})"


def _fault(layer: Layer) -> str | None:
    layout = layer.layout
    shape = layer.shape
    workload = layer.workload
    if layout is not None and not is_layout(layout):
        return f"unknown layout {layout!r}"
    if layout is not None and not (shape and len(shape) == 4 and fits(shape, layout)):
        return f"layout {layout} does not suit shape {shape}"
    if not 0 <= layer.seconds < math.inf:
        return f"it takes {layer.seconds} seconds"
    if layer.placed and layout is None:
        return "it is placed in no layout"
    for candidate in filter(None, (layer.kernel, layer.fastest)):
        if fault := _candidate_fault(layer, candidate):
            return fault
    if layer.kernel and workload:
        writes = layer.kernel.config.out_layout
        gives = workload.out_shape
        is_image = workload.is_image
        # A matrix may stand for a tensor of any rank.
        if shape is None or (gives != shape if is_image else math.prod(gives) != math.prod(shape)):
            return f"its workload gives {workload.out_shape}, not {shape}"
        if is_image and not (layer.placed and layout == writes):
            return f"its kernel writes {writes}, but it is not placed in that layout"
        if layer.placed and not is_image:
            return "its kernel takes no layout, but it is placed in one"
    return None


def _candidate_fault(layer: Layer, candidate: Candidate) -> str | None:
    if not 0 <= candidate.seconds < math.inf:
        return f"a kernel takes {candidate.seconds} seconds"
    fault = layer.workload and config_fault(layer.workload, candidate.config)
    return f"'{candidate.config}' cannot run it, as {fault}" if fault else None


def _misfit(net: Network, op: Op, layer: Layer) -> str | None:
    if op.node.op != layer.op:
        return f"stands where the model has {op.node.op}"
    if op.workload != layer.workload:
        return f"has another workload than the model's {op.workload or op.node.op}"
    if not layer.kernel and layer.placed and net.moved_attrs(op, str(layer.layout)) is None:
        return f"cannot run in {layer.layout}"
    return None
