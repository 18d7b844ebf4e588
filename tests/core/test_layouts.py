import numpy as np
import pytest

from tvm_graph_tuner_ext import Transform, TunerError
from tvm_graph_tuner_ext.graph.layouts import from_layout, physical_shape, to_layout


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "CHWN", "NCHW1c", "NCHW3c", "NHWC2c"])
def test_there_and_back(layout):
    array = np.arange(2 * 6 * 4 * 5).reshape(2, 6, 4, 5)
    assert to_layout(array, layout).shape == physical_shape(array.shape, layout)
    assert np.array_equal(from_layout(to_layout(array, layout), layout), array)


def test_a_block_holds_neighbouring_channels():
    array = np.arange(6 * 4).reshape(1, 6, 2, 2)
    assert to_layout(array, "NCHW3c")[0, 1, 0, 1].tolist() == array[0, 3:, 0, 1].tolist()


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((1, 6, 2), "NHWC", "NCHW shape"),
        ((1, 6, 2, 2), "NCHW4c", "divide"),
        ((1,) * 4, "NCCW", "unknown"),
    ],
)
def test_an_impossible_transform(shape, layout, message):
    with pytest.raises(TunerError, match=message):
        Transform(shape, "NCHW", layout)
