"""What the profile of a GPU measures."""

from collections.abc import Iterable, Iterator
from itertools import chain

from ..graph.layouts import PLAIN, Transform
from ..kernels.transforms.cuda_grid import LARGE, is_tiled
from ..kernels.transforms.trials import COLD, LAUNCHED, MEMCPY, PLAIN_SCHEDULE, ScheduledTransform

# A copy of one number times a launch, and one too large for any cache the memory.
_EMPTY = Transform((1, 1, 1, 1), PLAIN, PLAIN)
_COPY = Transform((1, 64, 1024, 512), PLAIN, PLAIN)
_TRANSPOSE = Transform(_COPY.shape, PLAIN, "NHWC")
_MIDDLING = Transform((1, 64, 48, 48), PLAIN, "NHWC")  # fits L2, so any profile has each figure


def gpu_kernels(
    transforms: Iterable[Transform], bundled: bool, ir: str
) -> Iterator[ScheduledTransform]:
    """Only a bundle's runner can empty L2, or leave the host's launches out of a timing.

    Relax times each transform both ways, so that one profile serves both TVMs.
    """
    yield ScheduledTransform(_EMPTY)
    if bundled:
        references = (_EMPTY, LAUNCHED), (_COPY, MEMCPY), (_TRANSPOSE, COLD)
        yield from map(ScheduledTransform._make, references)
    else:
        yield from map(ScheduledTransform, (_COPY, _TRANSPOSE))
    for index, transform in enumerate(chain([_MIDDLING], transforms)):
        yield ScheduledTransform(transform)
        if ir == "relax":
            yield ScheduledTransform(transform, PLAIN_SCHEDULE)
        if bundled and (index % 4 == 0 or (is_tiled(transform) and transform.nbytes >= LARGE)):
            yield ScheduledTransform(transform, COLD)
