"""A released import path."""

from ..backends.relay.passes import *  # noqa: F403
