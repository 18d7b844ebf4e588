"""Ops that only a Program runs: those whose sizes, steps or results a run decides.

Such a node may define open sizes of its own, which its attribute `defines` lists. Whatever has
one of those in its shape or its attributes runs after that node.
"""

import math
from collections.abc import Sequence

from .spec import REQUIRED, Attrs, OpSpec, TensorType, unchanged

MEASURE = "graph_tuner.measure"
OPEN_IF = "graph_tuner.if"
LOOP_START = "graph_tuner.loop_start"
LOOP_END = "graph_tuner.loop_end"
SELECTED = "graph_tuner.selected"
SUPPRESSION = "graph_tuner.suppression"
ENTROPY = "graph_tuner.entropy"
MIX = "graph_tuner.mix"
CACHE_UPDATE = "graph_tuner.cache_update"
CACHE_SLIDE = "graph_tuner.cache_slide"

BRANCHES = "if", OPEN_IF
BLOCKS = *BRANCHES, LOOP_START, LOOP_END
SUPPRESSION_SCRATCH = 3  # int64s for each box
Types = Sequence[TensorType]


def _as_listed(types: Types, attrs: Attrs) -> list[TensorType]:
    return [TensorType(*type_) for type_ in attrs["types"]]


def _selected_type(types: Types, attrs: Attrs) -> TensorType:
    return TensorType((1 + math.prod(types[0].shape),), "int64")


def _suppression_type(types: Types, attrs: Attrs) -> TensorType:
    images, classes, boxes = types[1].shape
    length = 1 + SUPPRESSION_SCRATCH * boxes + images * classes * attrs["most"]
    return TensorType((length,), "int64")


def _cache_type(types: Types, attrs: Attrs) -> TensorType:
    batch, heads, _, width = types[0].shape
    return types[0]._replace(shape=(batch, heads, attrs["length"], width))


_BLOCK = {"types": REQUIRED, "defines": ()}

OPS = [
    # The size that it defines gets the value of an int64.
    OpSpec(MEASURE, unchanged, {"defines": REQUIRED}),
    # An "if" whose sides give other shapes, or have requirements of their own in `needs`.
    OpSpec(OPEN_IF, _as_listed, {**_BLOCK, "needs": REQUIRED}),
    # A loop's body is the nodes between these two. The start takes whether there is a first step,
    # and then the first states. It gives the states within a step, of which the first counts them.
    OpSpec(LOOP_START, _as_listed, {**_BLOCK, "number": REQUIRED, "needs": ((),)}),
    # The end takes whether to go on, the counter, the other states for the next step, and rows.
    # It gives the last states, and each row's stack. There are at most `trips` steps.
    OpSpec(LOOP_END, _as_listed, {**_BLOCK, "number": REQUIRED, "trips": REQUIRED}),
    # How many booleans are true, and then their places.
    OpSpec(SELECTED, _selected_type),
    # It takes boxes, scores, and the limit and the two thresholds. It gives how many boxes are
    # kept, its scratch, and then the place of each kept box's score.
    OpSpec(SUPPRESSION, _suppression_type, {"most": REQUIRED, "is_centred": False}),
    # The model's seed, and how many calls came before this one.
    OpSpec(ENTROPY, lambda types, attrs: TensorType((2,), "int64")),
    # Random bits from each int64, by Widynski's generator Squares.
    OpSpec(MIX, unchanged),
    # It takes a cache, new rows, and where those begin for each item of the batch. If it `clears`,
    # zeros follow the new rows, unless the cache is updated where it lies.
    OpSpec(CACHE_UPDATE, _cache_type, {"length": REQUIRED, "clears": False}),
    # It takes a cache, new rows, and three counts for each item: the rows that the cache holds,
    # those to drop from the front once the new ones follow, and those to keep. It `clears` too.
    OpSpec(CACHE_SLIDE, unchanged),
]
PROGRAM_ONLY = frozenset(spec.name for spec in OPS)
