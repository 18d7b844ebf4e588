"""The benchmarking job: filling a profile on a device."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from ..backends.toolchain import setup_of
from ..core.samples import DEFAULT, ScheduledTransform
from ..devices.device import Device
from ..devices.jobs import BuildFailed, Job
from ..devices.sampling import profile_kernels
from ..devices.timing import REPEAT_MS, transform_jobs
from ..devices.worker import TrialFailed
from .draft import ProfileDraft

_BATCH = 12  # kernels in one library, which halves the time to compile each
_TURNS = 4
_METHOD = f"best of {_TURNS} separate means over {REPEAT_MS} ms or more of runs, caches warm"

Library = Sequence[ScheduledTransform]


def fill_profile(
    draft: ProfileDraft, device: Device, wanted: Iterator[ScheduledTransform] | None = None
) -> None:
    """Measure the `wanted` kernels, by default the usual sample, for the draft and the store.

    A neighbour on a shared core slows a kernel by half for a second or so. So a library is timed
    in several turns, not several times in a row.
    """
    device.start()
    setup = setup_of(device.machine, device.info, device.threads, _METHOD + device.reached)
    draft.begin(setup, wanted or profile_kernels(device.info))
    turns: deque[list[Job]] = deque(maxlen=_TURNS - 1)
    while True:
        libraries = [list(islice(iter(draft.take, None), _BATCH)) for _ in range(device.width)]
        if not any(libraries) and not any(turns):
            return
        sound = _check(draft, device, libraries)
        for job, result, _ in device.run(list(chain(*turns))):
            _record(draft, device, job.subject, result)
        turns.append(sound)


def _check(draft: ProfileDraft, device: Device, libraries: Sequence[Library]) -> list[Job]:
    """Give each kernel its first turn. Returns the jobs that time the sound ones again."""
    first = [job for library in libraries for job in transform_jobs(library, 1)]
    again = {j.subject: j for library in libraries for j in transform_jobs(library, 1, check=False)}
    alone = {library[0] for library in libraries if len(library) == 1}
    sound, suspects = [], []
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
