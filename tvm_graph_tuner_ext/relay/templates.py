"""A released import path."""

from ..backends.relay.templates import *  # noqa: F403
