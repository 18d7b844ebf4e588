"""What explains a transform's time on a GPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..graph.layouts import Transform
from ..kernels.transforms.cuda_grid import SECTOR, WARP, grid_of
from ..measure.samples import Samples
from .gpu_figures import gpu_figures, is_of_gpu

VERSION = "gpu-3"  # change it with any column; older fits are then redone
_BLOCKS_FOLLOWED = 6
_MOVES_FOLLOWED = 8192  # in a block; only Relay's make more
_USUAL_L2 = 32 << 20  # for a profile that did not record it


class Traffic(NamedTuple):
    """What a kernel's launch does, whatever the GPU."""

    blocks: int
    steps: int  # stores that a thread can make
    shared_bytes: int
    fill: float  # the share of all threads' steps that move an element
    read_sectors: float  # summed over each load of each warp
    written_sectors: float
    fetched_sectors: float  # summed over the blocks, whose warps share a level 1 cache


@lru_cache(maxsize=1 << 14)  # each fold of a cross-validation asks again
def traffic(transform: Transform, plain: bool = False) -> Traffic:
    """Sectors are counted in a few evenly spaced blocks, and scaled by the elements moved."""
    grid = grid_of(transform, plain)
    item = transform.item_size
    followed = np.linspace(0, grid.blocks - 1, min(grid.blocks, _BLOCKS_FOLLOWED), dtype=np.int64)

    def sectors(loading: bool) -> tuple[float, float]:
        """Summed over the warps' accesses, and over the blocks."""
        steps, width = grid.loads if loading else grid.stores
        count = min(steps * grid.threads, _MOVES_FOLLOWED) * width
        block, index = np.meshgrid(followed, np.arange(count), indexing="ij")
        place = grid.place(block, index, loading)
        inside = np.logical_and.reduce(place.inside)
        sector = (place.src if loading else place.dst) * item // SECTOR

        def summed(groups: np.ndarray) -> float:
            keys = (sector * (groups.max() + 1) + groups)[inside]
            return len(np.unique(keys)) * transform.elements / len(keys)

        step, thread = np.divmod(index // width, grid.threads)
        warp = (block * steps + step) * -(-grid.threads // WARP) + thread // WARP
        return summed(warp), summed(block)

    read, fetched = sectors(True)
    written, _ = sectors(False)
    steps, width = grid.stores
    fill = transform.elements / (grid.blocks * steps * grid.threads * width)
    return Traffic(grid.blocks, steps, grid.slots * item, fill, read, written, fetched)


class Gpu(NamedTuple):
    multiprocessors: int
    l2_bytes: int
    launch_bytes: float  # that are copied in the time of a launch, if timings include that
    plain: bool = False  # whether transforms run as Relay launches them

    @staticmethod
    def of(samples: Samples) -> "Gpu | None":
        """The features for a GPU's samples, or None for a CPU's."""
        if samples.setup is None or not is_of_gpu(samples):
            return None
        device = samples.setup.device
        figures = gpu_figures(samples)
        included = 0 if "start_seconds" in figures else figures.get("launch_seconds", 0)
        launch = included * figures.get("copy_bandwidth", 0) / 2
        l2_bytes = max(device.caches, default=_USUAL_L2)
        return Gpu(max(device.cores, 1), l2_bytes, launch, samples.setup.ir == "relay")

    def explain(self, transforms: Sequence[Transform]) -> tuple[np.ndarray, np.ndarray]:
        """Amounts of work whose times add up, launch and bytes first; and columns for the trees."""
        nbytes, elements = np.array([(t.nbytes, t.elements) for t in transforms], float).T
        launches = [traffic(transform, self.plain) for transform in transforms]
        blocks, steps, shared, fill, *sectors = np.array(launches, float).T
        per_multiprocessor = blocks / self.multiprocessors
        l2_share = 2 * nbytes / self.l2_bytes
        # The host makes the next launch while a kernel runs, so a launch hides the first bytes.
        shown = np.maximum(1 - self.launch_bytes / nbytes, 0)
        busiest = np.ceil(per_multiprocessor)
        amounts = [
            np.ones(len(nbytes)),
            nbytes,
            *(shown * work for work in (nbytes, *sectors, busiest, busiest * steps)),
            # Bytes from memory. An L2 in two halves may hold a line in each.
            *(nbytes * np.clip(halves * l2_share - 0.5, 0, 1) for halves in (1, 2)),
        ]
        columns = [
            *(nbytes, nbytes / elements, shown, l2_share),
            *(count * SECTOR / nbytes for count in sectors),
            *(fill, steps, shared, per_multiprocessor, per_multiprocessor / busiest),
        ]
        return np.column_stack(amounts), np.column_stack(columns).astype(np.float32)
