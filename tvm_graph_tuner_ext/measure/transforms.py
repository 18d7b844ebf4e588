"""A released import path."""

from ..devices.transforms import *  # noqa: F403
