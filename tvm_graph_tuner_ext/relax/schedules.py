"""The pass that schedules the ops which have no kernel of ours."""

from ..backends.relax.schedules import DefaultSchedules

__all__ = ["DefaultSchedules"]
