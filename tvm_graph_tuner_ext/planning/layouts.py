"""A released import path."""

from ..core.layouts import *  # noqa: F403
