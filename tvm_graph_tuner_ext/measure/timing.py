"""The job of checking and timing layout transforms."""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..backends.toolchain import load_toolchain
from ..core.errors import TunerError
from ..core.hardware import Machine
from ..graph.layouts import Transform, to_layout
from ..kernels.transforms.trials import ScheduledTransform
from .jobs import Job, Site, Stage

PERIOD = 8191  # of the test input: a prime, so that no stride maps the input onto itself
REPEATS = 5
REPEAT_MS = 2  # on a GPU, and in a bundle
WINDOW_SECONDS = 50e-6  # long for a CPU's clock, and short enough to fall between interruptions
LIBRARIES_KEPT = 128  # by a worker, as a profile times each in several rounds
_REPEAT_SECONDS = 250e-6
_COMPILE_SECONDS = 120


def transform_jobs(
    library: Sequence[ScheduledTransform], repeats: int = REPEATS, check: bool = True
) -> list[Job]:
    """A job for each, compiled together. It gives the seconds per run in each repeat."""
    rows = json.dumps([kernel.to_json() for kernel in library])  # as text, to key a cache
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
_kept_buffers: dict[Site, list[Any]] = {}


@lru_cache(maxsize=LIBRARIES_KEPT)
def _compiled(site: Site, rows: str) -> tuple[Any, list[ScheduledTransform]]:
    library = list(map(ScheduledTransform.from_json, json.loads(rows)))
    named = {f"k{index}": kernel for index, kernel in enumerate(library)}
    module = site.place(load_toolchain().compile_trials(named, site.info))
    module["k0"]  # LLVM generates code at the first look-up
    return module, library


def _compile(site: Site, rows: str) -> None:
    _compiled(site, rows)


def _time(site: Site, rows: str, index: int, repeats: int, check: bool) -> list[float]:
    module, library = _compiled(site, rows)
    return time_transform(site, module, f"k{index}", library[index].transform, repeats, check)


def time_transform(
    site: Site, module: Any, name: str, transform: Transform, repeats: int, check: bool
) -> list[float]:
    """Times by the device's own clock. With `check`, a wrong result is an error."""
    if check:
        source, expected = example(transform)
        tensors = [site.tensor(source), site.tensor(np.zeros_like(expected))]
    else:
        shapes = transform.src_shape, transform.dst_shape
        buffers = _buffers(site, transform.nbytes)
        tensors = [b._create_view(shape, transform.dtype) for b, shape in zip(buffers, shapes)]

    def means(runs: int, count: int, least_ms: int = 0) -> list[float]:
        timer = module.time_evaluator(name, site.device, runs, count, min_repeat_ms=least_ms)
        return [float(each) for each in timer(*tensors).results]

    if site.info.kind == "cuda":
        seconds = means(1, repeats, REPEAT_MS)
    else:
        seconds = _best_windows(means, repeats)
    if check and not np.array_equal(tensors[1].numpy(), expected):
        raise TunerError(f"the kernel for {transform} does not give numpy's result")
    return seconds


def _best_windows(means: Callable[[int, int], list[float]], repeats: int) -> list[float]:
    """Each repeat is the best of several short windows, which an interruption cannot all spoil."""
    (once,) = means(1, 1)
    if once > 4 * _REPEAT_SECONDS and repeats == 1:
        return [once]
    runs = math.ceil(WINDOW_SECONDS / max(once, 1e-8))
    windows = math.ceil(_REPEAT_SECONDS / max(once, WINDOW_SECONDS))
    return np.reshape(means(runs, repeats * windows), (repeats, windows)).min(axis=1).tolist()


def _buffers(site: Site, size: int) -> list[Any]:
    """A source and a result to use again: new pages take longer to map than a kernel to time."""
    kept = _kept_buffers.setdefault(site, [])
    if not kept or kept[0].shape[0] < size:
        kept.clear()  # first, as a board may not have room for both pairs
        kept += [site.tensor(np.ones(size, np.uint8)) for _ in range(2)]
    return kept
