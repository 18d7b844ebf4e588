"""Element-wise loops over one shape run as one, and only where that keeps their meaning."""

import numpy as np
import pytest

from tests.support.served import assert_right, tuned

RNG = np.random.default_rng(0)
UNITS = 24


def normal(*shape):
    return RNG.normal(0, 0.3, shape).astype("float32")


@pytest.mark.parametrize(
    ("call", "gates", "products"),
    [
        ("LSTM <hidden_size = 24> (x, w, r, b)", 4, 1),
        ('LSTM <hidden_size = 24, clip = 0.5> (x, w, r, b, "", "", "", p)', 4, 1),
        ("GRU <hidden_size = 24, linear_before_reset = 1> (x, w, r, b)", 3, 1),
        ("GRU <hidden_size = 24> (x, w, r, b)", 3, 2),
    ],
)
def test_the_gates_of_a_step_are_one_call(call, gates, products, tmp_path):
    rows = gates * UNITS
    weights = dict(w=normal(1, rows, 8), r=normal(1, rows, UNITS), b=normal(1, 2 * rows))
    text = f"g (float[steps, 3, 8] x) => (y) {{ y = {call} }}"
    inputs = dict(x=normal(7, 3, 8))
    model = assert_right(tuned(tmp_path, text, **weights, p=normal(1, 3 * UNITS)), inputs)
    names = [each.name for each in model.trace(inputs)]
    step = names[names.index("dense") + 1 :]  # after the product of all the inputs
    assert (step.count("dense"), len(step)) == (products, products + 1)


NUMBERS = """<int64[1] last = {-1}, int64[1] far = {-9223372036854775807}, int64[1] axis = {0},
    int64 four = {4}>"""
SECOND_RESULTS = {
    "in place": ("b = Mul (a, a)", True),
    "beside it": ("b = Sigmoid (y)", True),
    "reversed": ("back = Slice (a, last, far, axis, last)  b = Add (a, back)", False),
    "one row of it": ("row = Gather (a, four)  b = Add (a, row)", False),
}


@pytest.mark.parametrize("case", SECOND_RESULTS)
def test_a_loop_joins_one_whose_result_it_reads_only_in_place(case, tmp_path):
    nodes, joins = SECOND_RESULTS[case]
    # After a split these are loops, and no kernels.
    text = f"""g (float[n, 32] whole) => (a, b) {NUMBERS} {{
        x, y = Split <axis = 1, num_outputs = 2> (whole)  a = Tanh (x)  {nodes} }}"""
    inputs = dict(whole=normal(9, 32))
    model = assert_right(tuned(tmp_path, text), inputs, dict(whole=normal(2000, 32)))
    calls = [each for each in model.trace(inputs) if ["n", 16] in each.shapes]
    assert (len(calls) == 1) == joins


def test_the_sides_of_a_branch_stay_apart(tmp_path):
    text = """g (float[n, 16] x, bool flag) => (a, b) {
        a = Tanh (x)
        b = If (flag) <then_branch = yes () => (p) { p = Mul (a, a) },
                       else_branch = no () => (q) { q = Sigmoid (a) }> }"""
    calls = [dict(x=normal(5, 16), flag=np.array(flag)) for flag in (True, False)]
    model = assert_right(tuned(tmp_path, text), *calls)
    ran = [{each.name for each in model.trace(call)} for call in calls]
    assert ran[0] ^ ran[1] == {"multiply", "sigmoid"}
