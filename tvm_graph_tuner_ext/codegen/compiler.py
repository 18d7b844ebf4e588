"""What code generation needs from a TVM. Each backend provides it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ..core.files import PathLike
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..kernels.spec import Kernel


class Compiler(Protocol):
    version: str  # of TVM

    def build(self, graph: Graph, info: TargetInfo) -> Any:
        """Compile a lowered graph, adding no transform and removing none."""

    def export(
        self, built: Any, path: PathLike, info: TargetInfo, objects: Sequence[Path] = ()
    ) -> None:
        """`objects` hold the kernels that the graph named by a `symbol`."""

    def write_kernels(
        self,
        kernels: Sequence[Kernel],
        symbol: str,
        info: TargetInfo,
        path: Path,
        parts: Sequence[str],
    ) -> None:
        """An object file with a function of that name, which trusts its arguments.

        With `parts` it only calls those, one for each kernel.
        """
