"""The price of a transform on a GPU that has no profile. No CPU's profile says anything of it."""

from collections.abc import Iterable

from ..graph.layouts import Transform

_BYTES_PER_SECOND = 250e9  # read and written together: about what a mid-range card's memory gives
_LAUNCH_SECONDS = 4e-6


class StatedBandwidth:
    """A transform is one launch, and reads and writes each byte once."""

    def predict(self, transforms: Iterable[Transform]) -> list[float]:
        return [
            _LAUNCH_SECONDS + 2 * t.nbytes / _BYTES_PER_SECOND if t.src != t.dst else 0.0
            for t in transforms
        ]

    def __str__(self) -> str:
        return (
            f"a stated bandwidth of {_BYTES_PER_SECOND / 1e9:g} GB/s and "
            f"{_LAUNCH_SECONDS * 1e6:g} microseconds for each launch"
        )
