"""The loops of layout transforms, which the schedules and the cost model share."""
