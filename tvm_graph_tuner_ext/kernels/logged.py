"""TVM's templates for CUDA and ARM, whose configs come only from a user's log.

What holds with no TVM is here. Relay's backend asks TVM for the rest: which of them can run a
workload, which configs they have, and how they pack a weight.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from ..core.errors import TunerError
from ..graph.layouts import PLAIN
from ..graph.workloads import BYTES, MATRIX, Conv, Dense, Weighted, Workload
from .estimates import untuned_product
from .packing import Packing
from .provider import ArrayType, Provider
from .spec import Config, Cpu
from .templates import TEMPLATES

_NAME = re.compile(r"\w*(conv2d|dense)\w*\.(cuda|gpu|arm_cpu)")
_FLOATS = "float16", "float32", "float64"


class LoggedTemplate(Provider):
    """Its name tells its layout and its arithmetic, as in conv2d_nhwc_winograd_tensorcore.cuda."""

    is_template = True
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)

    def __init__(self, name: str) -> None:
        self.name = name
        self.rounds_more = "winograd" in name
        self.is_for_gpu = not name.endswith(".arm_cpu")
        self.layout = _layout_of(name)

    def rounds_to_float16(self, workload: Workload) -> bool:
        """In NHWC, tensor cores take a conv's operands as float16, whatever their type."""
        takes_float16 = "tensorcore" in self.name and self.layout == "NHWC"
        return takes_float16 and workload.dtypes[0] != "float16"

    def proposals(
        self, workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
    ) -> Iterable[Config]:
        return ()

    def fault(self, workload: Workload, config: Config) -> str | None:
        if not isinstance(workload, Dense if self.layout == MATRIX else Conv):
            return f"{self.name} is not made for this operator"
        if (config.in_layout, config.out_layout) != (self.layout, self.layout):
            return f"it reads and writes {self.layout}"
        # TVM offers these for integers too, and their results are then wrong.
        needs_floats = self.rounds_more or self.rounds_to_float16(workload)
        if needs_floats and workload.dtypes[0] not in _FLOATS:
            return f"{self.name} is not exact for {workload.number_types}"
        # ARM's tiles are larger than CUDA's, and one layer's error is then over the tolerance.
        if self.rounds_more and not self.is_for_gpu and workload.dtypes[0] == "float16":
            return f"{self.name} rounds too much in float16"
        return None

    def estimate(self, workload: Workload, config: Config, cpu: Cpu) -> float:
        return untuned_product(workload.flops, cpu).seconds(cpu.threads)

    def as_compiled(self, workload: Workload, config: Config) -> tuple[Workload, Config]:
        return in_one_type(workload), config

    def packing(self, workload: Weighted, config: Config) -> Packing:
        raise TunerError(f"only TVM 0.19 knows how {self.name} packs a weight")

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        raise TunerError(f"only TVM 0.19 knows what {self.name} takes")


@cache
def logged_template(name: str) -> LoggedTemplate | None:
    return LoggedTemplate(name) if name not in TEMPLATES and _NAME.fullmatch(name) else None


def in_one_type(w: Workload) -> Workload:
    """What these templates run in place of a layer on bytes: they know no zero point.

    For an int8 weight the data becomes int8, and is padded first. For any other, both are widened.
    """
    assert isinstance(w, Weighted)
    data, weight, result = w.dtypes
    if data not in BYTES or (data == weight and not w.has_zero_point):
        return w
    shared = "int16" if weight == "uint8" else weight
    w = replace(w, dtypes=(shared, shared, result), has_zero_point=False)
    return padded_first(w) if shared == "int8" else w


def padded_first(w: Workload) -> Workload:
    """The same layer on data that holds its padding."""
    if not isinstance(w, Conv):
        return w
    return replace(w, shape=(*w.shape[:2], *w.padded_plane), padding=(0, 0, 0, 0))


def _layout_of(name: str) -> str:
    if "dense" in name:
        return MATRIX
    if "NCHWc" in name:
        return "NCHW4c"
    return next((order for order in ("NHWC", "HWCN", "HWNC") if order in name.upper()), PLAIN)
