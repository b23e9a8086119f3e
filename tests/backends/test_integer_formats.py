"""INT8 and zero points: each backend computes them or refuses, and a layer keeps them."""

import functools

import jax
import numpy as np
import pytest
from backend_suite import BACKENDS
from flax import nnx, serialization
from helpers import (
    CPU_BACKENDS,
    assert_close,
    make_layer,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
)

import jmoe
from jmoe import quant, reference
from jmoe.backends.registry import RefusedError
from jmoe.quant import Format, Recipe
from jmoe.reference.rounding import decode

UINT4, UINT8, INT8 = Format("uint4", (1, 32)), Format("uint8", (1, 32)), Format("int8", (1, None))
RECIPES = [Recipe(UINT4), Recipe(UINT8), Recipe(INT8, INT8)]
RUNNING = ["xla", *CPU_BACKENDS]
X = normal(24, 64)


@functools.cache
def multiply(backend):
    """Returns a grouped GEMM and the gradient of its rows, under a `jit` that tests share."""

    def run(x, w, sizes, dy):
        y, pull_back = jax.vjp(lambda x: jmoe.grouped_matmul(x, w, sizes, backend=backend), x)
        return y, *pull_back(dy)

    return jax.jit(run)


@pytest.mark.parametrize(
    ("backend", "format"),
    [
        rare(backend, format, unless=backend != "xla" or format == UINT4)
        for backend in RUNNING
        for format in (UINT4, UINT8, INT8)
    ],
    indirect=["backend"],
    ids=str,
)
def test_stored_codes_with_few_rows_and_with_many(backend, format):
    # The offset makes each block lopsided, so that no zero point is in the middle.
    w = quant.quantize(normal(3, 40, 200) + normal(3, 40, 1), format)
    x, dy, sizes = normal(60, 200), normal(60, 40), np.int32([1, 6, 53])
    by_row = decode(w).repeat(sizes, axis=0)
    expected = np.einsum("mk,mnk->mn", x, by_row), np.einsum("mn,mnk->mk", dy, by_row)
    assert_close(multiply(backend)(x, w, sizes, dy), expected)


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_master_weights_get_nvfp4s_subnormal_scales(backend):
    w = normal(1, 32, 16) * np.logspace(0, -6, 32, dtype=np.float32)[:, None]
    x, recipe = np.eye(16, dtype=np.float32), Recipe(quant.NVFP4)
    y = jmoe.grouped_matmul(x, w, np.int32([16]), recipe=recipe, backend=backend)
    np.testing.assert_allclose(y.T, reference.fake_quantize(w[0], quant.NVFP4), rtol=1e-6)


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [
        rare(backend, recipe, unless=backend != "xla" and recipe.weights == INT8)
        for backend in ["xla", *["cpu"] * bool(CPU_BACKENDS)]
        for recipe in RECIPES
    ],
    ids=str,
)
def test_training_through_a_recipe(backend, recipe):
    layer = make_layer(hidden_size=64, recipe=recipe, backend=backend)
    jmoe.testing.assert_matches_reference(layer, X)


@pytest.mark.newest
@pytest.mark.usefixtures("interpreters")
@pytest.mark.parametrize("backend", [b for b in BACKENDS if b.values[0] not in (*RUNNING, "numpy")])
def test_every_other_backend_refuses(backend):
    x, routing = normal(4, 128, dtype="bfloat16"), random_routing(4, 2, 1)
    floats = random_weights(2, 128, 128, dtype="bfloat16")

    def call(recipe, is_stored):
        codes = jmoe.weights.quantize_weights(floats, recipe) if is_stored else floats
        return jmoe.fused_moe(
            x, routing, codes, recipe=None if is_stored else recipe, backend=backend
        )

    reason = r"no kernel for (int8 codes|uint. codes and their zero)"
    for recipe in (*RECIPES, Recipe(quant.INT4, INT8)):
        for is_stored in {False, recipe.weights != quant.INT4}:
            with pytest.raises(RefusedError, match=reason):
                jax.eval_shape(functools.partial(call, recipe, is_stored))


def served_layer(seed=0, **keywords):
    layer = make_layer(hidden_size=64, intermediate_size=64, seed=seed, **keywords)
    layer.quantize(Recipe(UINT4))
    return layer


def test_zero_points_are_part_of_a_layers_state():
    layer, restored = served_layer(), served_layer(seed=1)
    stored = serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(layer)))
    state = serialization.msgpack_restore(stored)
    assert sorted(state["experts"]["up"]) == ["scales", "values", "zero_points"]
    nnx.update(restored, state)
    np.testing.assert_array_equal(
        *(decode(each.experts.up.get_value()) for each in (layer, restored))
    )


def test_zero_points_follow_their_experts_over_a_mesh():
    layer = served_layer(parallel=on_mesh((2, 2, 2), num_slots=12, fsdp=True))
    zero_points = layer.experts.down.zero_points
    assert zero_points[...].addressable_shards[0].data.shape == (6, 32, 1)
    assert zero_points.get_metadata() == layer.experts.down.scales.get_metadata()
    slots = np.int32([7, 6, 5, 4, 3, 3, 2, 1, 0, 0, 7, 5])
    layer.set_placement(jmoe.parallel.Placement(slots, num_experts=8, num_ranks=2))
    assert_close(layer(X)[0], jax.jit(reference.moe)(served_layer(), X))


def test_an_adapter_trains_on_codes_with_zero_points():
    layer = served_layer()
    layer.add_lora(rank=2, rngs=nnx.Rngs(1))
    for _, factor in nnx.to_flat_state(nnx.state(layer, nnx.LoRAParam)):
        factor[...] = normal(*factor.shape, scale=0.2)
    jmoe.testing.assert_matches_reference(layer, X)


def test_floats_round_to_the_grid_of_zero_points():
    grid, layer = served_layer(), make_layer(hidden_size=64, intermediate_size=64)
    layer.experts.up[...] *= 100  # Most values now saturate at their block's first or last code.
    codes = grid.experts.up.get_value()
    scales, zeros = (np.float32(part).repeat(32, -1) for part in (codes.scales, codes.zero_points))
    expected = np.clip(np.rint(layer.experts.up[...] / scales), -zeros, 15 - zeros) * scales
    assert_close(jmoe.round_to_grid(layer, grid).experts.up[...], expected)
