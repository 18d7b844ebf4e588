"""An import path of the stock tuner."""

from .stock import BaseGraphTuner, get_infer_layout, layout_transform

__all__ = ["BaseGraphTuner", "get_infer_layout", "layout_transform"]
