"""The jobs that users start, tune, build, verify and load, and their stages."""
