"""ONNX's own test cases, read where an onnx 1.18 is installed. Later wheels leave them out."""

import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import library_of, run_built
from tvm_graph_tuner_ext.backends.reading import read_model
from tvm_graph_tuner_ext.onnx.number_types import PLAIN, type_name

# Not inference on tensors: training, random numbers, and decoding.
LEFT_OUT = """Bernoulli RandomUniformLike NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss
    ImageDecoder TfIdfVectorizer"""

# Cases whose stored result is not ONNX Runtime's, and where we give ONNX Runtime's.
DISPUTED = r"""attention_(3d|4d_gqa|4d_with.*_matmul_bias|4d_with_qk_matmul_softcap)
    |downsample_scales_(linear|cubic)_align_corners|maxunpool_export_with_output_shape
    |qlinearmatmul_.D_int8"""
# Ops that only make constants, which these cases ask of the data.
MAY_BE_REFUSED = "melweightmatrix"


def allowed_verdicts(name):
    if re.search(DISPUTED, name, re.VERBOSE):
        return {"disputed"}
    return {"right", "refused"} if re.search(MAY_BE_REFUSED, name) else {"right"}


def folder():
    """ONNX_PACKAGE names another environment's onnx package, if this one has no cases."""
    found = Path(os.environ.get("ONNX_PACKAGE") or onnx.__path__[0], "backend/test/data/node")
    assert found.is_dir(), "set ONNX_PACKAGE to the folder of an installed onnx 1.18"
    return found


def is_inference(path):
    if "_expanded" in path.name or "training" in path.name:
        return False
    graph = onnx.load(path / "model.onnx").graph
    plain = all(
        type_name(v.type.tensor_type.elem_type) in PLAIN for v in [*graph.input, *graph.output]
    )
    return plain and all(not n.domain and n.op_type not in LEFT_OUT.split() for n in graph.node)


def cases():
    return [path for path in sorted(folder().iterdir()) if is_inference(path)]


def agree(outputs, expected):
    def close(a, b):
        tolerance = 2e-3 if b.dtype == "float16" else 1e-5
        same = np.allclose(a, b, 1e-3, tolerance, True) if b.dtype.kind == "f" else (a == b).all()
        return bool(same)

    types = [[(array.shape, array.dtype) for array in side] for side in (outputs, expected)]
    return types[0] == types[1] and all(map(close, outputs, expected))


def verdict(path):
    """Right, refused, wrong, or disputed: ONNX Runtime gives our result and not the case's.

    The first input stays an input of the compiled library, and the others become constants.
    """
    model = onnx.load(path / "model.onnx")
    inputs, expected = (
        [
            numpy_helper.to_array(onnx.load_tensor(file))
            for file in sorted(path.glob(f"*_0/{side}*"))
        ]
        for side in ("input", "output")
    )
    names = [value.name for value in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, inputs[1:], names[1:]))
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    feed = dict(zip(names[:1], inputs))
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, file := Path(scratch, "model.onnx"))
        try:
            module = read_model(file, {name: array.shape for name, array in feed.items()}), None
        except gt.TunerError as error:
            return "refused", str(error).partition(".onnx")[2]
        outputs = run_built(library_of(gt.tune(*module, budget=0), *module, scratch), feed)
    if agree(outputs, expected):
        return "right", ""
    try:
        disputed = agree(outputs, onnx_nets.reference(model.SerializeToString(), feed))
    except Exception as error:
        return "wrong", f"and ONNX Runtime cannot run it: {error}"
    return "disputed" if disputed else "wrong", ""
