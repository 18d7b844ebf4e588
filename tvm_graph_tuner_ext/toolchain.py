"""A released import path."""

from .backends.toolchain import *  # noqa: F403
