"""A released import path."""

from ..backends.relay.trees import *  # noqa: F403
