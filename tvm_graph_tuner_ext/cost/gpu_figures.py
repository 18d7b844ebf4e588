"""What the reference kernels of a CUDA profile say about the GPU and the schedules."""

import statistics
from typing import Any

from ..kernels.transforms.cuda_grid import LARGE, is_tiled
from ..kernels.transforms.trials import (
    COLD,
    DEFAULT,
    LAUNCHED,
    MEMCPY,
    PLAIN_SCHEDULE,
    ScheduledTransform,
)
from ..measure.samples import Samples


def is_of_gpu(samples: Samples) -> bool:
    return samples.setup is not None and samples.setup.device.arch.startswith("sm_")


def gpu_figures(samples: Samples) -> dict[str, Any]:
    """The figures that the samples give. A bandwidth counts the bytes read and written.

    Nothing is taken off a time: the host makes the next launch while a large kernel runs.
    """
    best = {trial: min(repeats) for trial, repeats in samples.repeats.items() if is_of_gpu(samples)}
    empty = {schedule: seconds for (t, schedule), seconds in best.items() if t.elements == 1}
    # Where launches were timed apart, the host made none of those in the default timings.
    names = {
        LAUNCHED: "launch_seconds",
        DEFAULT: "start_seconds" if LAUNCHED in empty else "launch_seconds",
    }
    figures: dict[str, Any] = {
        name: empty[schedule] for schedule, name in names.items() if schedule in empty
    }
    cold = any(schedule in (COLD, MEMCPY) for _, schedule in best)
    large = [
        (t, 2 * t.nbytes / seconds)
        for (t, schedule), seconds in best.items()
        if t.nbytes >= LARGE and schedule in ((COLD, MEMCPY) if cold else (DEFAULT,))
    ]
    if copy := max((rate for t, rate in large if t.src == t.dst), default=0):
        figures.update(copy_bandwidth=copy, bandwidth_cache="cold" if cold else "warm")
        if shares := [(t.dtype, rate / copy) for t, rate in large if is_tiled(t)]:
            figures["share_of_copy"] = statistics.median(share for _, share in shares)
            figures["share_by_dtype"] = {
                dtype: statistics.median(share for each, share in shares if each == dtype)
                for dtype in sorted(dict(shares))
            }
    l2 = max(samples.setup.device.caches, default=0) if samples.setup else 0
    for name, other, counts in (
        ("plain_over_default", PLAIN_SCHEDULE, is_tiled),
        ("cold_over_warm", COLD, lambda t: 2 * t.nbytes <= l2),
    ):
        if ratios := [
            seconds / best[ScheduledTransform(t)]
            for (t, schedule), seconds in best.items()
            if schedule == other and ScheduledTransform(t) in best and counts(t)
        ]:
            figures[name] = statistics.geometric_mean(ratios)
    return figures


def gpu_lines(figures: dict[str, Any]) -> list[str]:
    lines = []
    cache = f"L2 {figures.get('bandwidth_cache')}"
    start = figures.get("start_seconds")
    if launch := figures.get("launch_seconds"):
        where = "predictions leave it out" if start else "predictions, for L2 warm, include it"
        lines.append(f"Launch      {launch * 1e6:.1f} us from the host; {where}")
    if start:
        lines.append(
            f"Start       {start * 1e6:.1f} us on the GPU; predictions, for L2 warm, include it"
        )
    if copy := figures.get("copy_bandwidth"):
        by = "cudaMemcpy" if figures["bandwidth_cache"] == "cold" else "an untiled kernel"
        lines.append(f"Copy        {copy / 1e9:.0f} GB/s by {by}, read plus written, {cache}")
    if share := figures.get("share_of_copy"):
        each = ", ".join(f"{dtype} {s:.0%}" for dtype, s in figures["share_by_dtype"].items())
        lines.append(f"Transposes  {share:.0%} of the copy from {LARGE >> 20} MB ({each}), {cache}")
    if ratio := figures.get("plain_over_default"):
        lines.append(f"Plain       takes {ratio:.2f}x as long as tiled, L2 warm")
    if ratio := figures.get("cold_over_warm"):
        lines.append(f"L2 cold     takes {ratio:.2f}x as long as warm, where both tensors fit L2")
    return lines
