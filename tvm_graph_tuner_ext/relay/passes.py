"""The graph passes."""

from ..backends.relay.passes import *  # noqa: F403
