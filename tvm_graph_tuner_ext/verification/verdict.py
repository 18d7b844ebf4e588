"""Whether a library computes what its reference does."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import TunerError, one_line, warn
from ..devices.device import Device
from ..devices.worker import TrialFailed
from ..plan.parts import Check
from ..plan.plan import Plan
from .comparison import coarsest, compare
from .inputs import Arrays
from .reference import Reference

_MOST_NOISE = 0.5  # of an output's range; beyond it a bound says nothing


class Mismatch(TunerError):
    """The message says how the library differs, and has no cure yet."""


def judge(
    plan: Plan,
    run: Callable[[Arrays], Sequence[np.ndarray]],
    reference: Reference,
    device: Device | None = None,
    locate: bool = True,
) -> Check:
    """Check the plan's library, which `run` runs. Raises Mismatch.

    To `locate` a fault, by the first layer that differs, takes another build.
    """
    if not reference.name:
        return Check(remark=reference.remark)
    try:
        outputs = run(reference.inputs)
    except TrialFailed as error:
        raise Mismatch(f"it fails on inputs that {reference.name} takes ({error})") from error
    try:
        check = compare_outputs(plan, outputs, reference)
        return _with_layers(check, plan, reference, device)
    except Mismatch as error:
        where = _location(plan, reference, device) if locate and reference.runtime else ""
        raise Mismatch(f"against {reference.name}, {error}{where}") from None


def compare_outputs(plan: Plan, outputs: Sequence[np.ndarray], reference: Reference) -> Check:
    """Raises Mismatch."""
    if len(outputs) != len(reference.outputs):
        raise Mismatch(f"it has {len(outputs)} outputs, not {len(reference.outputs)}")
    model, error, tipped = reference.model, 0.0, 0
    number_type = coarsest({reference.number_type, *["bfloat16"] * bool(plan.rounded)})
    usual = plan.tolerances[number_type]
    # Twice, since we and the reference each tip roundings of our own.
    allowed = plan.tolerance or max(usual, min(2 * reference.noise, _MOST_NOISE))
    for i, (ours, theirs) in enumerate(zip(outputs, reference.outputs)):
        name = reference.names[i] if reference.names else str(i)
        if not reference.runtime and (ours.dtype.kind == "f") == (theirs.dtype.kind == "f"):
            theirs = theirs.astype(ours.dtype)  # a function may well compute in wider types
        ranking = reference.rankings.get(name)
        found = compare(
            ours, theirs, plan.tolerances | {number_type: allowed}, number_type, ranking
        )
        if found.fault:
            node = f" of node {model.label(name)}" if model and name in model.layers else ""
            raise Mismatch(f"output {name!r}{node} {found.fault}")
        error, tipped = max(error, found.error), tipped + found.tipped
    inputs = "given" if reference.given else "made-up"
    check = Check(reference.name, error, number_type, inputs, tipped, remark=reference.remark)
    return replace(check, allowed=allowed) if allowed != usual else check


def _with_layers(check: Check, plan: Plan, reference: Reference, device: Device | None) -> Check:
    """The bound on a quantized model's outputs is loose, so its layers are checked as well."""
    if not (reference.runtime and reference.model and reference.model.quantized):
        return check
    from .layers import compare_layers  # it needs the onnx package

    try:
        layers = compare_layers(plan, reference, device, every=False)
    except TunerError as error:
        gap = f"the quantized layers are not checked one by one ({one_line(error)})"
        warn(gap)
        return replace(check, remark="; ".join(filter(None, [check.remark, gap])))
    if layers.fault:
        raise Mismatch(f"of the quantized layers, {layers.fault}")
    return replace(check, layers=layers.quantized, steps=layers.steps)


def _location(plan: Plan, reference: Reference, device: Device | None) -> str:
    from .layers import compare_layers

    try:
        fault = compare_layers(plan, reference, device, every=True).fault
    except TunerError as error:
        return f"; its layers cannot be compared ({one_line(error)})"
    return f"; {fault or 'no layer differs in a new build that keeps the layers apart'}"
