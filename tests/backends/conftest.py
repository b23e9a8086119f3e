"""Fixtures for the tests of the backends."""

import jax
import pytest

from jmoe.backends import registry
from jmoe.pallas_kernels.interpret import Interpreter


def pytest_ignore_collect(collection_path, config):
    """With `--on-device`, leaves out the files that run no kernel. Some build meshes on import."""
    if config.getoption("on_device") and collection_path.match("test_*.py"):
        return "interpreters" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    """With `--on-device`, keeps only the tests that run kernels and that the device can take."""

    def runs_on_device(item):
        needs_interpreter = "race" in item.originalname.split("_")
        lacks_devices = "two_devices" in item.originalname and jax.device_count() < 2
        return "interpreters" in item.fixturenames and not needs_interpreter and not lacks_devices

    if config.getoption("on_device"):
        items[:] = filter(runs_on_device, items)


@pytest.fixture
def interpreters(request):
    """Runs the Pallas kernels of a named backend in their interpreters, which look for races.

    With `--on-device` they run on the accelerator.
    """
    settings = Interpreter(True, request.config.getoption("dma"))
    with registry.interpreter(None if request.config.getoption("on_device") else settings):
        yield


@pytest.fixture
def with_numpy_backend(monkeypatch):
    """Adds the backend in `numpy_backend/`, after `xla`, so that only its name chooses it."""
    monkeypatch.setitem(registry.BACKENDS, "numpy", registry.load("numpy_backend"))
