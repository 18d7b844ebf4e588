"""The forms of test_patterns with open sizes, and the shape arithmetic that exporters write."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.both.test_patterns import FORMS, model_of, what_runs
from tests.support import onnx_nets
from tests.support.onnx_checks import fault

INPUTS = """float[b,t,64] x, float[b,t,64] k, float[b,t,64] v, float[b,t,192] qkv,
    bool[b,1,1,t] seen, float[b,16,h,w] image, float[1,16,n] line, int64[b,t] ids"""
SIZES = """sizes = Shape(x)  first = Gather(sizes, <0>)  second = Slice(sizes, <1>, <2>)
    plane = Shape(image)"""
# In the others, a weight or a constant has one of the sizes.
OPEN = [
    name
    for name, (form, _) in FORMS.items()
    if not re.search(r"\{[\d,]*(34|150)|68|17,|<2,-1>|Tile\(seen", form)
]
# These have a kernel only for fixed sizes.
IN_LOOPS = {
    "the places of the top few",
    "the values of a whole sort",
    "a running sum",
    "a running sum from the end",
    "an assignment to a slice",
    "a concat of many",
    "a concat of many images",
    "a function of float64 after a conv",
    "softmax in float64",
}


def opened(form):
    """The form with shapes that are computed from its inputs' own."""
    made = [SIZES]

    def computed(start):
        def shape(match):
            made.append(f"shape{len(made)} = Concat<axis=0>({start}, <{match[1]}>)")
            return f"shape{len(made) - 1}"

        return shape

    form = re.sub(r"<2,34,([\d,]+)>", computed("first, second"), form)
    form = form.replace("<2,16,12,14>", "plane")
    form = re.sub(r"<2,(4,-1|16,19,28|3,50,37)>", computed("first"), form)
    return "  ".join([*made, form])


@pytest.mark.parametrize("name", [name for name in OPEN if name not in IN_LOOPS])
def test_a_form_is_recognised(name, tmp_path):
    form, expected = FORMS[name]
    runs = what_runs(model_of([opened(form)], INPUTS), tmp_path)
    if "is_causal" in form:  # its mask is no longer a constant
        runs = Counter(op for op in runs.elements() if op.startswith(("attention", "matmul")))
    assert runs == Counter(expected)


def test_every_form_gives_the_right_numbers_at_every_size(tmp_path):
    model = model_of([opened(FORMS[name][0]) for name in OPEN], INPUTS)
    onnx.save(model, file := tmp_path / "model.onnx")
    plan = gt.tune(file, budget=0, output=tmp_path, usual=dict(t=[8, 40], h=12, w=14, n=300))
    assert not plan.untuned and plan.check.sizes > 10
    tuned = gt.load(tmp_path)
    rng = np.random.default_rng(1)
    for point in dict(b=1, t=3, h=1, w=1, n=1), dict(b=3, t=150, h=37, w=2, n=1001):
        inputs = {
            name: rng.normal(size=[point.get(size, size) for size in shape]).astype(dtype)
            for name, (shape, dtype) in tuned.inputs.items()
        }
        inputs["seen"] = rng.random(inputs["seen"].shape) < 0.7
        expected = onnx_nets.reference(str(file), inputs)
        faults = map(fault, tuned(inputs).values(), expected)
        assert {name: text for name, text in zip(OPEN, faults) if text} == {}
