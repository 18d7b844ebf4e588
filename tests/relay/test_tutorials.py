"""The Relay notebooks run, and show what their text says."""

import re

from tests.support.notebooks import shown_by


def test_drop_in_tuners(tmp_path):
    text = shown_by("4_drop_in_tuners", tmp_path)
    assert re.search(r"stock DPTuner +(\d+→\d+ *){5}\nour DPTuner +(\d+→\d+ *){5}", text)


def test_opt_out_operators(tmp_path):
    text = shown_by("5_opt_out_operators", tmp_path)
    plain, carried = re.findall(r"stop_fusion +writes (\w+)", text)
    assert plain == "NCHW" and carried.endswith("c")
    assert "did you mean 'layout_transform'" in text and "reverse cannot carry" in text
    assert re.search(r"a graph input +False +True\na sum of parameters +True +False", text)


def test_passes_and_scope_rules(tmp_path):
    text = shown_by("6_passes_and_scope_rules", tmp_path)
    assert "'nn.batch_norm': 3" in text and "'nn.leaky_relu': 3" in text


def test_layouts_for_a_gpu(tmp_path):
    text = shown_by("7_layouts_for_a_gpu", tmp_path)
    assert "['NCHW', 'NCHW', 'NHWC', 'NHWC']" in text and "2 transforms in the module" in text
    assert re.search(r"would gain \d", text) and "USE_CUDA=ON" in text
