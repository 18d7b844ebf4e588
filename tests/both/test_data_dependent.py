"""Sizes and steps that depend on the data, each in a library of our own."""

import threading

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.both.test_c_api import ARM, run_example
from tests.conftest import IR
from tests.support import onnx_nets, qemu
from tests.support.checks import assert_close
from tests.support.served import assert_right, expected, tuned
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.runtime import model as loader

NUMBERS = """<int64[1] first = {0}, int64[1] one = {1}, int64[1] three = {3}, float zero = {0},
    int64[1] most = {9223372036854775807}, bool yes = {1}, int64 twenty = {20}, float five = {5}>"""
DETECTOR = f"""
g (float[n, 4] x, float[n] s) => (boxes, best, places) {NUMBERS} {{
    over = Greater (s, zero)  found = NonZero (over)  rows = Squeeze (found, first)
    kept = Gather (x, rows)  scores = Gather (s, rows)
    wide = MatMul (kept, w)  clipped = Clip (wide, zero)  corners = Unsqueeze (clipped, first)
    both = Concat <axis = 0> (first, one)  batch = Unsqueeze (scores, both)
    chosen = NonMaxSuppression (corners, batch, most, overlap)
    two = Add (one, one)  column = Gather <axis = 1> (chosen, two)  places = Squeeze (column, one)
    boxes = Gather (clipped, places)
    count = Shape (scores)  k = Min (count, three)  best, order = TopK (scores, k)
}}"""
DETECTOR_WEIGHTS = dict(w=np.eye(4) + 0.1, overlap=[0.4])


def detections(count, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.uniform(-1, 3, (count, 4)).astype("f"),
        "s": rng.normal(size=count).astype("f"),
    }


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("detector"), DETECTOR, **DETECTOR_WEIGHTS)


def test_what_follows_a_selection_is_tuned_and_right(detector):
    none = detections(9) | {"s": np.full(9, -1, "f")}
    model = assert_right(detector, detections(40), none, detections(3000), detections(1, seed=3))
    assert model.outputs["boxes"][0] == ("kept2", 4)
    assert [x.kernel is not None for x in model.plan.layers if x.op == "nn.dense"] == [True]
    assert list(model.plan.usual) == ["n", "found1", "kept2"]


def test_many_callers_each_get_their_own_late_outputs(detector):
    model = loader.load(detector)
    calls = [detections(20 + 50 * i, i) for i in range(4)]
    right = [model(call)["places"].tolist() for call in calls]
    found = [[] for _ in calls]

    def work(i):
        found[i] += (model(calls[i])["places"].tolist() for _ in range(200))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert found == [[places] * 200 for places in right]


def test_late_outputs_from_c_and_from_tvm(detector):
    arrays = detections(40)
    assert_close(run_example(detector, arrays), expected(detector, arrays))
    if IR == "relax":
        outputs = load_backend().start_library(detector / "model.so", arrays)[1]
        assert_close(outputs, expected(detector, arrays))


@qemu.needs_qemu
def test_a_detector_on_arm(tmp_path):
    folder = tuned(tmp_path, DETECTOR, qemu.TARGET, **DETECTOR_WEIGHTS)
    outputs = run_example(folder, detections(90), qemu.COMPILER.replace("g++", "gcc"), ARM)
    assert_close(outputs, expected(folder, detections(90)))


def test_only_tune_takes_the_stand_in_for_a_module(detector):
    with pytest.warns(gt.TunerWarning, match="only tune takes"):
        model = gt.load_model(detector / "net.onnx")
    plan = gt.tune(*model, budget=0, usual={"found1": 7})
    assert plan.usual["found1"] == (7,)
    with pytest.raises(gt.TunerError, match="tune it with an output folder"):
        plan.build(*model)


