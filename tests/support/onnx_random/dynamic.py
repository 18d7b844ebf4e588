"""Recipes for the ops whose sizes depend on the data."""

import numpy as np

from .layers import image
from .net import recipe


def whole(n, shape):
    """Floats of which several are equal, and some zero."""
    return n.given(n.array(shape, "int32").astype(n.pick("float32", "int64")))


@recipe("NonZero")
def non_zero(n):
    n.node(whole(n, n.shape()))


@recipe("Compress")
def compress(n):
    shape = n.shape(2)
    axis = n.pick(None, n.axis(len(shape)))
    n.node(n.data(shape), n.either([shape[axis or 0]], "bool"), axis=axis)


@recipe("Unique")
def unique(n):
    axis = n.pick(None, 0, -1)
    x = n.given(n.array([7, n.pick(1, 2, 5)][:: -1 if axis else 1], "int64", 0, 2))
    n.node(x, axis=axis, sorted=n.pick(0, 1), outputs=4)


@recipe("NonMaxSuppression")
def suppression(n):
    boxes, scores = (
        n.given(n.array(shape, "float32", 0.1, 2)) for shape in ([2, 11, 4], [2, 3, 11])
    )
    limits = [
        n.pick(n.const, n.given)(np.array([n.pick(2, 2**63 - 1)])),
        n.const([0.2]),
        n.const([0.7]),
    ]
    n.node(boxes, scores, *limits[: n.number(1, 3)], center_point_box=n.pick(0, 1))


@recipe("MaxRoiPool")
def max_roi_pool(n):
    shape = image(n, 2)
    regions = n.given(np.float32([[0, 1, 0, 9, 7], [0, 3, 3, 3.6, 20], [0, 30, 30, 40, 40]]))
    x = n.given(n.array(shape))
    n.node(x, regions, pooled_shape=[2, 3], spatial_scale=n.pick(1.0, 0.5))
