"""What `tune` would gain on a GPU, where a build from a log keeps the layouts as written."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..backends.reading import read_gpu_network
from ..backends.relay.logs import Record
from ..backends.toolchain import TargetInfo
from ..core.errors import TunerError, TunerWarning, counted, one_line
from ..graph.layouts import Transform
from ..graph.ops import CONV
from ..graph.ops.quantized import INTEGER_CONV
from ..kernels.spec import Candidate
from ..pipeline.gpu import GpuChooser
from ..pipeline.plan import Plan
from ..report.text import milliseconds
from ..search.pricing import Pricer

_TUNE = "tune(mod, params, target, records=log), which also chooses each conv's layout,"


class FreeLayouts:
    def __init__(
        self,
        mod: Any,
        weights: Collection[str],
        records: Sequence[Record],
        info: TargetInfo,
        opt_out_ops: Collection[str],
    ) -> None:
        types = {param.name_hint: param.checked_type for param in mod["main"].params}
        # A drop-in tuner is given no weights, and their values change no price.
        self._params = {
            name: np.broadcast_to(np.ones((), types[name].dtype), types[name].concrete_shape)
            for name in weights
            if hasattr(types[name], "dtype")
        }
        self._mod = mod
        self._records = records
        self._info = info
        self._opt_out_ops = opt_out_ops

    def gain_over(self, written: Plan, transform_cost: Callable[[Transform], float]) -> str:
        """A note that compares the convs and transforms of the two plans."""
        try:
            free = self._plan(transform_cost, allows_float16=_rounds(written))
        except TunerError as error:
            return f"{_TUNE} cannot plan this model ({one_line(error)})"
        untimed, left = (sum(map(_is_untimed, _conv_kernels(plan))) for plan in (written, free))
        if untimed or left:
            return (
                f"{_TUNE} would leave {counted(left, 'conv')} with no record, and this log leaves "
                f"{untimed}; with records for all, the gain is given here"
            )
        before = _seconds(written)
        after = _seconds(free)
        if after >= before * 0.9995:
            return f"{_TUNE} would gain nothing from this log; extract_tasks gives all layouts"
        return (
            f"{_TUNE} would gain {1 - after / before:.1%}: its convs and transforms take "
            f"{milliseconds(after)} by this log, and these {milliseconds(before)}"
        )

    def _plan(self, transform_cost: Callable[[Transform], float], allows_float16: bool) -> Plan:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TunerWarning)  # of a plan that nobody asked for
            net, _ = read_gpu_network(self._mod, self._params, self._opt_out_ops)
            chooser = GpuChooser(net, self._records, self._info, allows_float16=allows_float16)
            return chooser.solve(Pricer(transform_cost, self._info, threads=1))


def _conv_kernels(plan: Plan) -> list[Candidate | None]:
    return [layer.kernel for layer in plan.layers if layer.op in (CONV, INTEGER_CONV)]


def _is_untimed(kernel: Candidate | None) -> bool:
    return kernel is None or kernel.source == "default"


def _rounds(plan: Plan) -> bool:
    """Whether a float32 conv runs on tensor cores, as TVM's own build lets it."""
    layers = (layer for layer in plan.layers if layer.kernel and layer.workload)
    return any(x.workload and x.precision != x.workload.dtypes[0] for x in layers)


def _seconds(plan: Plan) -> float:
    kernels = sum(kernel.seconds for kernel in _conv_kernels(plan) if kernel)
    return kernels + plan.transform_seconds
