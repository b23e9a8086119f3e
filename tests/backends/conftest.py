"""Fixtures for the tests of the backends."""

import pytest

from jmoe.backends import registry
from jmoe.pallas_kernels.interpret import Interpreter


@pytest.fixture
def interpreters(request):
    """Runs the Pallas kernels of a named backend in their interpreters, which look for races."""
    with registry.interpreter(Interpreter(True, request.config.getoption("dma"))):
        yield


@pytest.fixture
def with_numpy_backend(monkeypatch):
    """Adds the backend in `numpy_backend/`, after `xla`, so that only its name chooses it."""
    monkeypatch.setitem(registry.BACKENDS, "numpy", registry.load("numpy_backend"))
