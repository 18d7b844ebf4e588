"""The cost model of layout transforms, and its file, model.json."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backends.toolchain import TargetInfo, installed_ir
from ..core.errors import TunerError, warn
from ..core.files import PathLike, read_document, write_document
from ..core.hardware import this_machine
from ..core.layouts import Transform, block_of, transform_list
from ..core.samples import Samples, Trial, corrupt, label
from .regression import HeldOutError, Predictions, Regression, cross_validate, read_trees
from .stock_records import read_records

FILE_NAME = "model.json"
FORMAT_VERSION = 1
_MARGIN = 2  # how far past the sizes and blocks that it has seen the model is still trusted


class CostModel:
    """Predicts the seconds that a transform takes. Make one with `fit` or `load`."""

    def __init__(self, samples: Samples, regression: Regression | None = None) -> None:
        self.samples, self.setup = samples, samples.setup
        self._timings = samples.timings()
        if not self._timings:
            raise TunerError("there are no timings to fit; measure for longer")
        self._regression = regression or Regression.fit(self._timings, _caches(samples))

    @classmethod
    def fit(cls, data: Any, seconds: Iterable[float] | None = None) -> "CostModel":
        """Fit transforms with their `seconds`, or the stock tuner's layout_transform records."""
        if seconds is None:
            return cls(read_records(data))
        transforms, seconds, samples = transform_list(data), list(seconds), Samples()
        if len(transforms) != len(seconds):
            raise TunerError(f"got {len(transforms)} transforms but {len(seconds)} times")
        for transform, value in zip(transforms, seconds):
            if transform.src != transform.dst:
                samples.add(Trial(transform), [value])
        return cls(samples)

    def predict(self, transforms: Iterable[Transform], *, quiet: bool = False) -> list[float]:
        """Seconds for each transform. Unless `quiet`, warns of any that are `out_of_range`."""
        transforms = transform_list(transforms)
        flags = [] if quiet else self.out_of_range(transforms)
        if any(flags):
            warn(
                f"{sum(flags)} of {len(flags)} transforms, such as {transforms[flags.index(True)]},"
                " are unlike any that the cost model has seen; measure them, or profile for longer"
            )
        return self._regression.predict(transforms)

    def out_of_range(self, transforms: Iterable[Transform]) -> list[bool]:
        """For each, whether its size, block, dtype or kinds of layout are new to the model."""
        sizes = [t.nbytes for t in self._timings]
        low, high = min(sizes) / _MARGIN, max(sizes) * _MARGIN
        widest = max(map(_block, self._timings)) * _MARGIN
        dtypes, kinds = {t.dtype for t in self._timings}, set(map(_kinds, self._timings))

        def familiar(t: Transform) -> bool:
            known = t.dtype in dtypes and _kinds(t) in kinds
            return known and low <= t.nbytes <= high and _block(t) <= widest

        return [t.src != t.dst and not familiar(t) for t in transform_list(transforms)]

    @cached_property
    def held_out(self) -> dict[Transform, Predictions]:
        """For each sample, what a fit that had not seen its shape predicts."""
        return cross_validate(self._timings, _caches(self.samples))

    @cached_property
    def error(self) -> HeldOutError | None:
        """The model's error on shapes held out from it; None if it knows only one shape."""
        return HeldOutError.of(self.held_out, self._timings) if self.held_out else None

    def check(self, info: TargetInfo, threads: int) -> bool:
        """Whether the model suits this target and thread count. If not, warns, naming both."""
        if self.setup is None or self.setup.suits(info, threads, installed_ir()):
            return True
        here = label(this_machine() if info.native else None, info, threads, installed_ir())
        warn(
            f"the cost model was measured on [{self.setup}] but is used for [{here}]; "
            "run `tvm-graph-tuner profile` for one that matches"
        )
        return False

    def save(self, folder: PathLike) -> None:
        """Write samples.json and model.json."""
        self.samples.save(folder)
        trees = self._regression.trees
        fit = {
            "timings": _timings_digest(self.samples),
            "error": self.error and self.error._asdict(),
            "rates": self._regression.rates,
            "trees": trees and trees.save_raw("json").decode(),
        }
        body = {"checksum": _digest(fit), "fit": fit}
        write_document(Path(folder) / FILE_NAME, "cost-model", FORMAT_VERSION, body)

    @classmethod
    def load(cls, folder: PathLike) -> "CostModel":
        """Open a profile. If it has no fit of its present samples, they are fitted now."""
        if not Path(folder).is_dir():
            raise TunerError(f"{folder} is not a folder; give the one that `profile -o` wrote")
        samples, path = Samples.load(folder), Path(folder) / FILE_NAME
        if not path.exists():
            return cls(samples)
        document = read_document(path, "cost-model", FORMAT_VERSION)
        try:
            fit = document["fit"]
            if _digest(fit) != document["checksum"]:  # xgboost may crash on damaged trees
                raise ValueError("its checksum is wrong")
            if fit["timings"] != _timings_digest(samples):
                return cls(samples)
            trees = fit["trees"] and read_trees(fit["trees"])
            model = cls(samples, Regression(tuple(fit["rates"]), trees, _caches(samples)))
            model.error = fit["error"] and HeldOutError(**fit["error"])
        except (KeyError, TypeError, ValueError) as error:
            raise corrupt(path, error) from error
        return model

    def __repr__(self) -> str:
        return (
            f"<CostModel of {len(self._timings)} transforms on {self.setup or 'unknown hardware'}>"
        )

    def _repr_html_(self) -> str:
        from ..report import page_of

        return page_of(self, whole_page=False)


def _caches(samples: Samples) -> tuple[int, ...]:
    return samples.setup.device.caches if samples.setup else ()


def _block(transform: Transform) -> int:
    return max(block_of(transform.src) or 1, block_of(transform.dst) or 1)


def _kinds(transform: Transform) -> tuple[str, str]:
    """The two layouts without their blocks' sizes."""
    return transform.src[:4] + transform.src[-1], transform.dst[:4] + transform.dst[-1]


def _timings_digest(samples: Samples) -> str:
    return _digest(sorted((str(t), seconds) for t, seconds in samples.timings().items()))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
