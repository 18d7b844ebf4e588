import pytest

from tests.support.served import BRANCH, MIXED, OPEN, tuned


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """A tuned folder, which no test may change."""
    return tuned(tmp_path_factory.mktemp("mixed"), MIXED)


@pytest.fixture(scope="session")
def branch(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("branch"), BRANCH)


@pytest.fixture(scope="session")
def opened(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("opened"), OPEN)
