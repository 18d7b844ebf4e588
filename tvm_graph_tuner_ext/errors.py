"""A released import path."""

from .core.errors import *  # noqa: F403
