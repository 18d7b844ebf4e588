"""Random ops draw afresh wherever they run, and a check gives the reference the same draws."""

import os

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.boards import two_boards
from tests.support.served import tuned

NUMBERS = "<bool yes = {1}, int64 three = {3}, int64 twenty = {20}>"
RANDOM = """g (float[n, 3] odds) => (a, b, c, d, seeded) {
    a = RandomNormal <shape = [4000], mean = 1.0, scale = 2.0> ()
    b = RandomUniformLike <low = -1.0, high = 3.0> (odds)
    p = Sigmoid (odds)  c = Bernoulli (p)  d = Multinomial <sample_size = 5> (odds)
    seeded = RandomUniform <shape = [6], seed = 7.0> () }"""
ODDS = {"odds": np.log(np.tile(np.float32([1, 3, 4]), (2000, 1)))}


@pytest.fixture(scope="module")
def drawing(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("random"), RANDOM)


def test_draws_are_checked_and_have_their_distributions(drawing):
    model = gt.load(drawing, seed=1)
    assert model.plan.check.reference.startswith("ONNX Runtime") and model.plan.check.error < 1e-5
    a, b, c, d, _ = model(ODDS).values()
    assert (a.mean(), a.std(), np.mean(abs(a - 1) < 2)) == pytest.approx((1, 2, 0.683), 0.1)
    assert (b.min(), b.mean(), b.max()) == pytest.approx((-1, 1, 3), 0.06)
    assert c.mean(0) == pytest.approx([1 / 2, 3 / 4, 4 / 5], 0.08)
    assert np.bincount(d.ravel()) / d.size == pytest.approx([1 / 8, 3 / 8, 4 / 8], 0.08)
    assert abs(np.corrcoef(a[:-1], a[1:])[0, 1]) < 0.06 > abs(np.corrcoef(a, b.flat[:4000])[0, 1])


