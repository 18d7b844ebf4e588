"""The job of checking and timing layout transforms."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..backends.toolchain import load_toolchain
from ..core.errors import TunerError
from ..core.hardware import Machine
from ..core.layouts import Transform, to_layout
from ..core.samples import ScheduledTransform
from .jobs import Job, Site, Stage

PERIOD = 8191  # of the test input: a prime, so that no stride maps the input onto itself
REPEATS = 5
REPEAT_MS = 2
_COMPILE_SECONDS = 120


def transform_jobs(
    library: Sequence[ScheduledTransform], repeats: int = REPEATS, check: bool = True
) -> list[Job]:
    """A job for each, compiled together. It gives the seconds per run in each repeat."""
    rows = [kernel.to_json() for kernel in library]
    build = Stage(_compile, (rows,), _COMPILE_SECONDS)
    batch = []
    for index, kernel in enumerate(library):
        run = Stage(_time, (rows, index, repeats, check), 60 + kernel.transform.nbytes / 2e6)
        batch.append(Job(kernel, run, build, tuple(library), retries=2))
    return batch


def example(transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """An input, and what numpy makes of it."""
    try:
        dtype = np.dtype(transform.dtype)
    except TypeError as error:
        raise TunerError(f"numpy has no dtype {transform.dtype}; use one like float32") from error
    pattern = np.random.default_rng(0).integers(1, 2048, PERIOD)
    pattern = (pattern % 2 if dtype.kind == "b" else pattern).astype(dtype)
    logical = np.resize(pattern, transform.shape)
    return to_layout(logical, transform.src), to_layout(logical, transform.dst)


def describe_gpu(device: Any) -> Machine:
    arch = "sm_" + device.compute_version.replace(".", "")
    caches = (int(device.l2_cache_size_bytes),)
    return Machine(str(device.device_name), arch, int(device.multi_processor_count), caches)


# The rest runs in a worker.


@lru_cache(maxsize=16)  # a profile times each library in several turns
def _compiled(site: Site, library: tuple[ScheduledTransform, ...]) -> Any:
    named = {f"k{index}": kernel for index, kernel in enumerate(library)}
    module = site.place(load_toolchain().compile_trials(named, site.info))
    module["k0"]  # LLVM generates code at the first look-up
    return module


def _compile(site: Site, rows: list[Any]) -> None:
    _compiled(site, tuple(map(ScheduledTransform.from_json, rows)))


def _time(site: Site, rows: list[Any], index: int, repeats: int, check: bool) -> list[float]:
    library = tuple(map(ScheduledTransform.from_json, rows))
    module, transform = _compiled(site, library), library[index].transform
    return time_transform(site, module, f"k{index}", transform, repeats, check)


def time_transform(
    site: Site, module: Any, name: str, transform: Transform, repeats: int, check: bool
) -> list[float]:
    """By the device's own clock. With `check`, a wrong result is an error."""
    if check:
        source, expected = example(transform)
    else:
        source = np.zeros(transform.src_shape, transform.dtype)
    tensors = site.tensor(source), site.tensor(np.zeros(transform.dst_shape, source.dtype))
    timer = module.time_evaluator(name, site.device, 1, repeats, min_repeat_ms=REPEAT_MS)
    seconds = [float(each) for each in timer(*tensors).results]
    if check and not np.array_equal(tensors[1].numpy(), expected):
        raise TunerError(f"the kernel for {transform} does not give numpy's result")
    return seconds
