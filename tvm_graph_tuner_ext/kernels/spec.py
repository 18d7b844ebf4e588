"""A released import path."""

from ..core.configs import *  # noqa: F403
from ..core.workloads import *  # noqa: F403
