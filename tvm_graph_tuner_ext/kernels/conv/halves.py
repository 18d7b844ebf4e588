"""The direct conv and dense, on weights that stay in float16."""

from ...graph.workloads import Conv, Storage, Weighted
from ..emit.tensors import as_image
from ..packing import Packing
from ..spec import Config, Cpu
from .direct import Direct
from .direct_geometry import DirectGeometry
from .panels import HalfPanels


class Halves(Direct):
    name = "direct_float16"
    versions = dict(sse=(2, 3), avx2=(2, 3), avx512=(2, 3), neon=(2, 3))
    keeps_narrow = True

    def runs_on(self, cpu: Cpu) -> bool:
        return cpu.widens_halves

    def shape_refusal(self, w: Conv) -> str | None:
        return None if w.storage == Storage(16) else "takes only weights of float16"

    def config_refusal(self, w: Conv, config: Config) -> str | None:
        return "needs vectors" if config["lanes"] == 1 else super().config_refusal(w, config)

    def packing(self, workload: Weighted, config: Config) -> Packing:
        return HalfPanels(DirectGeometry(as_image(workload), config).packing)
