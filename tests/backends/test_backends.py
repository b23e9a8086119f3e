"""The one suite that every backend passes. The Pallas ones run in their interpreters."""

import math
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    BACKENDS,
    PALLAS_BACKENDS,
    all_finite,
    assert_close,
    assert_within,
    make_layer,
    normal,
    random_routing,
    random_weights,
    rare,
    with_gradients,
)
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice, Mesh

import jmoe
from jmoe import reference
from jmoe.backends import registry
from jmoe.pallas_kernels.hopper.lowerable import call_rewritten
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.pallas_kernels.tpu import gather
from jmoe.quant import FP8_BLOCK, FP8_CHANNEL, FP8_TILE, MXFP4, MXFP8, Recipe
from jmoe.testing import tolerance
from jmoe.utils import meshes

BF16 = jnp.bfloat16
each_backend = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
each_kernel = pytest.mark.parametrize("backend", PALLAS_BACKENDS)
each_recipe = pytest.mark.parametrize("recipe", [None, "fp8_block"])


@pytest.fixture(autouse=True)
def _interpreters(request):
    with registry.interpreter(Interpreter(True, request.config.getoption("dma"))):
        yield


def ids_with_sizes(sizes, num_tokens):
    ids = np.full(2 * num_tokens, -1, np.int32)
    ids[: sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng(0).permutation(ids).reshape(num_tokens, 2)


def check_training(backend, shape, all_sizes, *, weigh_inputs=False, biases=False, **options):
    """One compiled step meets each list of group sizes, with NaN wherever nothing may be read."""
    (t, i, h), e = shape, len(all_sizes[0])
    ours = jax.jit(with_gradients(jmoe.fused_moe, backend=backend, **options))
    plain = jax.jit(with_gradients(reference.fused_moe, **options))
    gated = options.get("activation") not in ("relu2", "gelu")
    slot_weights = random_routing(t, e, 2).weights
    for sizes in all_sizes:
        clean = (
            normal(t, h, dtype=BF16, scale=4 if biases else 1),
            jmoe.Routing(ids_with_sizes(sizes, t), slot_weights, weigh_inputs=weigh_inputs),
            random_weights(e, i, h, dtype=BF16, gated=gated, biases=biases),
            normal(t, h, seed=1, dtype=BF16),
        )
        x, routing, weights, cotangent = dirty = jax.tree.map(np.copy, clean)
        empty = routing.expert_ids < 0
        x[empty.all(axis=1)] = cotangent[empty.all(axis=1)] = routing.weights[empty] = np.nan
        for w in jax.tree.leaves(weights):
            w[np.array(sizes) == 0] = np.nan
        actual = ours(*dirty)
        assert_within(actual, plain(*clean), tolerance(BF16, options.get("recipe")))
    return actual, lambda: ours(*clean)


@each_backend
@each_recipe
def test_awkward_groups_and_sizes(backend, recipe):
    all_sizes = [0, 0, 0, 140], [3, 129, 0, 8], [0, 0, 0, 0], [1, 0, 33, 2]
    actual, without_nan = check_training(backend, (70, 136, 160), all_sizes, recipe=recipe)
    chex.assert_trees_all_equal(actual, without_nan())


@each_kernel
@each_recipe
def test_tall_tiles_and_long_rows(backend, recipe, monkeypatch):
    """Hopper takes two warpgroups and wraps its ring within a tile. TPU gathers in the kernel."""
    fetches, fetch = [], gather.fetch
    monkeypatch.setattr(gather, "fetch", lambda *args: fetches.append(1) or fetch(*args))
    shape, sizes = (140, 136, {"tpu": 2000, "hopper": 600}[backend]), [261, 0, 3]
    if (backend, recipe) == ("tpu", None):  # Its weight gradients gather too, and each DMA is slow.
        shape, sizes = (40, 136, 2000), [70, 0]
    check_training(backend, shape, [sizes], recipe=recipe)
    assert bool(fetches) == (backend == "tpu")


@each_backend
@pytest.mark.parametrize(
    ("activation", "recipe", "weigh_inputs"),
    [
        ("gpt_oss", "fp8_block_ue8m0", False),
        ("relu2", None, True),
        rare("geglu", "fp8_channel", False),
    ],
)
def test_biases_and_other_activations(backend, activation, recipe, weigh_inputs):
    options = {"activation": activation, "recipe": recipe, "weigh_inputs": weigh_inputs}
    check_training(backend, (9, 40, 72), [[9, 0, 7]], biases=True, **options)


@pytest.mark.parametrize("backend", BACKENDS[1:], indirect=True)
@pytest.mark.parametrize("recipe", [rare("fp8_tensor"), "mxfp4"])
def test_other_recipes(backend, recipe):
    check_training(backend, (24, 136, 160), [[30, 0, 11]], recipe=recipe)


@each_backend
@pytest.mark.parametrize(
    "recipe",
    [
        *(
            rare(Recipe(w, FP8_TILE), unless=w != FP8_TILE)
            for w in (FP8_BLOCK, FP8_CHANNEL, FP8_TILE)
        ),
        *(rare(Recipe(w), unless=w != FP8_CHANNEL) for w in (FP8_BLOCK, FP8_CHANNEL, MXFP8)),
        rare(Recipe(MXFP4)),
    ],
    ids=str,
)
def test_one_token_and_none_with_frozen_codes(backend, recipe):
    quantize = jax.jit(lambda w: jmoe.quant.quantize(w, recipe.weights))
    weights = jax.tree.map(quantize, random_weights(4, 136, 160))
    x, routing = normal(1, 160, dtype=BF16), random_routing(1, 4, 2)
    options = {"recipe": recipe, "dtype": BF16}
    one = jmoe.fused_moe(x, routing, weights, backend=backend, **options)
    none = jmoe.fused_moe(x[:0], random_routing(0, 4, 2), weights, backend=backend, **options)
    expected = jax.jit(lambda: reference.fused_moe(x, routing, weights, **options))()
    assert_close(one, expected, tolerance(BF16, recipe).output)
    assert none.shape == (0, 160)


def test_block_scales_stay_outside_the_products_on_tpu7x(monkeypatch):
    """Folding them in, as older chips do, would round the operands to bfloat16."""
    monkeypatch.setattr(meshes, "target_device", lambda _: AbstractDevice("TPU7x", 1, "tpu"))
    x, w, sizes = normal(50, 300), normal(3, 392, 300), np.array([41, 0, 9])
    actual = jmoe.grouped_matmul(x, w, sizes, recipe="fp8_block", backend="tpu")
    assert_close(actual, reference.grouped_matmul(x, w, sizes, recipe="fp8_block"))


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
    check_training("tpu", (9, 136, 256), [[9, 0, 7]])
    assert set(grids) == {2}


@each_backend
@each_recipe
def test_grouped_matmul(backend, recipe):
    x, w = normal(150, 136, dtype=BF16), normal(4, 72, 136, dtype=BF16)
    x[140:] = np.nan
    sizes, cotangent = np.array([130, 0, 1, 9]), normal(150, 72, dtype=BF16)

    def run(function, **keywords):
        y, pull_back = jax.vjp(lambda x, w: function(x, w, sizes, recipe=recipe, **keywords), x, w)
        dx, dw = pull_back(cotangent.astype(y.dtype))
        return {"output": y, "x": dx, "w": dw}

    actual = jax.jit(lambda: run(jmoe.grouped_matmul, backend=backend))()
    assert_within(actual, jax.jit(lambda: run(reference.grouped_matmul))(), tolerance(BF16, recipe))
    assert not np.any(actual["output"][140:])


@each_backend
def test_layer_under_remat_on_two_devices(backend):
    parallel = jmoe.parallel.ExpertParallel(Mesh(jax.devices()[:2], ("expert",)))
    options = {"dtype": BF16, "num_experts": 4}
    x = normal(6, 48)

    def gradients(layer):
        return nnx.jit(nnx.grad(nnx.remat(lambda m: jnp.sum(m(x)[0].astype(jnp.float32) ** 2))))(
            layer
        )

    actual = gradients(make_layer(backend=backend, parallel=parallel, **options))
    assert all_finite(actual)
    assert_close(actual, gradients(make_layer(**options)), 5e-2)


@pytest.mark.parametrize("backend", PALLAS_BACKENDS[1:])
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
