"""Timing kernels, transforms and models, here or on boards. Nothing here imports TVM."""
