"""The interface of whatever offers kernels: a family of ours, or a template of TVM's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from ..graph.layouts import Shape
from ..graph.workloads import Weighted, Workload
from .emit.dots import Dot
from .packing import Packing
from .spec import Config, Cpu

ArrayType = tuple[Shape, str]
Versions = Mapping[str, int | tuple[int, ...]]


class Provider(ABC):
    """It proposes configs, refuses those that are wrong, prices them, and says what they take.

    A backend's `write_kernels` compiles them. Every workload that it gets has passed its own check.
    """

    name: str  # in plans and stores, so it never changes
    # By instruction set. One goes up whenever a config's code or packed weight changes there,
    # which voids those stored timings. Where no config has become slower, a tuple lists the earlier
    # versions first, and their timings stay in use.
    versions: Versions
    # TVM writes a template's code. It is timed without its epilogue, which TVM fuses by itself,
    # and its timings go into autotvm logs.
    is_template = False
    rounds_more = False  # whether its results are less exact than plain sums
    keeps_narrow = False  # whether it takes only narrow weights, and widens them in registers
    dot: Dot | None = None  # the instruction that it multiplies with, unless that is float32's

    def runs_on(self, cpu: Cpu) -> bool:
        dot = self.dot
        return not dot or dot.anywhere or (dot.comes_with or dot.name) in cpu.dots

    @abstractmethod
    def proposals(
        self, workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
    ) -> Iterable[Config]:
        """Valid configs that are worth timing between these layouts."""

    @abstractmethod
    def fault(self, workload: Workload, config: Config) -> str | None:
        """Why the config cannot run the workload, if it cannot."""

    @abstractmethod
    def estimate(self, workload: Workload, config: Config, cpu: Cpu) -> float:
        """Predicted seconds. They rank configs, and measure nothing."""

    @abstractmethod
    def packing(self, workload: Weighted, config: Config) -> Packing: ...

    @abstractmethod
    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        """The shape and number type of each argument before the epilogue's."""

    def usual_operands(self, workload: Workload, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """The operands to time it on, by position, where their values change the time."""
        return {}

    def as_compiled(self, workload: Workload, config: Config) -> tuple[Workload, Config]:
        """What the compiled function computes, which may be a padded form of the workload."""
        return workload, config
