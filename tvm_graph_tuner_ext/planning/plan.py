"""A released import path."""

from ..plan.plan import *  # noqa: F403
