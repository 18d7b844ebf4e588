"""How a weight lies in memory for a kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ..graph.layouts import Shape


class Packing(ABC):
    """A value that says nothing of the tile or the threads.

    Kernels whose packings are equal read the same array, so a library holds it once.
    """

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> str: ...

    @abstractmethod
    def pack(self, weight: np.ndarray) -> np.ndarray:
        """The elements of the packed array, from a weight of its workload's `weight_shape`."""


@dataclass(frozen=True)
class Blocks(Packing):
    """The weight with some of its axes split, and all of them then put in another order."""

    split: Shape
    order: Shape
    number_type: str

    @property
    def shape(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    @property
    def dtype(self) -> str:
        return self.number_type

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return weight.reshape(self.split).transpose(self.order)
