"""A released import path."""

from ..graph.roles import *  # noqa: F403
