"""The cost model of layout transforms, and its file, model.json."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ..backends.toolchain import TargetInfo, installed_ir
from ..core import arguments
from ..core.errors import TunerError, warn
from ..core.files import MALFORMED, PathLike, corrupt, read_typed, write_document
from ..core.hardware import Machine, this_machine
from ..graph.layouts import Transform, block_of, transform_list
from ..kernels.transforms.trials import ScheduledTransform
from ..measure.samples import Samples, is_duration, label
from . import features, gpu_features
from .regression import Hardware, HeldOutError, Predictions, Regression, cross_validate
from .stock_records import read_records
from .trees import Trees

FILE_NAME = "model.json"
FORMAT_VERSION = 2  # version 1 held xgboost's own JSON
_MARGIN = 2  # how far past the sizes and blocks that it has seen the model is still trusted


class _Document(msgspec.Struct):
    checksum: str
    fit: dict[str, Any]  # a _Fit, which is checksummed as it was written
    version: int
    features: int | str = 1  # the version of those that it was fitted on


class _Fit(msgspec.Struct):
    timings: str  # a digest of those fitted
    error: dict[str, float] | None
    rates: tuple[float, ...]
    trees: str | None


class CostModel:
    """Predicts the seconds that a transform takes. Make one with `fit` or `load`."""

    def __init__(self, samples: Samples, regression: Regression | None = None) -> None:
        arguments.instance("samples", samples, Samples, "Samples, or call CostModel.fit or .load")
        arguments.instance("regression", regression, Regression | None, "a Regression or None")
        self.samples = samples
        self.setup = samples.setup
        self._timings = samples.timings()
        if not self._timings:
            raise TunerError("there are no timings to fit; measure for longer")
        self.regression = regression or Regression.fit(self._timings, _hardware(samples))

    @classmethod
    def fit(cls, data: Any, seconds: Iterable[float] | None = None) -> "CostModel":
        """Fit transforms with their `seconds`, or the stock tuner's layout_transform records."""
        if seconds is None:
            return cls(read_records(data))
        transforms = transform_list(data, "data")
        samples = Samples()
        seconds = arguments.items("seconds", seconds, "a list with the time of each transform")
        if len(transforms) != len(seconds):
            raise TunerError(
                f"data has {len(transforms)} transforms but seconds has {len(seconds)}"
            )
        for transform, value in zip(transforms, seconds):
            if transform.src != transform.dst:
                if not is_duration(value) or not value:
                    raise arguments.wrong(f"seconds for {transform}", value, "a positive number")
                samples.add(ScheduledTransform(transform), [value])
        return cls(samples)

    def predict(self, transforms: Iterable[Transform], *, quiet: bool = False) -> list[float]:
        """Seconds for each transform. Unless `quiet`, warns of any that are `out_of_range`."""
        transforms = transform_list(transforms)
        flags = [] if arguments.flag("quiet", quiet) else self.out_of_range(transforms)
        if any(flags):
            warn(
                f"{sum(flags)} of {len(flags)} transforms, such as {transforms[flags.index(True)]},"
                " are unlike any that the cost model has seen; measure them, or profile for longer"
            )
        return self.regression.predict(transforms)

    def out_of_range(self, transforms: Iterable[Transform]) -> list[bool]:
        """Whether each transform's size, block, dtype or kinds of layout are new to the model."""
        sizes = [t.nbytes for t in self._timings]
        low = min(sizes) / _MARGIN
        high = max(sizes) * _MARGIN
        widest = max(map(_block, self._timings)) * _MARGIN
        dtypes = {t.dtype for t in self._timings}
        kinds = set(map(_kinds, self._timings))

        def familiar(t: Transform) -> bool:
            known = t.dtype in dtypes and _kinds(t) in kinds
            return known and low <= t.nbytes <= high and _block(t) <= widest

        return [t.src != t.dst and not familiar(t) for t in transform_list(transforms)]

    @cached_property
    def held_out(self) -> dict[Transform, Predictions]:
        """For each sample, what a fit that had not seen its shape predicts."""
        return cross_validate(self._timings, _hardware(self.samples))

    @cached_property
    def error(self) -> HeldOutError | None:
        """The model's error on shapes held out from it; None if it knows only one shape."""
        return HeldOutError.of(self.held_out, self._timings) if self.held_out else None

    def under(self, ir: str | None) -> "CostModel":
        """The model of the kernels that "relay" or "relax" runs. Only a GPU's profile has both."""
        if ir is not None:
            arguments.one_of("ir", ir, ("relay", "relax"))
        return (ir == "relay" and self._of_relay) or self

    @cached_property
    def _of_relay(self) -> "CostModel | None":
        samples = self.samples.of_relay()
        return CostModel(samples) if samples else None

    def check(self, info: TargetInfo, threads: int, *, board: Machine | None = None) -> bool:
        """Whether the model suits this target and thread count. If not, warns, naming both."""
        arguments.instance("info", info, TargetInfo, "what load_toolchain().target() returns")
        arguments.instance("board", board, Machine | None, "a Machine, or None for this one")
        threads = arguments.count("threads", threads)
        setup = self.under(installed_ir()).setup
        if setup is None or setup.suits(info, threads, installed_ir(), board):
            return True
        machine = board or (this_machine() if info.native else None)
        here = label(machine, info, threads, installed_ir())
        warn(
            f"the cost model was measured on [{self.setup}] but is used for [{here}]; "
            "run `tvm-graph-tuner profile` for one that matches"
        )
        return False

    def save(self, folder: PathLike) -> None:
        """Write samples.json and model.json."""
        self.samples.save(folder := arguments.path("folder", folder))
        trees = self.regression.trees
        fit = _Fit(
            timings=_timings_digest(self.samples),
            error=self.error._asdict() if self.error else None,
            rates=self.regression.rates,
            trees=trees.to_text() if trees else None,
        )
        written = msgspec.to_builtins(fit)
        document = _Document(
            _digest(written), written, FORMAT_VERSION, _features_version(self.samples)
        )
        write_document(folder / FILE_NAME, "cost-model", FORMAT_VERSION, document)

    @classmethod
    def load(cls, folder: PathLike) -> "CostModel":
        """Open a profile. With no fit of its samples on today's features, they are fitted now."""
        if not arguments.path("folder", folder).is_dir():
            raise TunerError(f"{folder} is not a folder; give the one that `profile -o` wrote")
        samples = Samples.load(folder)
        path = Path(folder) / FILE_NAME
        if not path.exists():
            return cls(samples)
        document = read_typed(path, "cost-model", FORMAT_VERSION, _Document)
        if (document.version, document.features) != (FORMAT_VERSION, _features_version(samples)):
            return cls(samples)
        try:
            if _digest(document.fit) != document.checksum:
                raise ValueError("its checksum is wrong")
            fit = msgspec.convert(document.fit, _Fit)
            trees = Trees.from_text(fit.trees) if fit.trees else None
            error = HeldOutError(**fit.error) if fit.error else None
        except (*MALFORMED, TypeError) as fault:
            raise corrupt(path, "profile", fault) from fault
        if fit.timings != _timings_digest(samples):
            return cls(samples)
        model = cls(samples, Regression(fit.rates, trees, _hardware(samples)))
        model.error = error
        return model

    def __repr__(self) -> str:
        return (
            f"<CostModel of {len(self._timings)} transforms on {self.setup or 'unknown hardware'}>"
        )


def _hardware(samples: Samples) -> Hardware:
    return gpu_features.Gpu.of(samples) or features.Platform.of(samples.setup)


def _features_version(samples: Samples) -> int | str:
    return gpu_features.VERSION if gpu_features.Gpu.of(samples) else features.VERSION


def _block(transform: Transform) -> int:
    return max(block_of(transform.src) or 1, block_of(transform.dst) or 1)


def _kinds(transform: Transform) -> tuple[str, str]:
    """The two layouts without their blocks' sizes."""
    return transform.src[:4] + transform.src[-1], transform.dst[:4] + transform.dst[-1]


def _timings_digest(samples: Samples) -> str:
    return _digest(sorted((str(t), seconds) for t, seconds in samples.timings().items()))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
