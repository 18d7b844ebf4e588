"""A released import path."""

from ..backends.relax.backend import *  # noqa: F403
