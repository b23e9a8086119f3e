"""Sets up JAX for the whole suite, and defines the suite's command-line options."""

import collections
import gc
import os
from contextlib import nullcontext
from importlib.metadata import version

OUTER_ENVIRONMENT = {name: os.environ.get(name, "") for name in ("JAX_PLATFORMS", "XLA_FLAGS")}
# These flags more than halve the time of compiling. Any XLA_FLAGS in the environment, even an empty
# one, replaces them. All flags must be set before JAX starts a backend.
quick = "--xla_backend_optimization_level=0"
if version("jaxlib") == "0.10.2":
    quick += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=8",
        "--xla_cpu_collective_call_terminate_timeout_seconds=120",
        os.environ.get("XLA_FLAGS", quick),
    ]
)
# Idle threads of NumPy and PyTorch spin, which takes a core from the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.set_threshold(100_000)  # Tracing makes millions of objects, and little garbage.

import jax
import pytest
import quick_callbacks
from hypothesis import HealthCheck, settings

from jmoe.backends.cpu import library

settings.register_profile(
    "jmoe", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("jmoe")
quick_callbacks.install()


def pytest_addoption(parser):
    parser.addoption(
        "--dma",
        choices=("on_wait", "eager"),
        default="on_wait",
        help="when the TPU interpreter carries out a DMA",
    )
    parser.addoption("--exhaustive", action="store_true", help="also run the tests so marked")
    parser.addoption("--fuzzed-files", type=int, help="fuzz the readers with so many new files")
    parser.addoption("--combinations", type=int, help="how many random combinations to run")
    parser.addoption("--first-seed", type=int, default=0, help="the first combination's seed")
    parser.addoption("--gpu", default="h100", help="the model of GPU to compile for")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--on-device", action="store_true", help="run kernels on the accelerator, not interpreted"
    )
    parser.addoption(
        "--require-cpu", action="store_true", help="fail if the CPU kernels cannot be used"
    )
    parser.addoption(
        "--without-cpu", action="store_true", help="hide the CPU kernels, so that auto takes xla"
    )


def pytest_configure(config):
    if config.getoption("on_device"):
        os.environ.update(OUTER_ENVIRONMENT)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
        jax.config.update("jax_platforms", OUTER_ENVIRONMENT["JAX_PLATFORMS"] or None)
        if jax.default_backend() == "cpu":
            raise pytest.UsageError("jax finds no accelerator; leave out --on-device to interpret")
    if config.getoption("without_cpu"):
        library.load = lambda: library.Library(failure="--without-cpu hides its kernels")
    elif config.getoption("require_cpu") and (failure := library.load().failure):
        raise pytest.UsageError(f"backend 'cpu' is required, but {failure}")


def pytest_generate_tests(metafunc):
    if "combination_seed" in metafunc.fixturenames:
        option = metafunc.config.getoption
        count = option("combinations") or (100 if option("exhaustive") else 8)
        first = option("first_seed")
        metafunc.parametrize("combination_seed", range(first, first + count))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    outcomes = (dict(report.user_properties).get("combination") for report in reports)
    for outcome, count in collections.Counter(filter(None, outcomes)).items():
        terminalreporter.write_line(f"{count} random combinations {outcome}")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome = "failed"
    return report


@pytest.fixture
def backend(request):
    """Turns an indirect parameter such as "cpu-avx2" into "cpu", and forces the instruction set."""
    name, _, instruction_set = request.param.partition("-")
    with library.forced_instruction_set(instruction_set) if instruction_set else nullcontext():
        yield name


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Frees a file's executables, since each maps memory and Linux limits a process's mappings."""
    yield
    jax.clear_caches()
