"""What a profile says about its device and its model, as data and as lines of text."""

import statistics
from dataclasses import asdict
from typing import Any

from ..core.samples import DEFAULT, Samples, ScheduledTransform
from .model import CostModel

_LARGE = 16 << 20  # bytes of a tensor whose transform is bound by memory, not by its launch


def summarise(model: CostModel) -> tuple[dict[str, Any], list[str]]:
    samples, error = model.samples, model.error
    failures = [f"{trial.transform}: {why}" for trial, why in samples.failures.items()]
    result: dict[str, Any] = {
        "setup": samples.setup and asdict(samples.setup),
        "samples": len(samples.repeats),
        "failures": failures,
        "held_out_error": error and error._asdict(),
        **gpu_figures(samples),
    }
    lines = [
        f"Measured on {samples.setup}",
        f"Samples     {len(samples.repeats)}, each checked against numpy",
        f"Error       {f'{error} on unseen shapes' if error else 'unknown: too few shapes'}",
    ]
    if "share_of_copy" in result:
        launch, copy = result["launch_seconds"] * 1e6, result["copy_bandwidth"] / 1e9
        lines.append(f"Device      a launch takes {launch:.1f} us; a copy moves {copy:.0f} GB/s")
        lines.append(
            f"Bandwidth   large transforms reach {result['share_of_copy']:.0%} of a copy's"
        )
    if "plain_over_default" in result:
        lines.append(f"Plain       takes {result['plain_over_default']:.2f}x as long, on average")
    return result, lines + [f"Failed      {failure}" for failure in failures]


def gpu_figures(samples: Samples) -> dict[str, float]:
    """Figures from the reference kernels of a CUDA profile. Bandwidths are net of the launch."""
    best = {trial: min(repeats) for trial, repeats in samples.repeats.items()}
    copies = sorted((t.nbytes, seconds) for (t, _), seconds in best.items() if t.src == t.dst)
    figures: dict[str, float] = {}
    if len(copies) >= 2 and copies[-1][1] > (launch := copies[0][1]):
        copy = 2 * copies[-1][0] / (copies[-1][1] - launch)  # each byte is read and written
        figures.update(launch_seconds=launch, copy_bandwidth=copy)
        large = [
            2 * t.nbytes / (seconds - launch)
            for t, seconds in samples.timings().items()
            if t.nbytes >= _LARGE and seconds > launch
        ]
        if large:
            figures["share_of_copy"] = statistics.median(large) / copy
    ratios = [
        seconds / best[ScheduledTransform(t)]
        for (t, schedule), seconds in best.items()
        if schedule != DEFAULT and ScheduledTransform(t) in best
    ]
    if ratios:
        figures["plain_over_default"] = statistics.geometric_mean(ratios)
    return figures
