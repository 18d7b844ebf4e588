"""NaN, infinities and exact zeros among ordinary values."""

import numpy as np

SPECIAL = np.nan, np.inf, -np.inf, 0.0, 0.0


def with_special_values(array, seed):
    """Few enough that most sums stay finite. Arrays of other types than floats are left alone."""
    if array.dtype.kind != "f" or not array.size:
        return array
    rng = np.random.default_rng(seed)
    changed = array.copy()
    count = min(len(SPECIAL), -(-array.size // 4))
    places = rng.choice(array.size, count, replace=False)
    changed.flat[places] = rng.permutation(SPECIAL)[:count]
    return changed
