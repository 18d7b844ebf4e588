"""Kernels over images: convolutions, dense layers and pools."""
