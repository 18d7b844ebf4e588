"""What the profile of a GPU measures."""

from collections.abc import Iterable, Iterator

from ..core.layouts import PLAIN, Transform
from ..core.samples import PLAIN_SCHEDULE, ScheduledTransform

# Ranges of bytes. Up to a megabyte, a transform takes as long as its launch.
GPU_SIZES = {(2**10, 2**20): 0.25, (2**20, 2**24): 0.5, (2**24, 2**27): 0.25}

# A copy of one number times a launch, and one too large for any cache the memory.
_LAUNCH = Transform((1, 1, 1, 1), PLAIN, PLAIN)
_COPY = Transform((1, 64, 1024, 512), PLAIN, PLAIN)


def gpu_kernels(transforms: Iterable[Transform]) -> Iterator[ScheduledTransform]:
    yield from map(ScheduledTransform, (_LAUNCH, _COPY))
    for index, transform in enumerate(transforms):
        yield ScheduledTransform(transform)
        if index % 4 == 0:
            yield ScheduledTransform(transform, PLAIN_SCHEDULE)
