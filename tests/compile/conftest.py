"""Fixtures for the tests of the compilers."""

import pytest


def pytest_collection_modifyitems(config, items):
    """Keeps, of the tests for the GPU compiler, those for the model that `--gpu` names."""

    def is_kept(item):
        marker = item.get_closest_marker("gpu_compiler")
        return marker is None or config.getoption("gpu") in marker.args

    items[:] = filter(is_kept, items)


@pytest.fixture
def compiler(request, capfd, monkeypatch):
    """A `gpu_checks.Compiler` for the model that `--gpu` names."""
    from gpu_checks import PRINTING, Compiler

    for name in PRINTING:
        monkeypatch.setenv(name, "1")
    return Compiler(request.config.getoption("gpu"), capfd)
