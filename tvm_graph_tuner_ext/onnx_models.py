"""A released import path."""

from .onnx import *  # noqa: F403
