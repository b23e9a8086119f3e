"""The dry run of `benchmarks.gpu.kernels`, which must work on the day that a GPU is at hand."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from benchmarks.common.worker import Worker
from jmoe.pallas_kernels.hopper import MINIMUM_JAX

ROOT = Path(__file__).parents[2]
PEERS_ON_GPU = ("ragged_dot_mgpu", "torch grouped_mm")


@pytest.mark.skipif(
    jax.version.__version_info__ < MINIMUM_JAX, reason="needs a newer jax: make test-kernels"
)
def test_dry_run_of_the_hopper_benchmark():
    command = [sys.executable, "-m", "benchmarks.gpu.kernels", "--dry-run"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    errors = {row[1]: row[2] for row in rows}
    recipes = ["jmoe bfloat16", "jmoe fp8_block"]
    tiled = [f"{name}, tiles 128 x 64" for name in recipes]
    checked = {"jmoe hopper", "lax.ragged_dot", *recipes, *tiled}
    assert errors.keys() - checked == {"dense matmul", "jmoe xla", *PEERS_ON_GPU}
    assert all(float(errors[name]) < 1e-2 for name in checked)
    assert errors["ragged_dot_mgpu"].startswith("FAILED")  # It cannot run on a CPU.


def test_a_hang_or_a_crash_stops_only_its_case():
    worker = Worker()
    assert worker.call(functools.partial(time.sleep, 60), 0.1) == "FAILED: timed out"
    assert worker.call(functools.partial(os._exit, 1), 60) == "FAILED: its process died"
    assert worker.call(functools.partial(int, "7"), 60) == 7
    worker.stop()
