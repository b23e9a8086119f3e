"""What is particular to the `hopper` and `tpu` backends, in their interpreters."""

import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend_suite import check_training
from helpers import PALLAS_BACKENDS, assert_close, normal
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice

import jmoe
from jmoe import reference
from jmoe.pallas_kernels.gpu.lowerable import call_rewritten
from jmoe.pallas_kernels.tpu import gather
from jmoe.utils import meshes

pytestmark = pytest.mark.usefixtures("interpreters")
HOPPER = pytest.param("hopper", marks=[*PALLAS_BACKENDS[1].marks, pytest.mark.newest])


@pytest.mark.parametrize("backend", ["tpu", HOPPER])
@pytest.mark.parametrize("recipe", [pytest.param(None, marks=pytest.mark.newest), "fp8_block"])
def test_tall_tiles_and_long_rows(backend, recipe, monkeypatch):
    """Hopper takes two warpgroups and wraps its ring within a tile. TPU gathers in the kernel."""
    fetches, fetch = [], gather.fetch
    monkeypatch.setattr(gather, "fetch", lambda *args: fetches.append(1) or fetch(*args))
    shape, sizes = (140, 136, {"tpu": 2000, "hopper": 600}[backend]), [261, 0, 3]
    if (backend, recipe) == ("tpu", None):  # Its weight gradients gather too, and each DMA is slow.
        shape, sizes = (40, 136, 2000), [70, 0]
    check_training(backend, shape, sizes, recipe=recipe)
    assert bool(fetches) == (backend == "tpu")


def test_block_scales_stay_outside_the_gemms_on_tpu7x(monkeypatch):
    """Folding them in, as older chips do, would round the operands to bfloat16."""
    monkeypatch.setattr(meshes, "target_device", lambda _: AbstractDevice("TPU7x", 1, "tpu"))
    x, w, sizes = normal(50, 300), normal(3, 392, 300), np.array([41, 0, 9])
    actual = jmoe.grouped_matmul(x, w, sizes, recipe="fp8_block", backend="tpu")
    assert_close(actual, reference.grouped_matmul(x, w, sizes, recipe="fp8_block"))


@pytest.mark.newest
def test_hoppers_own_erf():
    x = np.float32([*np.linspace(-6, 6, 2001), -3e38, 3e38, np.nan])
    (actual,) = call_rewritten(lambda x: [jax.lax.erf(x)], jnp.asarray(x))
    np.testing.assert_allclose(actual, list(map(math.erf, x)), atol=1e-6)


def test_both_cores_of_v5p_get_a_column_tile(monkeypatch):
    monkeypatch.setattr(meshes, "target_device", lambda _: AbstractDevice("TPU v5", 2, "tpu"))
    grids, call = [], pl.pallas_call

    def spy(*args, grid_spec, **keywords):
        grids.append(grid_spec.grid[0])
        return call(*args, grid_spec=grid_spec, **keywords)

    monkeypatch.setattr(pl, "pallas_call", spy)
    check_training("tpu", (9, 136, 256), [9, 0, 7])
    assert set(grids) == {2}


@pytest.mark.parametrize("backend", [HOPPER])
def test_a_missing_fence_is_reported_as_a_race(backend):
    # In a process of its own, because an interpreter's error can resurface in its next call.
    script = f"""
import jax.numpy as jnp, jmoe
from jax.experimental.pallas import mosaic_gpu
mosaic_gpu.commit_smem = lambda: None
ones = jnp.ones((1, 128, 128), jnp.bfloat16)
with jmoe.testing.interpret_kernels(detect_races=True):
    print(jmoe.grouped_matmul(ones[0], ones, jnp.array([128]), backend="{backend}"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(r"\brace\b", result.stderr, re.IGNORECASE)
