"""Kernels along the rows or lines of a tensor: norms, reductions, scans and sorts."""
