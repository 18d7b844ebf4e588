"""The benchmarking job: filling a profile on a device."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from ..kernels.transforms.trials import DEFAULT, ScheduledTransform
from ..measure.device import Device
from ..measure.jobs import BuildFailed, Job
from ..measure.samples import setup_of
from ..measure.sampling import profile_kernels
from ..measure.timing import LIBRARIES_KEPT, WINDOW_SECONDS, transform_jobs
from ..measure.worker import TrialFailed
from .draft import ProfileDraft

_BATCH = 24  # kernels in one library, which halves the time to compile each
_LEAST_ROUNDS = 6
_USUAL_ROUNDS = 11
_MOST_ROUNDS = 20
_AGREEMENT = 1.02  # of a kernel's second to fourth best rounds, at which it needs no more
_METHOD = (
    f"best of {_LEAST_ROUNDS} to {_MOST_ROUNDS} turns spread over the job, each the best of its "
    f"means over {WINDOW_SECONDS * 1e6:.0f} us or more of runs, caches warm"
)
_RELEASED_METHOD = "best of 4 separate means over 2 ms or more of runs, caches warm"

Library = Sequence[ScheduledTransform]


def fill_profile(
    draft: ProfileDraft, device: Device, wanted: Iterator[ScheduledTransform] | None = None
) -> None:
    """Measure the `wanted` kernels, by default the usual sample, for the draft and the store.

    A neighbour on a shared core slows a kernel by half for seconds at a time, and a host moves
    threads nearer and further apart. So many kernels are compiled first, and then all are timed
    in several sweeps.
    """
    device.start()
    setup = setup_of(device.machine, device.info, device.threads, _METHOD + device.reached)
    if draft.samples.setup == replace(setup, method=_RELEASED_METHOD + device.reached):
        draft.samples.setup = setup  # its kernels are short of rounds, so they are timed again
    draft.begin(setup, wanted or profile_kernels(device.info, ir=setup.ir), _LEAST_ROUNDS)
    repeats = draft.samples.repeats
    left = draft.seconds_left
    while jobs := _gather(draft, device):
        while jobs := [job for job in jobs if _is_due(repeats[job.subject], draft.seconds_left)]:
            jobs = _time(draft, device, jobs)
        took = left - draft.seconds_left
        left = draft.seconds_left
        if left < took / 4:  # more kernels would have all their rounds in one state of the host
            return


def _is_due(repeats: list[float], seconds_left: float) -> bool:
    if len(repeats) < _LEAST_ROUNDS:
        return True
    best = sorted(repeats)
    return seconds_left > 0 and len(repeats) < _MOST_ROUNDS and best[3] > _AGREEMENT * best[1]


def _gather(draft: ProfileDraft, device: Device) -> list[Job]:
    """Give new kernels two rounds, while there is time for their others and room for their code."""
    lanes: dict[int, list[Job]] = defaultdict(list)  # by worker, as changing workers takes time
    reserve = 0.0
    count = 0
    while count + device.width <= LIBRARIES_KEPT or not lanes:
        kernels = iter(partial(draft.take, reserve), None)
        libraries = [list(islice(kernels, _BATCH)) for _ in range(device.width)]
        if not any(libraries):
            break
        sound = _check(draft, device, libraries)
        started = time.monotonic()
        lane = {kernel: index for index, library in enumerate(libraries) for kernel in library}
        for job in _time(draft, device, sound):
            lanes[lane[job.subject]].append(job)
        reserve += (_USUAL_ROUNDS - 2) * (time.monotonic() - started)
        count += len(libraries)
    return list(chain(*lanes.values()))


def _time(draft: ProfileDraft, device: Device, jobs: Sequence[Job]) -> list[Job]:
    """Give each a round. Returns those that did not fail."""
    return [
        job for job, result, _ in device.run(jobs) if _record(draft, device, job.subject, result)
    ]


def _check(draft: ProfileDraft, device: Device, libraries: Sequence[Library]) -> list[Job]:
    """Give each kernel its first round. Returns the jobs that time the sound ones again."""
    first = [job for library in libraries for job in transform_jobs(library, 1)]
    again = {j.subject: j for library in libraries for j in transform_jobs(library, 1, check=False)}
    alone = {library[0] for library in libraries if len(library) == 1}
    sound = []
    suspects = []
    for job, result, _ in device.run(first):
        if isinstance(result, BuildFailed) and job.subject not in alone:
            suspects.append([job.subject])  # another kernel of its library may be at fault
        elif _record(draft, device, job.subject, result):
            sound.append(again[job.subject])
    return sound + (_check(draft, device, suspects) if suspects else [])


def _record(
    draft: ProfileDraft,
    device: Device,
    kernel: ScheduledTransform,
    result: list[float] | TrialFailed,
) -> bool:
    if isinstance(result, TrialFailed):
        draft.fail(kernel, str(result))
        return False
    transform, schedule = kernel
    if schedule == DEFAULT and transform.src != transform.dst:
        device.store.add_transform(transform, min(result))
    draft.record(kernel, result)
    return True
