"""The inputs that a check makes up. Each set is for faults that the others would not show."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..graph.graph import Type
from ..graph.workloads import BYTES
from ..measure.models import example_inputs, is_length, is_mask
from .inputs import Arrays, Ranges

_SPREAD = 3.0  # of the wide floats, which pass thresholds that the plain ones do not
_HOLES = 0.15  # of a mask, besides its padding
_EVERY = 4
_MOST_VALUES = 4
_NUDGE = 4e-6


def input_sets(types: Mapping[str, Type], ranges: Ranges) -> dict[str, Arrays]:
    """Distinct sets of inputs, by the words that follow "inputs" in a message."""
    rng = np.random.default_rng(1)
    plain = example_inputs(types, ranges)
    holes = dict(plain)
    wide = dict(plain)
    for name, x in plain.items():
        if x is not None and x.size:
            holes[name] = _with_holes(name, x, name in ranges, rng)
            wide[name] = _wide(name, x, rng)
    sets = {
        "that are plain": plain,
        "with holes and zeros": holes,
        "of a wide range": wide,
        "that are positive": example_inputs(types, ranges, style=1),
    }
    distinct: dict[str, Arrays] = {}
    for label, arrays in sets.items():
        if not any(_are_equal(arrays, other) for other in distinct.values()):
            distinct[label] = arrays
    return distinct


def one_set(types: Mapping[str, Type], ranges: Ranges) -> Arrays:
    """Plain inputs, but with holes in any mask."""
    rng = np.random.default_rng(1)
    plain = example_inputs(types, ranges)
    masks = (name for name, x in plain.items() if is_mask(name) and x is not None and x.size)
    return plain | {name: _with_holes(name, plain[name], False, rng) for name in masks}


def with_values(
    sets: Mapping[str, Arrays], values: Sequence[tuple[str, int]], given: str
) -> dict[str, Arrays]:
    """Some of the made-up sets again, with each single integer at a value that it is tested for."""
    some = [label for label in sets if label != given][::_EVERY]
    return {
        f"{label}, where {name} is {value}": arrays | {name: np.full_like(arrays[name], value)}
        for name, value in values[:_MOST_VALUES]
        for label in some
        for arrays in [sets[label]]
        if arrays[name].size == 1 and arrays[name].dtype.kind == "i" and abs(value) < 2**31
    }


def last_resort(types: Mapping[str, Type], ranges: Ranges) -> dict[str, Arrays]:
    """Sets of inputs for a model that takes none of the others."""
    return {"that are small": example_inputs(types, ranges, style=2)}


def nudged(inputs: Arrays, seed: int) -> Arrays:
    """The inputs with their floats moved as by a few roundings. Whole numbers stay."""
    rng = np.random.default_rng(seed)
    moved = dict(inputs)
    for name, x in inputs.items():
        if x is not None and x.dtype == "float32":
            factors = rng.uniform(1 - _NUDGE, 1 + _NUDGE, x.shape)
            moved[name] = np.asarray(x * np.where(np.floor(x) < x, factors, 1), x.dtype)
    return moved


def _are_equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(x, second[name]) for name, x in first.items())


def _with_holes(name: str, x: np.ndarray, is_index: bool, rng: np.random.Generator) -> np.ndarray:
    """Masks with padding and gaps, ids with padding, floats with runs of zeros, flipped flags."""
    rows = np.atleast_1d(x).copy()
    length = rows.shape[-1]
    padding = np.s_[..., length - length // 3 :]
    if is_mask(name):
        rows[rng.random(rows.shape) < _HOLES] = 0
        rows[padding] = 0
        if length > 1:
            rows[..., 0] = 1  # a row with nothing in it may have no answer
    elif is_index:
        rows[padding] = 0
    elif x.dtype.kind == "f" or x.dtype.name in BYTES:
        rows[..., length // 4 : length // 2] = 0
        if rows.ndim > 1 and rows.shape[-2] > 1:
            rows[..., rows.shape[-2] // 2 :, :] = 0  # a black bar, or silence
    elif is_length(name):
        rows = np.maximum(rows - 1 - np.arange(rows.size).reshape(rows.shape) % 3, 1)
    else:
        rows = rows == 0
    return rows.astype(x.dtype).reshape(x.shape)


def _wide(name: str, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if x.dtype.kind == "f" and not is_mask(name):
        return np.asarray(rng.normal(0, _SPREAD, x.shape), x.dtype)
    return rng.permutation(x.ravel()).reshape(x.shape)
