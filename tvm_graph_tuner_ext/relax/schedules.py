"""A released import path."""

from ..backends.relax.schedules import *  # noqa: F403
