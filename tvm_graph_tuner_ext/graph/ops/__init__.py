"""The op table."""

from collections.abc import Sequence

from ...core.layouts import Shape

CONV, DENSE, SHUFFLE = "nn.conv2d", "nn.dense", "graph_tuner.channel_shuffle"


def four_sides(padding: Sequence[int]) -> Shape:
    """Top, left, bottom and right, from one, two or four numbers."""
    return tuple(padding) * (4 // len(padding))
