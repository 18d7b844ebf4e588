"""Comparing a compiled model with an independent reference."""
