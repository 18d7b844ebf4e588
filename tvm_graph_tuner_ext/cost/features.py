"""What explains a transform's time on a CPU: the work of the schedule that its TVM gives it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.layouts import Transform
from ..measure.samples import Setup
from .caches import Caches
from .relax_work import relax_work
from .relay_work import relay_work
from .work import TransformWork

VERSION = 2  # raise it with any change to an amount or a column; older fits are then redone


class Platform(NamedTuple):
    """The defaults are for timings that came with no word of their origin."""

    caches: Caches = Caches()
    lanes: int = 8
    threads: int = 1
    ir: str | None = None

    @staticmethod
    def of(setup: Setup | None) -> "Platform":
        if setup is None:
            return Platform()
        return Platform(Caches.of(setup.device.caches), setup.lanes, setup.threads or 1, setup.ir)

    def explain(self, transforms: Sequence[Transform]) -> TransformWork:
        works = []
        if self.ir != "relax":
            works.append(relay_work(transforms, self.caches, self.threads))
        if self.ir != "relay":
            works.append(relax_work(transforms, self.caches, self.threads, self.lanes))
        return TransformWork(*map(np.hstack, zip(*works)))
