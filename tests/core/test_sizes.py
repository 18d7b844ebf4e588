"""Open sizes against plain integers, on seeded random formulas."""

import itertools
import operator
import random

import pytest

from tvm_graph_tuner_ext.graph.sizes import (
    Symbol,
    Undecided,
    at,
    at_least,
    at_most,
    ceil_div,
    equal,
    exact_quotient,
    known_factor,
    larger,
    nearest_allowed,
    parsed,
    smaller,
    stored,
    surely,
)

USUAL = {"n": (3,), "image:0": (8, 64)}
N, M = (Symbol(*pair).size for pair in USUAL.items())
POINTS = [dict(zip(USUAL, pair)) for pair in itertools.product([0, 1, 2, 3, 7, 32, 1001], repeat=2)]
OF_TWO = [operator.add, operator.sub, operator.mul, smaller, larger]
BY_A_NUMBER = [operator.floordiv, operator.mod, ceil_div]


def formula(rng, depth):
    """A function that serves for sizes and for integers alike."""
    if not depth:
        number = rng.randint(-3, 9)
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: number])
    left = formula(rng, depth - 1)
    if rng.random() < 0.4:
        divide = rng.choice(BY_A_NUMBER)
        divisor = rng.choice([1, 2, 2, 3, 4, 6, 32])
        return lambda n, m: divide(left(n, m), divisor)
    right = formula(rng, rng.randrange(depth))
    combine = rng.choice(OF_TWO)
    return lambda n, m: combine(left(n, m), right(n, m))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_said_of_a_size_holds_for_its_values(seed):
    rng = random.Random(seed)
    proved = 0
    for _ in range(150):
        function = formula(rng, rng.randint(1, 4))
        size = function(N, M)
        values = [function(*point.values()) for point in POINTS]
        assert [at(size, point) for point in POINTS] == values
        assert parsed(stored(size), USUAL) == size
        assert max(values) <= at_most(size)
        assert all(value % (known_factor(size) or 1) == 0 for value in values)
        for least in range(-2, 3):
            is_met = [not at(at_least(size, least, "").gap, point) for point in POINTS]
            assert is_met == [value >= least for value in values]
            if surely(size - least):
                proved += 1
                assert min(values) >= least
    assert proved > 100


def test_what_exporters_write_comes_to_one_form():
    assert ceil_div(N, 4) == ((N - 1) // 2 + 1 - 1) // 2 + 1
    assert N * M * 384 // (N * 12 * 32) == M
    assert exact_quotient(N * M + N, M + 1) == N and exact_quotient(N + 1, 2) is None
    assert surely(N - N // 2) and surely(larger(N, M) - smaller(M, 512))
    assert N + 1 > N and N != M


@pytest.mark.parametrize("ask", [int, range, lambda n: n > 3, lambda n: n / 2, lambda n: n**0.5])
def test_what_depends_on_the_value_is_not_guessed(ask):
    with pytest.raises(Undecided):
        ask(N)


@pytest.mark.parametrize("text", ["k", "n ** 2", "n.real", "open('x')", "16", "n +", "(" * 999])
def test_only_formulas_are_read(text):
    with pytest.raises(ValueError, match="is no formula"):
        parsed(text, USUAL)


def test_the_nearest_sizes_that_a_model_takes_are_found():
    needs = [equal(N % 32, 0, ""), at_least(2, M, "")]
    assert nearest_allowed(needs, {"n": 100, "image:0": 16000}, USUAL) == {"n": 96, "image:0": 2}
    assert nearest_allowed(needs, {"n": 100, "image:0": 1}, ["image:0"]) is None
