"""For each ONNX op, the function that adds it to the Graph. See table.py."""

from . import (  # noqa: F401 (each adds its ops to the table)
    arithmetic,
    control,
    convolution,
    indexing,
    movement,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    spectra,
    transformers,
)
from .table import CONVERTERS, MICROSOFT

__all__ = ["CONVERTERS", "MICROSOFT"]
