"""Checking and timing one compiled transform, on whatever device holds it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import TunerError
from ..core.hardware import Machine
from ..core.layouts import Transform, to_layout

PERIOD = 8191  # of the test input: a prime, so that no stride maps the input onto itself
REPEATS = 5
REPEAT_MS = 2
METHOD = f"best of {REPEATS} means over {REPEAT_MS} ms or more of back-to-back runs, caches warm"


def example(transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """An input, and what numpy makes of it."""
    try:
        dtype = np.dtype(transform.dtype)
    except TypeError as error:
        raise TunerError(f"unknown dtype {transform.dtype!r}; use one like float32") from error
    pattern = np.random.default_rng(0).integers(1, 2048, PERIOD)
    pattern = (pattern % 2 if dtype.kind == "b" else pattern).astype(dtype)
    logical = np.resize(pattern, transform.shape)
    return to_layout(logical, transform.src), to_layout(logical, transform.dst)


def describe_gpu(device: Any) -> Machine:
    arch = "sm_" + device.compute_version.replace(".", "")
    return Machine(str(device.device_name), arch, int(device.multi_processor_count))


def check_and_time(
    module: Any,
    name: str,
    transform: Transform,
    device: Any,
    tensor: Callable[..., Any],
    repeats: int = REPEATS,
) -> list[float]:
    """Seconds per run in each repeat, by the device's own clock. A wrong result is an error."""
    source, expected = example(transform)
    arguments = tensor(source, device), tensor(np.zeros_like(expected), device)
    seconds = time_function(module, name, device, arguments, repeats)
    if not np.array_equal(arguments[1].numpy(), expected):
        raise TunerError(f"the kernel for {transform} does not give numpy's result")
    return seconds


def time_function(
    module: Any, name: str, device: Any, arguments: Sequence[Any], repeats: int
) -> list[float]:
    timer = module.time_evaluator(name, device, number=1, repeat=repeats, min_repeat_ms=REPEAT_MS)
    return [float(seconds) for seconds in timer(*arguments).results]
