"""The tuner's answer, its file, and applying it to a model."""
