"""An import path of the stock tuner."""

from .stock import DPStage

__all__ = ["DPStage"]
