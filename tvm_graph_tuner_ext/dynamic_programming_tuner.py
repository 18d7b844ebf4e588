"""An import path of the stock tuner."""

from .stock import DPTuner

__all__ = ["DPTuner"]
