"""What explains transforms' times, in the form that the regression takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALONE, CORE, MEMORY = range(3)  # the core's work and the memory's overlap; the rest does not


class TransformWork(NamedTuple):
    """A row for each transform."""

    amounts: np.ndarray  # each takes time in proportion; the first two are the call and the bytes
    units: np.ndarray  # for each amount, which of ALONE, CORE and MEMORY does it
    columns: np.ndarray  # for the trees

    @staticmethod
    def of(
        alone: Sequence[np.ndarray],
        core: Sequence[np.ndarray],
        memory: Sequence[np.ndarray],
        columns: Sequence[np.ndarray],
    ) -> "TransformWork":
        units = np.repeat([ALONE, CORE, MEMORY], [len(alone), len(core), len(memory)])
        amounts = np.array([*alone, *core, *memory], float).T
        return TransformWork(amounts, units, np.array(columns, np.float32).T)

    def rows(self, chosen: np.ndarray) -> "TransformWork":
        return TransformWork(self.amounts[chosen], self.units, self.columns[chosen])

    def times(self, rates: np.ndarray) -> np.ndarray:
        """Each unit's seconds, at those for one of each of the first amounts."""
        count = len(rates)
        return (rates * (self.units[:count] == np.arange(3)[:, None])) @ self.amounts[:, :count].T
