"""The graph in a report: what is folded, where it is drawn, and the reasons that it gives."""

import itertools
import random
from dataclasses import replace

import pytest

from tests.support.plans import A, B, conv, kernel, move, op, plan_of
from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.report import diagram, layered
from tvm_graph_tuner_ext.report.boxes import boxes_of
from tvm_graph_tuner_ext.report.repeats import folded
from tvm_graph_tuner_ext.report.steps import duration, steps_of, why_not_fastest


def outline(layers, conversions=()):
    boxes = boxes_of(plan_of(layers, conversions))
    names = ["+".join(x.op.removeprefix("nn.") for x in b.layers) or b.kind for b in boxes]
    return [(name, *map(boxes.index, box.inputs)) for name, box in zip(names, boxes)]


def test_a_residual_add_joins_the_longer_branch():
    layers = [conv(), conv(0), op("nn.relu", 1), conv(2), conv(0), op("add", 3, 4)]
    assert outline([*layers, op("nn.relu", 5)]) == [
        ("input",),
        ("conv2d", 0),
        ("conv2d+relu", 1),
        ("conv2d", 1),
        ("conv2d+add+relu", 2, 3),
        ("output", 4),
    ]


def test_swish_folds_but_nothing_folds_across_a_transform():
    layers = [conv(), op("sigmoid", 0), op("multiply", 0, 1), op("nn.relu", 2, layout=B)]
    assert outline(layers, [move(A, B, 2, 3), move(B, "NCHW", 3, 4)]) == [
        ("input",),
        ("conv2d+sigmoid+multiply", 0),
        ("transform", 1),
        ("relu", 2),
        ("transform", 3),
        ("output", 4),
    ]


def test_shared_and_written_transforms_are_drawn_once():
    layers = [op("layout_transform", layout=B), conv(0), conv(0), op("concatenate", 1, 2)]
    conversions = [move("NCHW", B, None, 0), move(B, A, 0, 1, 2)]
    assert outline(layers, conversions)[1:5] == [
        ("transform", 0),
        ("transform", 1),
        ("conv2d", 2),
        ("conv2d", 2),
    ]
    steps = steps_of(boxes_of(plan_of(layers, conversions)))
    assert [step.conversions for step in steps] == [conversions, []]


def test_a_transform_counts_with_its_reader_when_folding_reorders_layers():
    layers = [conv(), conv(0), conv(1), conv(0), op("add", 2, 3)]
    conversion = move(A, B, 1, 2)
    steps = steps_of(boxes_of(plan_of(layers, [conversion])))
    assert [(len(s.box.layers), s.conversions) for s in steps[2:]] == [(1, []), (2, [conversion])]


def test_reshapes_and_scalar_arithmetic_get_no_box():
    scalar = replace(op("divide", 0), shape=(), seconds=1e-6)
    layers = [conv(), op("reshape", 0), scalar, conv(1, 2), op("reshape", 3)]
    assert outline(layers) == [("input",), ("conv2d", 0), ("conv2d", 1), ("output", 2)]
    assert sum(step.seconds for step in steps_of(boxes_of(plan_of(layers)))) == pytest.approx(
        2.01e-4
    )


def test_a_repeated_block_is_drawn_once_with_its_count():
    layers = [op("nn.softmax"), op("take")]
    for _ in range(5):  # each reads the block before it twice, and all read the first layer
        last = len(layers) - 1
        layers += [conv(last), op("matmul", last + 1, 0), op("concatenate", last, last + 2)]
    layers.append(op("sort", len(layers) - 1))
    drawn, blocks = folded(boxes_of(plan_of(layers)))
    inputs = [[drawn.index(source) for source in box.inputs] for box in drawn]
    assert inputs == [[], [0], [0], [2], [3, 1], [2, 4], [5], [6]]
    assert blocks == dict.fromkeys(drawn[3:6], (5, 17)) and drawn[6].number == 18


def test_like_layers_that_are_wired_differently_are_no_repeats():
    drawn, blocks = folded(boxes_of(plan_of([conv(), op("sort", 0), conv(1), op("sort", 0)])))
    assert not blocks and sum(bool(box.layers) for box in drawn) == 4


