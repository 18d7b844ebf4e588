"""For each ONNX op, the function that adds it to the Graph. See table.py."""

from . import (  # noqa: F401 (each adds its ops to the table)
    arithmetic,
    cached_attention,
    control,
    convolution,
    decoders,
    experts,
    fused,
    indexing,
    linear_attention,
    movement,
    narrow_weights,
    pooling,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    spectra,
    transformers,
    withdrawn,
)
from .table import CONVERTERS, MICROSOFT

__all__ = ["CONVERTERS", "MICROSOFT"]
