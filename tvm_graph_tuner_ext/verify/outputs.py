"""Comparing a library's outputs with its reference's, on each set of inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..core.errors import TunerError
from ..core.scratch import blame_scratch
from ..graph.ops.dynamic import BRANCHES
from ..measure.worker import TrialFailed
from ..planning.parts import Check
from ..planning.plan import PlanRecord
from .comparison import Difference, coarsest, compare
from .inputs import Arrays
from .reference import Case, Outputs, Reference

Run = Callable[[Arrays], Outputs]  # it runs a library, and raises TrialFailed

# Few runs show the noise that touches many values, and it takes more to see a rare flip.
_SHAKEN_RUNS = 0, 2, 8
_NOISY = "the reference's own roundings decide an output"
_MOST_NAMED = 2  # sets of inputs that are left out for one reason


class Mismatch(TunerError):
    """The message says how the library differs, and has no cure yet."""

    def __init__(self, message: str, case: Case) -> None:
        super().__init__(message)
        self.case = case


def compare_outputs(plan: PlanRecord, run: Run, reference: Reference) -> Check:
    """Compare the outputs on each of the reference's cases. Raises Mismatch."""
    return compare_cases(plan, run, reference, has_layers=False)[0]


def compare_cases(
    plan: PlanRecord, run: Run, reference: Reference, has_layers: bool
) -> tuple[Check, list[Case]]:
    """The check of the outputs, and any cases that only a check of the layers can settle.

    That is so if noise decides the first case. It would then be slow, and vain, to measure the
    noise of each other one.
    """
    number_type = number_type_of(plan, {reference.number_type})
    telling: list[Case] = []
    found: list[Difference] = []
    set_aside: dict[str, list[Case]] = defaultdict(list)  # by reason
    is_chaotic = False
    for case in reference.cases:
        try:
            outputs = run(case.inputs)
        except TrialFailed as error:
            blame_scratch(error)
            raise Mismatch(f"it fails on the inputs {case.label} ({error})", case) from error
        if reference.drops_nan and not case.is_given and _has_more_nan(outputs, case):
            set_aside["it gives NaN where TVM's own ops drop it"].append(case)
            continue
        differences = _compare_case(plan, outputs, case, reference, number_type, is_chaotic)
        if any(difference.is_noise for difference in differences):
            set_aside[_NOISY].append(case)
            is_chaotic |= has_layers and case is reference.cases[0]
        else:
            telling.append(case)
            found += differences
    remarks = [_left_out(cases, reason) for reason, cases in set_aside.items()]
    unsettled = set_aside[_NOISY] if is_chaotic else []
    if not telling and reference.drops_nan:
        raise Mismatch(remarks[0], reference.cases[0])
    if not telling:
        return Check(remark=remarks[0]), unsettled
    widened = max((difference.widened for difference in found), default=0.0)
    shapes = {tuple(map(np.shape, case.inputs.values())) for case in telling}
    check = Check(
        reference=reference.name,
        error=max((difference.error for difference in found), default=0.0),
        number_type=number_type,
        inputs="given" if telling[0].is_given else "made-up",
        tipped=sum(difference.near_ties for difference in found),
        remark="; ".join(filter(None, [reference.remark, *remarks])),
        allowed=widened or plan.tolerance,
        made_up_sets=sum(not case.is_given for case in telling),
        sizes=len(shapes) if len(shapes) > 1 else 0,
        unexercised=tuple(_unexercised(plan, reference, telling)),
    )
    return check, unsettled


def number_type_of(plan: PlanRecord, in_model: set[str]) -> str:
    """The type whose tolerance holds for the plan's library of a model with those types."""
    return coarsest(in_model | {"bfloat16"} if plan.rounded else in_model)


def _left_out(cases: Sequence[Case], reason: str) -> str:
    if len(cases) > _MOST_NAMED:
        return f"on {len(cases)} sets of inputs {reason}"
    return "; ".join(f"on the inputs {case.label} {reason}" for case in cases)


def _compare_case(
    plan: PlanRecord,
    outputs: Outputs,
    case: Case,
    reference: Reference,
    number_type: str,
    is_chaotic: bool,
) -> list[Difference]:
    if len(outputs) != len(case.outputs):
        raise Mismatch(f"it has {len(outputs)} outputs, not {len(case.outputs)}", case)
    # A tolerance that was asked for is never widened. It is for the given inputs, if there are any.
    is_held = plan.tolerance is not None and (case.is_given or not reference.is_given)
    tolerances = dict(plan.tolerances)
    if plan.tolerance is not None:
        bound = plan.tolerance if is_held else max(plan.tolerance, tolerances[number_type])
        tolerances |= {number_type: bound, "quantized_bulk": bound}
    differences = []
    for i, (ours, theirs) in enumerate(zip(outputs, case.outputs)):
        name = case.name(i)
        ranking = case.rankings.get(name)
        if not reference.runtime and (ours.dtype.kind == "f") == (theirs.dtype.kind == "f"):
            theirs = theirs.astype(ours.dtype)  # a function may well compute in wider types
        if is_chaotic and not is_held:
            found = compare(ours, theirs, tolerances, number_type, ranking)
            if not found.is_gross:
                differences.append(found._replace(is_noise=bool(found.fault)))
                continue
        for runs in _SHAKEN_RUNS[: 1 if is_held else None]:
            again = [] if is_held else reference.shaken_outputs(case, runs)
            shaken = [each[i].astype(theirs.dtype) for each in again]
            found = compare(ours, theirs, tolerances, number_type, ranking, shaken)
            if not found.fault:
                break
        else:
            model = reference.model
            node = f" of node {model.label(name)}" if model and name in model.layers else ""
            raise Mismatch(f"on the inputs {case.label}, output {name!r}{node} {found.fault}", case)
        differences.append(found)
    return differences


def _has_more_nan(outputs: Outputs, case: Case) -> bool:
    pairs = zip(outputs, case.outputs)
    floats = ((a, b) for a, b in pairs if a.dtype.kind == "f" and a.shape == b.shape)
    return any((np.isnan(ours) & ~np.isnan(theirs)).any() for ours, theirs in floats)


def _unexercised(plan: PlanRecord, reference: Reference, cases: Sequence[Case]) -> Iterator[str]:
    """What none of the cases put to the test."""
    for i, arrays in enumerate(zip(*(case.outputs for case in cases))):
        if not any(x.size for x in arrays):
            yield f"output {cases[0].name(i)!r}, which was always empty"
        elif arrays[0].dtype.kind == "f" and not any(np.isfinite(x).any() for x in arrays):
            yield f"output {cases[0].name(i)!r}, which was never finite"
    yield from (side for side in cases[0].untaken if all(side in c.untaken for c in cases))
    if not reference.runtime and any(layer.op in BRANCHES for layer in plan.layers):
        yield "perhaps a side of a branch"
