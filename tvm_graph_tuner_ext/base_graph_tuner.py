"""An import path of the stock tuner."""

from .stock import BaseGraphTuner

__all__ = ["BaseGraphTuner"]
