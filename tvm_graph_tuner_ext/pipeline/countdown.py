"""The time left for the whole of `tune`: the budget, and a guess at what comes after it."""

import math
import time

from ..graph.ops.quantized import QUANTIZE
from ..graph.workloads import Weighted
from ..measure.jobs import Progress
from ..planning.network import Network

# Seconds, on two cores of today.
_KERNEL = 0.1
_WEIGHT = 1.5e-7
_UNTUNED_OP = 0.12
_REPORT = 2.0


class Countdown:
    """A `Progress` that is told the seconds left in a step, and tells those of the job."""

    def __init__(self, report: Progress) -> None:
        self._report = report
        self._step_end = math.inf
        self._after = 0.0

    def expect(self, step: float, after: float) -> None:
        """Set the seconds of the step that begins now, and of all the steps after it."""
        self._step_end = time.monotonic() + step
        self._after = after + _REPORT

    def __call__(self, message: str, seconds_left: float | None) -> None:
        if self._step_end == math.inf:
            self._report(message, None)
            return
        left = max(self._step_end - time.monotonic(), 0) if seconds_left is None else seconds_left
        self._report(message, left + self._after)


def compiling_seconds(net: Network) -> float:
    workloads = [op.workload for op in net.ops if op.workload]
    weights = sum(math.prod(w.weight_shape) for w in workloads if isinstance(w, Weighted))
    return 1 + _KERNEL * len(set(workloads)) + _WEIGHT * weights


def checking_seconds(net: Network, with_untuned: bool) -> float:
    """A quantized model's layers are checked in a build of their own."""
    is_quantized = any(op.node.op == QUANTIZE for op in net.ops)
    return 1 + 2 * compiling_seconds(net) * is_quantized + _UNTUNED_OP * len(net.ops) * with_untuned
