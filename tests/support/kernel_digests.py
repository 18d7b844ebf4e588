"""Digests of the code and the packed weights that each kernel family generates.

After raising a family's version, record its new code under each TVM:

    python -m tests.support.kernel_digests
"""

import hashlib
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.conftest import IR
from tests.support.workloads import (
    attention_of,
    codes_for,
    depth_to_space_of,
    join_of,
    keeping_channels,
    lines_of,
    lookup_of,
    matmul_of,
    scatter_of,
    top_of,
    transpose_of,
)
from tvm_graph_tuner_ext.backends.hashing import structural_hash
from tvm_graph_tuner_ext.graph.epilogues import STEP_OPS, Operand, Step, Task
from tvm_graph_tuner_ext.graph.sizes import Symbol
from tvm_graph_tuner_ext.graph.strided import Strided
from tvm_graph_tuner_ext.graph.workloads import FLOAT64_FUNCTIONS, MATRIX, Storage, Workload
from tvm_graph_tuner_ext.kernels.arguments import pack_weight, packing_of
from tvm_graph_tuner_ext.kernels.emit.tensors import as_image
from tvm_graph_tuner_ext.kernels.families import FAMILIES, config_fault
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel

if IR == "relay":
    from tvm_graph_tuner_ext.backends.relay.kernels import prim_func
else:
    from tvm_graph_tuner_ext.backends.relax.kernels import prim_func

FILE = Path(__file__).parents[1] / "fixtures/kernel-digests.json"
CPUS = {
    "sse": Cpu(4, 16, 2, dots=("pmaddwd",)),
    "avx2": Cpu(8, 16, 2, dots=("pmaddwd", "vpdpbusd"), widens_halves=True),
    "avx512": Cpu(16, 32, 2, dots=("pmaddwd", "vpdpbusd", "vdpbf16ps"), widens_halves=True),
    "neon": Cpu(4, 32, 2, dots=("sdot", "bfdot"), widens_halves=True),
}
PAIRS = [
    (name, instructions)
    for name, family in FAMILIES.items()
    for instructions, cpu in CPUS.items()
    if family.runs_on(cpu)
]

_BIAS = Step("add", (Operand("step", 0), Operand("channel", 0)))
_RELU = _BIAS, Step("maximum", (Operand("step", 1), Operand("scalar", 0.0)))
_OPERAND_COUNTS = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "maximum", "minimum"], 2),
    **dict.fromkeys(["prelu", "gate", "power"], 2),
    "multiply_add": 3,
    "if_less": 4,
    "if_less_equal": 4,
}
_IMAGE = 1, 16, 4, 4
_BLOCKED = "NCHW16c", "NCHW16c"
_PLAIN = "NCHW", "NCHW"
_MATRICES = MATRIX, MATRIX


def _every_step():
    steps = []
    for done, op in enumerate(sorted(STEP_OPS)):
        others = [Operand("tensor", 0)] * (_OPERAND_COUNTS.get(op, 1) - 1)
        steps.append(Step(op, (Operand("step", done), *others)))
    return tuple(steps)


