"""Seeded random ONNX graphs. Each node's results come from ONNX Runtime as the node is drawn."""

from . import dynamic, layers, tensors, tools  # noqa: F401 (they fill RECIPES)
from .net import RECIPES, Net, exists, random_model

__all__ = ["RECIPES", "Net", "exists", "random_model"]
