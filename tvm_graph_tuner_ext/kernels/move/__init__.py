"""Kernels that mostly move memory."""
