"""An import path of the stock tuner."""

from .stock import PBQPTuner

__all__ = ["PBQPTuner"]
