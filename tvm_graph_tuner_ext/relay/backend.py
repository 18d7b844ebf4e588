"""A released import path."""

from ..backends.relay.backend import *  # noqa: F403
