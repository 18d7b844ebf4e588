"""Programs and command lines that follow the manual of release 0.2 still mean the same."""

import json
from pathlib import Path

import pytest

from tests.conftest import IR
from tests.support.public_api import commands, describe, resolve

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/release-0.2/api.json").read_text())
NAMES = RELEASED["any"] | RELEASED[IR]
WORKLOAD = NAMES.pop("kernels.spec:Workload")


def assert_takes_the_same_calls(now, then):
    by_position = [p for p in then if p[1] != "KEYWORD_ONLY"]
    assert now[: len(by_position)] == by_position
    assert all(p in now for p in then)
    assert all(p in then or p[2] != "required" or p[1].startswith("VAR_") for p in now)


@pytest.mark.parametrize("path", NAMES)
def test_a_public_name(path):
    members = describe(resolve(path))
    assert members.keys() >= NAMES[path].keys()
    for name, parameters in NAMES[path].items():
        if parameters is not None:
            assert_takes_the_same_calls(members[name], parameters)


def test_a_workload_takes_a_convs_parameters():
    """The manual gives its number types by keyword alone."""
    conv = resolve("kernels.spec:Workload")("conv2d", (1, 8, 4, 4), 8, window=(3, 3))
    members = describe(type(conv))
    assert members.keys() >= WORKLOAD.keys()
    *by_position, (name, _, default) = WORKLOAD["()"]
    assert_takes_the_same_calls(members["()"], [*by_position, [name, "KEYWORD_ONLY", default]])


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command(name):
    now = commands()[name]
    then = RELEASED["commands"][name]
    assert now.items() >= then.items()
    assert "required" not in [default for flag, default in now.items() if flag not in then]
