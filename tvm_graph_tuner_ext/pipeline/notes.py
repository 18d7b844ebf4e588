"""What `tune` tells of a plan beside its figures."""

from ..core.errors import warn
from ..graph.workloads import Workload
from ..kernels.families import refusals
from ..measure.device import Device
from ..planning.network import Network
from ..search.search import Search
from .plan import Plan


def refusal_notes(net: Network) -> list[str]:
    """A note for each reason that our kernels give for leaving a workload to TVM."""
    refused: dict[str, list[Workload]] = {}
    for workload in dict.fromkeys(op.workload for op in net.ops if op.workload):
        for reason in refusals(workload):
            refused.setdefault(reason, []).append(workload)
    return [
        f"no kernel of ours runs {first}{f' or {len(rest)} more' if rest else ''}: {reason}"
        for reason, (first, *rest) in refused.items()
    ]


def store_notes(search: Search, device: Device) -> list[str]:
    """A note on the stored timings that a change to a kernel has put out of use."""
    count = sum(device.store.outdated[study.task] for study in search.studies)
    if not count:
        return []
    return [f"stored timings of kernels whose code has changed, so unused: {count}"]


def plan_notes(net: Network, plan: Plan, warn_of_gaps: bool) -> list[str]:
    """Notes on the transforms that were dissolved, and on the layers that are not tuned."""
    notes = []
    if net.dissolved:
        notes.append(
            f"MinimizeLayoutTransforms: {len(net.dissolved)} written transforms dissolved, "
            f"{len(plan.conversions)} placed"
        )
    layers = [x for x in plan.layers if x.workload and x.workload.has_weight]
    if not layers:
        notes.append("nothing to tune: the model has no conv2d or dense with constant weights")
    elif unpacked := sum(x.op == "nn.conv2d" and not x.workload for x in plan.layers):
        notes.append(f"{unpacked} conv2d left untuned, as with weights that are not in params")
    untimed = {str(x.workload): x for x in layers if not x.kernel or x.kernel.source == "default"}
    if untimed:
        notes.append(f"workloads with no timing, which run a default schedule: {len(untimed)}")
        if warn_of_gaps:
            warn(
                f"no record for {'; '.join(untimed)}: a default schedule serves; tune with a budget"
            )
    return notes