def test_shapes_that_are_given_as_numbers(tmp_path):
    text = f"""g (float[6, 4] x, int64[3] cut, int64[2] shape, int64[1] k, int64[4] pads,
        float[2] by, int64[2] parts) => (a, b, c, d, e, f, g, h, i, j) {NUMBERS} {{
        start, end, step = Split <num_outputs = 3> (cut)  a = Slice (x, start, end, first, step)
        b = Reshape (x, shape)  c, places = TopK (x, k)  d = Pad (x, pads)
        limits = Concat <axis = 0> (k, one, one)  e = Expand (x, limits)
        n = Squeeze (k)  stride = Squeeze (step)  f = Range (twenty, n, stride)
        scales = Concat <axis = 0> (ones, by)  both = Concat <axis = 0> (first, one)
        image = Unsqueeze (x, both)  g = Resize <mode = "linear"> (image, , scales)
        h, rest = Split (x, parts)  i = Tile (rest, parts)  j = ConstantOfShape (parts) }}"""
    folder = tmp_path
    file = onnx_nets.saved(folder, text, ones=[1.0, 1.0])
    x = np.arange(24, dtype="f").reshape(6, 4)
    plain = dict(x=x, cut=[1, 5, 2], shape=[8, 3], k=[2], pads=[1, 0, 2, 3], parts=[2, 4])
    other = dict(x=x, cut=[-1, -99, -2], shape=[0, -1], k=[0], pads=[-1, 2, 0, -2], parts=[6, 0])
    calls = plain | {"by": np.float32([1.5, 2])}, other | {"by": np.float32([0.5, 1])}
    calls = [{name: np.asarray(value) for name, value in call.items()} for call in calls]
    gt.tune(file, budget=0, inputs=calls[0], output=folder)
    model = gt.load(folder)
    for call in calls:
        assert_close(list(model(call).values()), expected(folder, call))
    call = calls[0]
    for wrong, words in [
        (dict(shape=[5, 5]), "cannot reshape"),
        (dict(k=[5]), "takes size. of 4 elements|it takes"),
        (dict(k=[-1]), "the size -1; a size goes from 0"),
        (dict(parts=[2, 2]), "cannot take"),
        (dict(cut=[0, 5, 0]), "divisor 0"),
    ]:
        with pytest.raises(gt.TunerError, match=words):
            model(call | {name: np.array(value) for name, value in wrong.items()})
    assert_close(list(model(call).values()), expected(folder, call))


def test_a_branch_needs_only_what_its_own_side_does(tmp_path):
    text = f"""g (float[n] x, int64 rate) => (y) {NUMBERS} {{
        is_high = Equal (rate, twenty)
        y = If (is_high) <
            then_branch = a () => (float[?, ?] p) {{ p = Reshape (x, threes) }},
            else_branch = b () => (float[?, ?] q) {{ r = Reshape (x, twos)  q = Neg (r) }}> }}"""
    folder = tuned(tmp_path, text, threes=[-1, 3], twos=[2, -1])
    calls = [dict(x=np.arange(n, dtype="f"), rate=rate) for n, rate in [(9, 20), (4, 0), (6, 20)]]
    model = assert_right(folder, *calls)
    assert not model.plan.check.unexercised
    with pytest.raises(gt.TunerError, match="n = 9: .*cannot reshape"):
        model(x=np.ones(9, "f"), rate=np.array(0))


def test_a_side_that_the_fixed_sizes_rule_out_fails_only_its_own_calls(tmp_path):
    text = """g (float[9] x, bool flag) => (y) {
        y = If (flag) <then_branch = a () => (float[?, ?] p) { p = Reshape (x, threes) },
            else_branch = b () => (float[?, ?] q) { q = Reshape (x, twos) }> }"""
    folder = tuned(tmp_path, text, threes=[-1, 3], twos=[2, -1])
    model = gt.load(folder)
    assert model(x=np.ones(9, "f"), flag=np.array(True))["y"].tolist() == [[1] * 3] * 3
    with pytest.raises(gt.TunerError, match="can only take its true side"):
        model(x=np.ones(9, "f"), flag=np.array(False))


def test_loops_that_stop_grow_swap_and_nest(tmp_path):
    text = f"""g (float[n, 4] x, float[4] v, int64 trips)
        => (last, rows, grown, b, sums, picked, joined) {NUMBERS} {{
        last, rows = Loop (twenty, yes, v) <body = until (int64 i, bool c, float[4] a)
            => (bool d, float[4] next, float[4] row) {{
            next = Add (a, v)  row = MatMul (a, w)  t = ReduceL1 <keepdims = 0> (next)
            d = Less (t, five) }}>
        minus = Neg (v)
        grown, a, b = Loop (trips, , x, v, minus) <body = grow (int64 i, bool c, float[?, 4] all,
            float[4] p, float[4] q) => (bool d, float[?, 4] more, float[4] p2, float[4] q2) {{
            d = Identity (c)  new = Unsqueeze (p, first)  more = Concat <axis = 0> (all, new)
            p2 = Identity (q)  q2 = Identity (p) }}>
        sizes = Shape <end = 1> (x)  count = Squeeze (sizes)  none = SequenceEmpty ()
        items, sums, picked = Loop (count, yes, none) <body =
            outer (int64 i, bool c, seq(float[?]) old)
            => (bool d, seq(float[?]) new, float[4] sum, float[?] some) {{
            d = Identity (c)  own = Gather (x, i)  new = SequenceInsert (old, own)
            sum = Loop (i, , own) <body = inner (int64 j, bool e, float[4] s)
                => (bool f, float[4] s2) {{ f = Identity (e)  t = Tanh (own)  s2 = Add (s, t) }}>
            positive = Greater (v, zero)  some = Compress (own, positive) }}>
        joined = ConcatFromSequence <axis = 0> (items) }}"""
    folder = tuned(tmp_path, text, w=np.eye(4) - 0.2)
    x = np.random.default_rng(0).normal(size=(300, 4)).astype("f")
    v = np.float32([0.1, -0.2, 0.3, 0])
    calls = [
        dict(x=x[:n], v=v * scale, trips=k)
        for n, scale, k in [(5, 1, 3), (1, 9, 0), (300, 0.1, 2000)]
    ]
    model = assert_right(folder, *calls)
    assert model(x=x[:0], v=v, trips=np.array(1))["sums"].shape == (0, 4)