def test_each_call_draws_afresh_and_a_seed_repeats_them(drawing):
    def draws(name, **options):
        model = gt.load(drawing, **options)
        return [tuple(model(ODDS)[name][:6]) for _ in range(2)]

    assert draws("a", seed=5) == draws("a", seed=5)
    assert len({*draws("a"), *draws("a"), *draws("a", seed=5), *draws("a", seed=6)}) == 8
    assert draws("seeded") == draws("seeded", seed=5) and len(set(draws("seeded"))) == 2
    with pytest.raises(gt.TunerError, match="seed is -1"):
        gt.load(drawing, seed=-1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_draw_other_numbers(drawing):
    model = gt.load(drawing)
    reading, writing = os.pipe()
    if not os.fork():
        os.write(writing, model(ODDS)["a"][:8].tobytes())
        os._exit(0)
    assert len(theirs := os.read(reading, 32)) == 32 and theirs != model(ODDS)["a"][:8].tobytes()
    os.wait()


LOOP = """Loop ({0}, yes) <body = b (int64 i, bool c) => (bool d, float[5] row) {{
    d = Identity (c)  row = RandomUniformLike (x) }}>"""
SCAN = """Scan ({0}) <num_scan_inputs = 1, body = b (float[5] item) => (float[5] row) {{
    row = RandomUniformLike (item) }}>"""
NOISE = """<domain: "own", opset_import: ["": 14]>
    noise <scale: float = 2.0> (a) => (b) { b = RandomNormalLike <scale: float = @scale> (a) }
    <domain: "own", opset_import: ["": 18, "own": 1]>
    twice (a) => (b) { p = own.noise (a)  q = own.noise (a)  b = Concat <axis = 0> (p, q) }"""
# Each with its opset, and how many numbers it draws.
REPEATED = {
    "a loop": (f"y = {LOOP.format('twenty')}", 18, 100),
    "a loop that is written out": (f"y = {LOOP.format('three')}", 18, 15),
    "a loop of an old opset": (
        """last, y = Loop (twenty, yes, x) <body = b (int64 i, bool c, float[5] old)
            => (bool d, float[5] new, float[5] row) {
            d = Identity (c)  row = RandomUniformLike (old)  new = Add (old, row) }>""",
        8,
        100,
    ),
    "two loops with the same names": (
        f"p = {LOOP.format('twenty')}  q = {LOOP.format('twenty')}  y = Concat <axis = 0> (p, q)",
        18,
        200,
    ),
    "a loop in a loop": (
        f"""y = Loop (twenty, yes) <body = b (int64 j, bool e) => (bool f, float[3, 5] rows) {{
            f = Identity (e)  rows = {LOOP.format("three")} }}>""",
        18,
        300,
    ),
    "a scan": (f"y = {SCAN.format('many')}", 18, 30),
    "a scan that is written out": (f"y = {SCAN.format('few')}", 9, 10),
    "a scan with a batch": ("y = " + SCAN.format('"", batch'), 8, 60),
    "a map of a sequence": (
        """items = SequenceConstruct (x, x, x)
        drawn = SequenceMap (items) <body = b (float[5] item) => (float[5] row) {
            row = RandomUniformLike (item) }>
        y = ConcatFromSequence <axis = 0> (drawn)""",
        18,
        15,
    ),
    "functions": (
        "p = own.twice (x)  q = own.noise <scale = 5.0> (x)  y = Concat <axis = 0> (p, q)",
        18,
        15,
    ),
    "a function in a loop": (
        """y = Loop (twenty, yes) <body = b (int64 i, bool c) => (bool d, float[10] row) {
            d = Identity (c)  row = own.twice (x) }>""",
        18,
        200,
    ),
    "doubles": (
        "wide = Cast <to = 11> (x)  p = RandomNormalLike (wide)  q = RandomNormalLike (p)"
        "  y = Concat <axis = 0> (p, q)",
        18,
        10,
    ),
}


@pytest.mark.parametrize("case", REPEATED)
def test_each_run_of_an_op_draws_afresh_and_is_checked(case, tmp_path):
    nodes, opset, count = REPEATED[case]
    shapes = dict(x=(5,), few=(2, 5), many=(6, 5), batch=(2, 6, 5))
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    text = f"g ({inputs}) => (y) {NUMBERS} {{ {nodes} }} {NOISE if 'own.' in nodes else ''}"
    proto = onnx_nets.from_text(text, opset)
    proto.opset_import.add(domain="own", version=1)
    onnx.save(proto, tmp_path / "net.onnx")
    plan = gt.tune(tmp_path / "net.onnx", budget=0, output=tmp_path / "out")
    assert plan.check.reference.startswith("ONNX Runtime") and plan.check.error < 1e-5
    model = gt.load(tmp_path / "out", seed=1)
    outputs = model({name: np.ones(shape, "f") for name, shape in shapes.items()})
    assert outputs["y"].size == count
    assert len(np.unique(outputs["y"].reshape(-1, 5), axis=0)) == count // 5


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_multinomial_of_an_old_opset_is_checked(opset, tmp_path):
    text = "g (float[n, 7] odds) => (y) { y = Multinomial <sample_size = 5> (odds) }"
    onnx.save(onnx_nets.from_text(text, opset), tmp_path / "net.onnx")
    check = gt.tune(tmp_path / "net.onnx", budget=0, output=tmp_path / "out").check
    assert check.reference.startswith("ONNX Runtime") and not (check.tipped or check.remark)


def test_a_loop_that_ends_by_chance_is_checked(tmp_path):
    text = f"""g (float[2] x) => (y) {NUMBERS} {{
        y = Loop ("", yes) <body = b (int64 i, bool c) => (bool d, float[2] row) {{
            row = RandomNormalLike (x)  odds = Constant <value = float {{0.9}}> ()
            d = Bernoulli <dtype = 9> (odds) }}> }}"""
    model = gt.load(tuned(tmp_path, text), seed=1)
    assert model.plan.check.reference.startswith("ONNX Runtime")
    steps = [len(model(x=np.ones(2, "f"))["y"]) for _ in range(2000)]
    assert np.mean(steps) == pytest.approx(10, 0.1)


def test_neighbouring_seeds_calls_steps_and_places_are_unrelated(tmp_path):
    text = f"""g (float[5] x, int64 steps) => (y) {NUMBERS} {{ y = {LOOP.format("steps")} }}"""
    folder = tuned(tmp_path, text)
    arguments = dict(x=np.ones(5, "f"), steps=np.array(1 << 14))
    first, second = (gt.load(folder, seed=seed) for seed in (0, 1))
    y, next_call, next_seed = (model(arguments)["y"] for model in (first, first, second))
    neighbours = np.hstack([y[:-1], y[1:], next_call[1:], next_seed[1:]])
    digits = (neighbours * 2**24).astype("int64")[..., None] >> np.arange(24) & 1
    signs = np.hstack([digits.reshape(len(digits), -1) * 2 - 1, np.ones((len(digits), 1))])
    correlations = signs.T @ signs / len(signs) - np.eye(signs.shape[1])
    assert abs(correlations).max() < 5.5 / len(signs) ** 0.5  # in standard deviations
    repeats = y.size - len(np.unique(y))
    assert repeats == pytest.approx(y.size**2 / 2 / 2**24, 0.25)


def test_boards_check_late_outputs_on_the_same_draws(tmp_path):
    text = f"""g (float[30] x) => (y) {NUMBERS} {{
        noise = RandomNormalLike (x)  over = Greater (noise, x)  y = Compress (noise, over) }}"""
    with two_boards(tmp_path) as (name, _):
        file = onnx_nets.saved(tmp_path, text)
        plan = gt.tune(file, budget=1, device=name, threads=1, output=tmp_path / "out")
    assert plan.check.reference.startswith("ONNX Runtime") and plan.timing.tuned > 0
