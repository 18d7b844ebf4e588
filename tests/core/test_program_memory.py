import itertools
import random

import numpy as np
import pytest

from tvm_graph_tuner_ext.codegen.memory import ALIGNMENT, place_temporaries, write_weights
from tvm_graph_tuner_ext.codegen.program import Buffer, BufferView, KernelCall, Program


def tensor(number, size, kind="temporary"):
    return BufferView(Buffer(kind, number, size), (size,), "uint8")


def program_of(rows):
    return Program(steps=[KernelCall(tuple(row), "symbol", "op") for row in rows])


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_overlap(seed):
    rng = random.Random(seed)
    tensors = [tensor(i, rng.choice([0, 1, 64, 100, 5000])) for i in range(40)]
    rows = [[*rng.sample(tensors[max(i - 8, 0) : i], min(i, 2)), x] for i, x in enumerate(tensors)]
    offsets, total = place_temporaries(program_of(rows))
    last = {x: time for time, row in enumerate(rows) for x in row}
    for early, late in itertools.combinations(tensors, 2):
        (a, a_end), (b, b_end) = ((at := offsets[x.buffer], at + x.bytes) for x in (early, late))
        assert a % ALIGNMENT == 0 and max(a_end, b_end) <= total
        assert last[early] < late.buffer.number or max(a, b) >= min(a_end, b_end)


def test_a_chain_takes_turns_in_two_places():
    program = program_of(itertools.pairwise(tensor(i, 128) for i in range(9)))
    assert place_temporaries(program).bytes == 256
    assert str(program).splitlines()[0] == "op(temporary0: uint8[128], temporary1: uint8[128])"


def test_equal_weights_are_written_once(tmp_path):
    arrays = [np.full(3, value, "uint8") for value in (1, 2, 1)]
    weights = {tensor(i, 3, "weight").buffer: array.copy for i, array in enumerate(arrays)}
    offsets, total = write_weights(Program(weights=weights), tmp_path / "weights")
    assert (list(offsets.values()), total) == ([0, 64, 0], 128)
    assert (tmp_path / "weights").read_bytes()[64:68] == b"\2\2\2\0"