def random_plan(rng):
    layers = []
    conversions = []
    for i in range(rng.randint(1, 40)):
        inputs = tuple(rng.sample(range(max(0, i - 5), i), min(i, rng.choice([0, 1, 1, 1, 2, 3]))))
        layers.append(rng.choice([conv(*inputs), op("add", *inputs), op("concatenate", *inputs)]))
        conversions += [move(A, B, j, i) for j in inputs if rng.random() < 0.2]
    return plan_of(layers, conversions)


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_is_drawn_whole_with_no_overlap(seed):
    plan = random_plan(random.Random(seed))
    boxes = boxes_of(plan)
    assert sum(len(box.layers) for box in boxes) == len(plan.layers)
    assert sum(box.kind == "transform" for box in boxes) == len(plan.conversions)
    total = sum(step.seconds for step in steps_of(boxes))
    assert total == pytest.approx(plan.kernel_seconds + plan.transform_seconds)

    drawn, blocks = folded(boxes)
    assert sum(blocks[box].times if box in blocks else 1 for box in drawn) == len(boxes)
    assert not diagram.columns_of(drawn)[1]

    columns, left_out = diagram.columns_of(boxes)
    assert [p.box for c in columns for p in c.boxes if not p.repeated] == boxes and not left_out
    assert sum(len(c.edges) for c in columns) == sum(len(box.inputs) for box in boxes)
    for column in columns:
        for a, b in itertools.combinations(column.boxes, 2):
            assert a.y != b.y or abs(a.x - b.x) > (a.width + b.width) / 2
            assert a.box not in b.box.inputs or a.y < b.y
        assert all(p.width / 2 < p.x < column.width - p.width / 2 for p in column.boxes)


def centres(layers):
    (column,), _ = diagram.columns_of(boxes_of(plan_of(layers)))
    return [placed.x - column.boxes[0].x for placed in column.boxes[1:-1]]


def test_a_trunk_is_straight_and_a_fork_is_centred():
    assert centres([conv(), conv(0), conv(1), op("concatenate", 0, 2)]) == [0] * 4
    fork = [conv(), conv(0), conv(0), conv(2), op("concatenate", 1, 3)]
    assert centres(fork)[:4] == [0, -80, 80, 80]


def test_rows_are_reordered_to_undo_a_crossing():
    # Points 1 and 3 share a reader, so 2 cannot stay between them.
    links = [(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (3, 4)]
    xs = layered.place([0, 1, 1, 1, 2, 2], [10] * 6, links, gap=2)
    assert sorted(xs[1:4]) == [5, 17, 29] and xs[2] != 17
    assert (xs[2] > xs[1]) == (xs[5] > xs[4])


def test_a_deep_chain_stands_in_columns_of_like_height():
    columns, _ = diagram.columns_of(boxes_of(plan_of([conv(), *map(conv, range(99))])))
    sizes = [len(column.boxes) for column in columns]
    assert len(sizes) > 3 and max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("inputs", [lambda i: [i], lambda i: [0], lambda i: {0, i}])
def test_deep_wide_and_tangled_graphs_stop_at_the_limit(inputs):
    boxes = boxes_of(plan_of([conv(), *(conv(*inputs(i)) for i in range(5000))]))
    columns, left_out = diagram.columns_of(boxes)
    drawn = sum(not placed.repeated for column in columns for placed in column.boxes)
    assert 50 < drawn <= diagram.MAX_POINTS and drawn + left_out == len(boxes)


def test_layers_out_of_order_are_refused():
    with pytest.raises(TunerError, match="out of order"):
        boxes_of(plan_of([conv(1), conv(0)]))


def reason(fastest, conversions=(), more=(), optimal=True):
    plan = plan_of([conv(), conv(0, fastest=fastest), conv(1), *more], conversions)
    return why_not_fastest(next(box for box in boxes_of(plan) if box.number == 2), optimal)


def test_reasons_name_the_layouts_that_clash():
    assert reason(kernel()) is None and reason(kernel(B, B)) is None  # a tie
    assert reason(kernel(B, A, 9e-5)).startswith(
        "It would save 10.0 µs, but reads NCHW16c, where its input is NCHW8c. Transforms"
    )
    assert "but writes NCHW16c, where what follows takes NCHW8c." in reason(kernel(A, B, 9e-5))
    assert "no cheaper plan" in reason(kernel(B, A, 9e-5), optimal=False)
    # Another reader already pays for a copy of the input, so only the output clashes.
    shared = reason(kernel(B, B, 9e-5), [move(A, B, 0, 3)], [conv(0, chosen=kernel(B))])
    assert "reads" not in shared and "writes NCHW16c" in shared


def test_durations_keep_three_digits():
    texts = [duration(s) for s in (0, 1.234e-6, 9.9996e-4, 0.01234, 2)]
    assert texts == ["0.00 µs", "1.23 µs", "1.00 ms", "12.3 ms", "2000 ms"]
