"""The benchmarking job on this machine, and what its three ways share."""

from collections.abc import Iterator

from ..cost.samples import PLAIN_SCHEDULE, Setup, Trial
from ..hardware import Machine, this_machine
from ..planning.layouts import PLAIN, Transform
from ..toolchain import TargetInfo, load_toolchain
from .journal import Journal
from .sampling import sample_transforms
from .timing import METHOD, describe_gpu
from .transforms import time_here
from .worker import TrialFailed, Worker

# On a GPU, a copy of one number times a launch, and one too large for any cache the memory.
LAUNCH = Trial(Transform((1, 1, 1, 1), PLAIN, PLAIN))
COPY = Trial(Transform((1, 64, 1024, 512), PLAIN, PLAIN))


def trials(info: TargetInfo) -> Iterator[Trial]:
    if info.kind == "cuda":
        yield from (LAUNCH, COPY)
    for index, transform in enumerate(sample_transforms()):
        yield Trial(transform)
        if info.kind == "cuda" and index % 4 == 0:
            yield Trial(transform, PLAIN_SCHEDULE)


def setup_of(device: Machine, info: TargetInfo, threads: int, method: str = METHOD) -> Setup:
    toolchain = load_toolchain()
    versions = toolchain.name, toolchain.version, toolchain.transform_version
    return Setup(device, str(info), info.lanes, threads, *versions, method)


def profile_here(journal: Journal, info: TargetInfo, threads: int) -> None:
    on_gpu = info.kind == "cuda"
    device = describe_gpu(load_toolchain().device(info)) if on_gpu else this_machine()
    with Worker(threads) as worker:
        worker.start()
        journal.begin(setup_of(device, info, threads), trials(info))
        while trial := journal.take():
            try:
                repeats = time_here(worker, trial.transform, info, trial.is_plain)
            except TrialFailed as error:
                journal.fail(trial, str(error))
            else:
                journal.record(trial, repeats)
