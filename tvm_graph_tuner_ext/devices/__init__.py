"""Timing kernels, transforms and models. Nothing here imports TVM."""