def test_a_recurrence_is_one_loop_however_many_its_steps_are(tmp_path):
    def text(steps):
        return f"""g (float[{steps}, 1, 8] x) => (y, h) {{
            y, h = LSTM <hidden_size = 16, direction = "bidirectional"> (x, w, r) }}"""

    rng = np.random.default_rng(0)
    weights = dict(w=rng.normal(0, 0.3, (2, 64, 8)), r=rng.normal(0, 0.3, (2, 64, 16)))
    calls = [dict(x=rng.normal(size=(steps, 1, 8)).astype("f")) for steps in (1, 9, 500)]
    model = assert_right(tuned(tmp_path, text("steps"), **weights), *calls)
    assert len(model.trace(calls[0])) == len(model.trace(calls[2]))
    file = onnx_nets.saved(tmp_path, text(5), **weights)
    plan = gt.tune(file, budget=0)
    assert len(plan.layers) <= len(model.plan.layers) + 2
    assert (
        plan.build(*gt.load_model(file)) and plan.check.error < 1e-5
    )  # a module has them written out


def test_withdrawn_ops(tmp_path):
    text = """g (float[2, 3] x) => (a, b, c, d, e, f, h, kept) {
        a = Affine <alpha = 2.0, beta = 1.0> (x)
        b = ParametricSoftplus <alpha = 2.0, beta = 3.0> (x)
        c = Scale <scale = 4.0> (x)  d = ScaledTanh <alpha = 2.0, beta = 3.0> (x)  e = FC (x, w, v)
        f = SpatialBN <epsilon = 1.0> (x, v, v, v, v)
        h = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0, 3.0], intercepts = [5.0]> (x)
        scores = Reshape (x, shape)  kept = AllClassNMS (boxes, scores, limit) }"""
    w = np.arange(9.0).reshape(3, 3)
    v = np.array([1.0, 2, 3])
    boxes = [[[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]]
    model = onnx_nets.from_text(text, w=w, v=v, boxes=boxes, shape=[1, 2, 3], limit=[9])
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.warns(gt.TunerWarning, match="not checked"):
        gt.tune(tmp_path / "net.onnx", budget=0, output=tmp_path)
    x = np.float32([[1, 2, -1], [0.5, -2, 3]])
    *floats, kept = gt.load(tmp_path)(x=x).values()
    softplus = 2 * np.logaddexp(0, 3 * x)
    normed = (x - v) / np.sqrt(v + 1) * v + v
    right = [
        2 * x + 1,
        softplus,
        4 * x,
        2 * np.tanh(3 * x),
        x @ w.T + v,
        normed,
        x @ v[:, None] + 5,
    ]
    assert_close(floats, right)
    assert kept.tolist() == [[0, 0, 1], [0, 1, 2], [0, 1, 0]]


def test_sorts_and_choices_in_plain_loops(tmp_path):
    """Written as a branch, this choice gets wrong vectors from GCC 12."""
    text = f"""g (float[n, 1, 3] x, int64[n, 2, 1] i, float[m] line)
        => (y, top, places, e, t) {NUMBERS} {{
        is_own = Equal (i, all)  y = Where (is_own, x, zero)  top, places = TopK (line, three)
        e = Exp (line)  t = Tanh (line) }}"""
    rng = np.random.default_rng(0)
    folder = tuned(tmp_path, text, all=[0, 1, 2])
    call = dict(x=rng.normal(size=(100, 1, 3)).astype("f"), i=rng.integers(0, 3, (100, 2, 1)))
    lines = rng.normal(size=999), np.zeros(99), np.arange(-99.0, 80), np.arange(50.0)[::-1] % 7
    model = assert_right(folder, *(call | {"line": line.astype("f")} for line in lines))
    line = np.float32(
        [np.nan, np.inf, -np.inf, -0.0, 88.7, 88.8, -103, -104, 1e-9, *np.linspace(-20, 20, 999)]
    )
    outputs = model(call, line=line)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(outputs["e"], np.exp(line), 4e-7, 2e-45)
    np.testing.assert_allclose(outputs["t"], np.tanh(line), 8e-7)
    assert outputs["places"].tolist() == [0, 1, 5]
