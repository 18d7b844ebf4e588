"""How long a kernel will take: its family's estimate, corrected by trees learned from trials."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ..core.configs import Config, Cpu
from ..core.files import read_document, write_document
from ..core.workloads import Workload
from ..kernels import space
from ..kernels.families import FAMILIES
from ..kernels.tensors import as_image, channel_block
from .trees import Trees

VERSION = 1  # goes up with any change to the features, or to the estimates that they correct
SHIPPED = Path(__file__).with_name("rankings")
Timings = Mapping[tuple[Workload, Config, Cpu], float]

_KINDS = "direct", "winograd", "window", "wide", "matmul", "attention"
_KNOBS = "vectors", "pixels", "unroll", "chunks", "splits", "gather", "rows", "columns", "group"
_FEWEST, _MOST = 200, 3000  # of a user's own timings, to learn from
# A timing on a shared host can be far off, so errors are not squared.
_GROWTH = dict(objective="reg:absoluteerror", max_depth=6, eta=0.08)
_GROWTH |= dict(subsample=0.8, colsample_bytree=0.7, min_child_weight=3)


def _features(workload: Workload, config: Config, cpu: Cpu) -> list[float]:
    """None tells a model by name, and sizes count against the cache."""
    w, knobs, dot = as_image(workload), dict(config.knobs), FAMILIES[config.kernel].dot
    seconds, out, kind = (
        space.estimate(workload, config, cpu),
        w.out_shape,
        config.kernel.split("_")[0],
    )
    values = {name: knobs.get(name, 0) for name in (*_KNOBS, "block")}
    inputs, weights = math.prod(w.shape), math.prod(w.weight_shape) if w.has_weight else 0
    pixels, chunks = math.prod(out[2:]), knobs.get("chunks", 1)
    tile = [values[name] or 1 for name in ("rows", "columns")]
    tiles = math.prod(-(-size // step) for size, step in zip(out[2:], tile))
    growth = math.prod((step + taps - 1) / step for step, taps in zip(tile, w.window) if step > 1)
    return [
        *(kind == name for name in _KINDS),
        dot.count if dot else 1,
        *values.values(),
        values["vectors"] * values["pixels"],
        channel_block(config.in_layout, w.shape[1]) / cpu.lanes,
        channel_block(config.out_layout, w.channels) / cpu.lanes,
        *(w.shape[1], w.channels, pixels, math.prod(w.window), math.prod(w.strides), w.groups),
        w.channels / cpu.lanes % (values["vectors"] or 1),
        tiles / chunks / (values["pixels"] or 1),
        growth * weights / cpu.cache,
        growth * inputs / chunks / cpu.cache,
        (inputs + math.prod(out)) / cpu.cache,
        seconds,
        workload.flops / seconds / cpu.lanes / cpu.threads / 1e9,
        cpu.threads,
    ]


class Ranking:
    """Each of `stages` corrects the logarithm of what those before it give."""

    def __init__(self, stages: Sequence[Trees] = ()) -> None:
        self._stages, self._known = stages, dict[tuple[Workload, Config, Cpu], float]()

    @property
    def stages(self) -> Sequence[Trees]:
        return self._stages

    def seconds(self, workload: Workload, configs: Sequence[Config], cpu: Cpu) -> list[float]:
        return self._predict([(workload, config, cpu) for config in configs])

    def _predict(self, keys: Sequence[tuple[Workload, Config, Cpu]]) -> list[float]:
        if new := [key for key in keys if key not in self._known]:
            columns = np.array([_features(*key) for key in new] if self.stages else [], "float32")
            factors = np.exp(sum((t.predict(columns) for t in self.stages), np.zeros(len(new))))
            self._known.update((k, space.estimate(*k) * float(f)) for k, f in zip(new, factors))
        return [self._known[key] for key in keys]

    def fitted(self, timings: Timings, rounds: int) -> "Ranking":
        """This one, with a stage that is learned from what it gets wrong."""
        errors = np.log(np.divide(list(timings.values()), self._predict(list(timings))))
        columns = np.array([_features(*key) for key in timings], "float32")
        return Ranking([*self.stages, Trees.grow(columns, errors, rounds, _GROWTH)])

    def save(self, path: Path, measured_on: str) -> None:
        body = {"measured_on": measured_on, "stages": [trees.to_text() for trees in self.stages]}
        write_document(path, "ranking", VERSION, body)


@cache
def shipped(instructions: str) -> Ranking:
    """For an instruction set that nobody has measured, it is the estimates alone."""
    if not (path := SHIPPED / f"{instructions}.json").exists():
        return Ranking()
    return Ranking(list(map(Trees.from_text, read_document(path, "ranking", VERSION)["stages"])))


class Refined(Ranking):
    """A shipped ranking, fitted to a device's own timings when it is first asked."""

    def __init__(self, base: Ranking, timings: Timings) -> None:
        super().__init__()
        self._base, self._timings = base, timings

    @cached_property
    def stages(self) -> Sequence[Trees]:
        if len(self._timings) < _FEWEST:
            return self._base.stages
        # In steps of a half more, so that a few new timings do not change every default kernel.
        count = int(_FEWEST * 1.5 ** int(math.log(len(self._timings) / _FEWEST, 1.5)))
        return self._base.fitted(dict([*self._timings.items()][:count][-_MOST:]), rounds=30).stages