def _window(op, channels=16, size=3, **fields):
    return Workload(op, _IMAGE, channels, (size, size), padding=(size // 2,) * 4, **fields)


def over_a_cache(queries, keys=0):
    keys = keys or Symbol("keys", (20,)).size
    w = attention_of(2, queries, 16, keys, 16)
    views = list(w.views)
    views[1] = Strided.whole(views[1].size).transposed((2, keys, 16), (0, 2, 1))
    return replace(w, views=tuple(views))


def _samples():
    """By name: a workload, its epilogue and its layouts."""
    on_bytes = dict(dtypes=("uint8", "int8", "int32"), has_zero_point=True)
    matmul = matmul_of(2, 4, 18, 16)
    attention = attention_of(2, 4, 18, 16, 16, ("add", "fill"), True)
    spread = depth_to_space_of(_IMAGE, (2, 2), (0, 0), (8, 8))
    stack = 2, 20, 20
    return {
        "conv": (_window("conv2d"), _RELU, _BLOCKED),
        "strided conv": (_window("conv2d", size=5, strides=(2, 2)), (), _PLAIN),
        "grouped conv": (_window("conv2d", 24, size=1, groups=4), (), ("NHWC", "NHWC")),
        "depthwise conv": (_window("conv2d", size=5, groups=16), _RELU, _BLOCKED),
        "conv on bytes": (_window("conv2d", **on_bytes), _RELU, ("NHWC", "NHWC")),
        "dense": (Workload("dense", (1, 128), 256), _RELU, _MATRICES),
        "conv of halves": (_window("conv2d", storage=Storage(16)), _RELU, _BLOCKED),
        "blocks of 4 bits": (
            Workload("dense", (1, 64), 128, storage=Storage(4, 32, False, True)),
            _RELU,
            _MATRICES,
        ),
        "blocks of 8 bits": (
            Workload("dense", (3, 40), 20, storage=Storage(8, 16, True, True)),
            (),
            _MATRICES,
        ),
        "a decoder's attention": (over_a_cache(3), (), _MATRICES),
        "max pool": (_window("max_pool2d"), (), _BLOCKED),
        "max pool of planes": (_window("max_pool2d"), (), _PLAIN),
        "average pool": (_window("avg_pool2d"), (), _BLOCKED),
        "lrn": (keeping_channels("lrn", _IMAGE, 5, 2.0, 1e-4, 0.75), (), _BLOCKED),
        "shuffle": (Workload("channel_shuffle", _IMAGE, 16, groups=2), (), _BLOCKED),
        "copy": (Workload("copy", _IMAGE, 16), (), _PLAIN),
        "matmul": (matmul, (), _MATRICES),
        "integer matmul": (replace(matmul, dtypes=("int16", "int16", "int32")), (), _MATRICES),
        "attention": (attention, (), _MATRICES),
        "softmax": (Workload("softmax", (4, 20), 20), (), _MATRICES),
        "log-softmax": (Workload("log_softmax", (4, 20), 20), (), _MATRICES),
        "layer norm": (keeping_channels("layer_norm", (4, 20), 1e-5), _RELU, _MATRICES),
        "group norm": (keeping_channels("group_norm", _IMAGE, 1e-5, 2), _RELU, _BLOCKED),
        "group norm of planes": (keeping_channels("group_norm", _IMAGE, 1e-5, 2), (), _PLAIN),
        "mean": (lines_of("mean", stack, "float32"), (), _MATRICES),
        "maximum": (lines_of("max", (2, 20, 1), "float32"), (), _MATRICES),
        "running sum": (lines_of("cumsum", stack, "float32"), (), _MATRICES),
        "top": (top_of(stack, "float32", 2, True, "int64"), (), _MATRICES),
        "scatter": (scatter_of(stack, "float32", (2, 3, 1), "max"), (), _MATRICES),
        "transpose": (transpose_of(stack, (0, 2, 1), "float32"), (), _MATRICES),
        "join": (join_of(2, (3, 20, 17), "float32"), (), _MATRICES),
        **{
            f"{op} of float64": (lines_of(op, (1, 1, 20), "float64"), (), _MATRICES)
            for op in FLOAT64_FUNCTIONS
        },
        "every step": (Workload("map", (1, 16), 16), _every_step(), _MATRICES),
        "lookup": (lookup_of(4, (9, 20), "int64"), _RELU, _MATRICES),
        "resize": (keeping_channels("resize_linear", _IMAGE, (8, 8), "half_pixel"), (), _PLAIN),
        "spread": (spread, _RELU, ("NHWC", "NHWC")),
    }


SAMPLES = _samples()


def read():
    """By "FAMILY INSTRUCTIONS": the version, each sample's knobs, and a digest for each TVM."""
    return json.loads(FILE.read_text())


def version_of(name, instructions):
    return int(np.max(FAMILIES[name].versions[instructions]))


def _config(name, sample, knobs):
    return Config(name, *SAMPLES[sample][2], tuple(knobs.items()))


_FOR_THEIR_OWN = "conv of halves", "blocks of 4 bits", "blocks of 8 bits", "a decoder's attention"


def _is_special(name):
    return FAMILIES[name].keeps_narrow or name == "attention_in_place"


def _first_knobs(name, cpu):
    """They are recorded, so that a change to the proposals is not taken for one to the code."""
    family = FAMILIES[name]
    found = {}
    for sample, (workload, _, layouts) in SAMPLES.items():
        if family.refusal(workload) or (sample in _FOR_THEIR_OWN and not _is_special(name)):
            continue
        proposed = family.propose(as_image(workload), *layouts, cpu)
        configs = (_config(name, sample, {"lanes": cpu.lanes, **knobs}) for knobs in proposed)
        for config in (family.for_cpu(config, cpu) for config in configs):
            if not config_fault(workload, config):
                found[sample] = dict(config.knobs)
                break
    return found


def _weight(workload):
    """With one tap of each filter set, so that no packing depends on the order of a sum."""
    rng = np.random.default_rng(0)
    shape = workload.weight_shape
    filters = np.zeros((math.prod(shape[:2]), math.prod(shape[2:])), workload.dtypes[1])
    rows = np.arange(len(filters))
    filters[rows, rows % filters.shape[1]] = rng.integers(1, 100, len(rows))
    return filters.reshape(shape)


def digest_of(name, knobs_by_sample):
    digest = hashlib.sha256()
    for sample, knobs in knobs_by_sample.items():
        workload, epilogue, _ = SAMPLES[sample]
        config = _config(name, sample, knobs)
        function = prim_func([Kernel(Task(workload, epilogue), config)])
        digest.update(str(structural_hash(function)).encode())
        if name.startswith("blocks"):
            digest.update(packing_of(workload, config).pack_codes(*codes_for(workload)).tobytes())
        elif workload.has_weight:
            packed = pack_weight(workload, config, _weight(workload))
            digest.update((packed + 0).tobytes())  # a sum of zeros may have either sign
    return digest.hexdigest()[:16]


def record():
    old = read()
    new = {}
    unraised = []
    for name, instructions in PAIRS:
        key = f"{name} {instructions}"
        version = version_of(name, instructions)
        entry = old.get(key, {})
        if entry.get("version") != version:
            entry = {"version": version, "knobs": _first_knobs(name, CPUS[instructions])}
        digest = digest_of(name, entry["knobs"])
        if entry.setdefault(IR, digest) != digest:
            unraised.append(key)
        new[key] = entry
    rows = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in new.items())
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    if unraised:
        sys.exit(f"the code of {', '.join(unraised)} has changed; raise its version first")


if __name__ == "__main__":
    record()
