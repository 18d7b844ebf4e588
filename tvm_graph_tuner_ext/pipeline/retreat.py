"""A plan that fails its check steps back to safer kernels, at the layers at fault alone."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernels.families import is_bfloat16, rounds_more
from ..kernels.spec import Candidate
from ..planning.network import Network
from .plan import Plan
from .replanning import exact_kernel, replanned

_MOST_TRIALS = 24  # each is a build; past them, the layers that are still suspect all step back


class StepBack(NamedTuple):
    layer: int
    kernel: Candidate | None  # None for TVM's own form of the op
    label: str


def step_back(plan: Plan, net: Network, passes: Callable[[Plan, str], bool]) -> None:
    """Try plans ever nearer to this one, so that the last that `passes` is the nearest.

    Each comes with a note of its steps. None passes if one with no kernel of ours does not.
    """
    milder = _milder_steps(plan)
    plain = [
        StepBack(i, None, "to TVM's plain form") for i, x in enumerate(plan.layers) if x.kernel
    ]
    known: dict[frozenset[StepBack], bool] = {frozenset(): False}

    def suffice(steps: Sequence[StepBack]) -> bool:
        if (key := frozenset(steps)) not in known:
            known[key] = passes(_after(plan, net, steps), _note(plan, steps))
        return known[key]

    suspects = next((steps for steps in (milder, milder + plain) if suffice(steps)), [])
    # The shortest run of suspects that suffices ends with one at fault, and clears those after it.
    needed: list[StepBack] = []
    while suspects and len(known) < _MOST_TRIALS and not suffice(needed):
        too_few = 0
        enough = len(suspects)
        while enough - too_few > 1 and len(known) < _MOST_TRIALS:
            middle = (too_few + enough) // 2
            if suffice(needed + suspects[:middle]):
                enough = middle
            else:
                too_few = middle
        needed.append(suspects[enough - 1])
        suspects = suspects[: enough - 1]


def _milder_steps(plan: Plan) -> list[StepBack]:
    steps = []
    for i, layer in enumerate(plan.layers):
        config = layer.kernel.config if layer.kernel else None
        if config and (rounds_more(config) or is_bfloat16(config)):
            label = "to float32" if is_bfloat16(config) else "from Winograd"
            steps.append(StepBack(i, exact_kernel(plan, layer), label))
    return steps


def _last_steps(steps: Sequence[StepBack]) -> dict[int, StepBack]:
    """A layer that takes two steps ends at its plain form."""
    return {step.layer: step for step in sorted(steps, key=lambda step: step.kernel is None)}


def _after(plan: Plan, net: Network, steps: Sequence[StepBack]) -> Plan:
    taken = _last_steps(steps)
    candidates = {}
    fastest = {}
    for i, layer in enumerate(plan.layers):
        if kernel := taken[i].kernel if i in taken else layer.kernel:
            candidates[i] = [kernel]
            fastest[i] = [kernel if i in taken else layer.fastest or kernel]
    return replanned(plan, net, candidates, fastest)


def _note(plan: Plan, steps: Sequence[StepBack]) -> str:
    taken = _last_steps(steps)
    counts = Counter(step.label for step in taken.values())
    tally = ", ".join(f"{count} {label}" for label, count in counts.items())
    first = plan.layers[min(taken)]
    return f"layers stepped back: {tally} (the first is {first.workload or first.op})"
