"""Fixtures for the tests of the compilers."""

import pytest


def pytest_collection_modifyitems(config, items):
    """Keeps, of the tests for the GPU compiler, those for the model that `--gpu` names."""

    def is_kept(item):
        marker = item.get_closest_marker("gpu_compiler")
        return marker is None or config.getoption("gpu") in marker.args

    items[:] = filter(is_kept, items)


@pytest.fixture
def compiler(request, tmp_path, monkeypatch):
    """A `gpu_checks.Compiler` for the model that `--gpu` names."""
    from gpu_checks import Compiler

    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    return Compiler(request.config.getoption("gpu"), tmp_path)
