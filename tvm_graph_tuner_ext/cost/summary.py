"""What a profile says about its device and its model, as data and as lines of text."""

from dataclasses import asdict
from typing import Any

from .gpu_figures import gpu_figures, gpu_lines
from .model import CostModel
from .regression import HeldOutError


def summarise(model: CostModel) -> tuple[dict[str, Any], list[str]]:
    samples = model.samples
    error = model.error
    failures = [f"{trial.transform}: {why}" for trial, why in samples.failures.items()]
    result: dict[str, Any] = {
        "setup": samples.setup and asdict(samples.setup),
        "samples": len(samples.repeats),
        "failures": failures,
        "held_out_error": error and error._asdict(),
        **gpu_figures(samples),
    }
    lines = [
        samples.setup.origin if samples.setup else "Measured on unknown hardware",
        f"Samples     {len(samples.repeats)}, each checked against numpy",
        f"Error       {_in_words(error)}",
    ]
    if (of_relay := model.under("relay")) is not model:
        error = of_relay.error
        result["relay_held_out_error"] = error and error._asdict()
        lines.append(f"On Relay    {_in_words(error)}")
    return result, lines + gpu_lines(result) + [f"Failed      {failure}" for failure in failures]


def _in_words(error: HeldOutError | None) -> str:
    return f"{error} on unseen shapes" if error else "unknown: too few shapes"
