"""Why an op that has no converter is refused, and which attributes need none."""

import os
from functools import cache
from typing import Any

from onnx import AttributeProto, helper

from .draft import Unsupported

EXPORT_AGAIN = "export the model again"
USE_STANDARD_OPS = "export the model with standard operators"
_TRAINING = "ai.onnx.preview.training", "ai.onnx.training"


def refusal_of(domain: str, op: str, is_standard: bool) -> Unsupported | None:
    """None for a standard op, which its own definition may still spell out."""
    if op == "ATen":
        return Unsupported("it calls PyTorch itself", "export the model without ATen fallback")
    if domain in _TRAINING:
        return Unsupported("it is for training", "export the model in inference mode")
    if domain == "com.microsoft.nchwc":  # the file does not say how large the blocks are
        cure = "use the original file, or optimise it at the level ORT_ENABLE_EXTENDED"
        return Unsupported("it is not supported, as its weights are blocked for one CPU", cure)
    if is_standard:
        return None
    if (domain, op) in _ops_of_onnx_runtime():
        return Unsupported("it is not supported", USE_STANDARD_OPS)
    return Unsupported("there is no such operator", USE_STANDARD_OPS)


def is_default(domain: str, op: str, name: str, attribute: Any) -> bool:
    """Whether it only spells out what ONNX Runtime assumes for one of its own ops."""
    schema = _ops_of_onnx_runtime().get((domain, op)) if domain else None
    if not schema or name not in schema.attributes:
        return False
    default = AttributeProto.FromString(schema.attributes[name]._default_value)
    if default.type != attribute.type:
        return False
    return bool(helper.get_attribute_value(default) == helper.get_attribute_value(attribute))


@cache
def _ops_of_onnx_runtime() -> dict[tuple[str, str], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
