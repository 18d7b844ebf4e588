"""Compiling an ONNX model, and holding each of its outputs against a reference."""

import warnings

import numpy as np
import onnx

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import library_of, run_built
from tvm_graph_tuner_ext.backends.reading import read_model


def fault(output, expected):
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return f"{output.dtype}{output.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        bound = scale * (2e-3 if expected.dtype == "float16" else 1e-4)
        right = np.allclose(output, expected, 0, bound, equal_nan=True)
    else:  # a quantized value may round to its neighbour now and then
        errors = np.abs(output.astype("int64") - expected.astype("int64"))
        tipped = expected.dtype.name.endswith("int8") and errors.max(initial=0) == 1
        right = errors.sum() <= tipped * 0.02 * errors.size
    return None if right else f"off by {np.abs(output * 1.0 - expected * 1.0).max():.3g}"


def against_onnx_runtime(model, folder, inputs=None, **saving):
    """`faults`, on normal values unless `inputs` are given."""
    rng = np.random.default_rng(0)
    given = inputs or {}
    inputs = {
        x.name: rng.normal(size=[d.dim_value for d in x.type.tensor_type.shape.dim]).astype(
            onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        )
        for x in model.graph.input
    } | given
    expected = onnx_nets.reference(model.SerializeToString(), inputs)
    names = [output.name for output in model.graph.output]
    return faults(model, inputs, dict(zip(names, expected)), folder, **saving)


def faults(model, inputs, expected, folder, **saving):
    """What is wrong with each output that is, by name."""
    return faults_of(built_from(model, folder, **saving), inputs, expected)


def built_from(model, folder, **saving):
    onnx.save(model, path := folder / "model.onnx", **saving)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*only tune takes what load_model gives")
        module = gt.load_model(path)
    plan = gt.tune(*module, budget=0)
    # As `tune` reads a file. The plan is refused unless that gives the same graph as the module.
    is_module = not plan.needs_program
    return library_of(plan, read_model(path, is_for_module=is_module), None, folder)


def faults_of(built, inputs, expected):
    """An output that is expected to be None may be anything."""
    pairs = zip(expected.items(), run_built(built, inputs), strict=True)
    found = {name: fault(output, right) for (name, right), output in pairs if right is not None}
    return {name: text for name, text in found.items() if text}
