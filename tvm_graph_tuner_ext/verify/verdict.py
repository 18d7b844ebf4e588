"""Whether a library computes what its reference does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import TunerError, one_line, warn
from ..core.scratch import blame_scratch
from ..measure.device import Device
from ..planning.parts import Check
from ..planning.plan import PlanRecord
from .outputs import Mismatch, Run, compare_cases, number_type_of
from .reference import Case, Reference

_CASES_BY_LAYERS = 3  # each has every tensor of the model in memory


def judge(
    plan: PlanRecord,
    run: Run,
    reference: Reference,
    device: Device | None = None,
    locate: bool = True,
    layers: bool = True,
) -> Check:
    """Check the plan's library. Raises Mismatch.

    To `locate` a fault, by the first layer that differs, takes another build. So does a check
    of the `layers`, which says nothing of a library that was not built from the same file.
    """
    if not reference.name:
        return Check(remark=reference.remark)
    has_layers = layers and bool(reference.runtime)
    try:
        check, unsettled = compare_cases(plan, run, reference, has_layers)
    except Mismatch as error:
        where = _location(plan, reference, error.case, device) if locate else ""
        raise Mismatch(f"against {reference.name}, {error}{where}", error.case) from None
    if has_layers and (unsettled or (reference.model and reference.model.quantized)):
        return _with_layers(check, plan, reference, unsettled, device)
    return check


def _with_layers(
    check: Check,
    plan: PlanRecord,
    reference: Reference,
    unsettled: Sequence[Case],
    device: Device | None,
) -> Check:
    """Check the layers too, where the bound on the outputs is loose.

    It is for a quantized model. If noise left cases `unsettled`, each inexact layer reads the
    reference's own operands too, so that no rounding is blown up.
    """
    from .layers import compare_layers  # it needs the onnx package

    model = reference.model
    assert model
    if unsettled:
        cases = sorted(unsettled, key=_given_then_small)[:_CASES_BY_LAYERS]
        cuts = {*model.inexact, *model.quantized}
        which, how = "layers", "layer by layer"
    else:
        cases = [reference.cases[0]]
        cuts = set(model.quantized)
        which, how = "quantized layers", "of the quantized layers"
    try:
        layers = compare_layers(plan, reference, cases, device, cuts)
    except TunerError as error:
        blame_scratch(error)
        return without_layers(check, one_line(error), which)
    if layers.fault:
        raise Mismatch(f"against {reference.name}, {how}, {layers.fault}", cases[0])
    if unsettled and not check.reference:
        check = Check(
            reference=reference.name,
            error=layers.error,
            number_type=number_type_of(plan, {reference.number_type}),
            remark="; ".join(filter(None, [reference.remark, check.remark])),
            inputs="made-up",
            made_up_sets=sum(not case.is_given for case in cases),
        )
    return replace(
        check,
        inputs="given" if cases[0].is_given else check.inputs,
        apart=layers.compared if unsettled else 0,
        layers=layers.quantized,
        steps=layers.steps,
    )


def _given_then_small(case: Case) -> tuple[bool, int]:
    return not case.is_given, sum(map(np.size, case.outputs))


def without_layers(check: Check, reason: str, which: str = "quantized layers") -> Check:
    gap = f"the {which} are not checked one by one ({reason})"
    warn(gap)
    return replace(check, remark="; ".join(filter(None, [check.remark, gap])))


def _location(plan: PlanRecord, reference: Reference, case: Case, device: Device | None) -> str:
    if not (reference.runtime and reference.model):
        return ""
    from .layers import compare_layers

    try:
        cuts = set(reference.model.quantized)
        fault = compare_layers(plan, reference, [case], device, cuts, every=True).fault
    except TunerError as error:
        blame_scratch(error)
        return f"; its layers cannot be compared ({one_line(error)})"
    return f"; {fault or 'no layer differs in a new build that keeps the layers apart'}"
