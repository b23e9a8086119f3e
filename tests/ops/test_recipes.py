"""What each recipe rounds, in both passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_within,
    normal,
    random_routing,
    random_weights,
    rare,
    with_gradients,
)

import jmoe
from jmoe import quant, reference
from jmoe.quant import Format, Recipe
from jmoe.testing import tolerance

T, E, WIDTH, H = 600, 4, 136, 160  # About 300 rows an expert: several blocks, the last partial.
ARGUMENTS = normal(T, H), random_routing(T, E, 2), random_weights(E, WIDTH, H), normal(T, H, seed=1)
E5M2_TILE = Recipe(quant.FP8_BLOCK, quant.FP8_TILE, Format("e5m2", (1, 128)))
X = normal(40, 48)


@functools.cache
def unquantized():
    return jax.jit(with_gradients(reference.fused_moe))(*ARGUMENTS)


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [
        ("fp8_block", 0.10),
        rare("fp8_block_ue8m0", 0.10),
        ("fp8_channel", 0.10),
        ("mxfp8", 0.10),
        ("fp8_tensor", 0.15),
        rare(E5M2_TILE, 0.15),
    ],
    ids=str,
)
def test_fp8_training(recipe, bound):
    run = jax.jit(with_gradients(jmoe.fused_moe, recipe=recipe))
    actual = run(*ARGUMENTS)
    # Far tighter than one rounding, 2.6%, so leaving any operand unquantized would show.
    plain = jax.jit(with_gradients(reference.fused_moe, recipe=recipe))
    assert_close(actual, plain(*ARGUMENTS), 5e-3)
    assert_close(actual, unquantized(), bound)

    small = run(*ARGUMENTS[:3], 1e-6 * ARGUMENTS[3])
    assert_close(
        {n: g if n == "output" else 1e6 * g for n, g in small.items()}, unquantized(), bound
    )


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", rare("w4a8"), rare("w4a16")])
def test_four_bit_recipes_are_straight_through(recipe):
    formats = jmoe.quant.recipes.as_recipe(recipe)
    x, routing, weights, cotangent = ARGUMENTS

    def through(value, format, by_row=False):
        if format is None:
            return value
        exact = jax.lax.stop_gradient(value)
        rounded = quant.quantize(exact[..., None, :] if by_row else exact, format).dequantize()
        return value + (rounded.reshape(value.shape) - exact)

    def dense(x, routing, weights):
        # An engine holds gate and up as one matrix.
        fused = through(jnp.concatenate([weights.gate, weights.up], axis=1), formats.weights)
        gate, up = jnp.split(fused, 2, axis=1)
        w = jmoe.ExpertWeights(gate=gate, up=up, down=through(weights.down, formats.weights))
        x = through(x, formats.activations, by_row=True)
        hidden = jax.nn.silu(jnp.einsum("th,eih->tei", x, w.gate)) * jnp.einsum(
            "th,eih->tei", x, w.up
        )
        outputs = jnp.einsum(
            "tei,ehi->teh", through(hidden, formats.activations, by_row=True), w.down
        )
        chosen = jnp.take_along_axis(outputs, routing.expert_ids[..., None], axis=1)
        return jnp.einsum("tk,tkh->th", routing.weights, chosen)

    actual = jax.jit(with_gradients(jmoe.fused_moe, recipe=recipe))(*ARGUMENTS)
    assert_close(actual, jax.jit(with_gradients(dense))(x, routing, weights, cotangent), 5e-3)


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(quant.FP8_TENSOR, gradients=quant.FP8_CHANNEL),
        Recipe(quant.NVFP4),
        rare(Recipe(Format("int4", (None, None), "ue8m0"))),
    ],
    ids=str,
)
def test_both_passes_round_gate_and_up_as_one_matrix(recipe, backend):
    weights = random_weights(3, 16, 48)
    gate = weights.gate * np.float32([3.3, 0.3, 1])[:, None, None]
    weights = jmoe.ExpertWeights(gate=gate, up=weights.up, down=weights.down)
    fused = reference.fake_quantize(np.concatenate([gate, weights.up], axis=1), recipe.weights)
    down = reference.fake_quantize(weights.down, recipe.weights)
    rounded = jmoe.ExpertWeights(gate=fused[:, :16], up=fused[:, 16:], down=down)

    def run(function, weights, **keywords):
        arguments = X, random_routing(40, 3, 2), weights, normal(40, 48, seed=1)
        return jax.jit(with_gradients(function, **keywords))(*arguments)

    expected = run(reference.fused_moe, rounded, recipe=Recipe(gradients=recipe.gradients))
    assert_close(run(jmoe.fused_moe, weights, recipe=recipe, backend=backend), expected, 1e-4)
    if backend == "xla":
        assert_close(run(reference.fused_moe, weights, recipe=recipe), expected, 1e-4)


@pytest.mark.parametrize(
    "recipe",
    [rare("fp8_channel"), rare("nvfp4"), Recipe(Format("e4m3", (32, 64)), Format("e4m3", (1, 48)))],
    ids=str,
)
def test_bfloat16_with_biases_matches_the_reference(recipe):
    weights = random_weights(E, WIDTH, H, dtype=jnp.bfloat16, biases=True)
    arguments = (
        ARGUMENTS[0].astype(jnp.bfloat16),
        ARGUMENTS[1],
        weights,
        ARGUMENTS[3].astype(jnp.bfloat16),
    )
    actual = jax.jit(with_gradients(jmoe.fused_moe, recipe=recipe))(*arguments)
    expected = jax.jit(with_gradients(reference.fused_moe, recipe=recipe))(*arguments)
    assert_within(actual, expected, tolerance(jnp.bfloat16, recipe))


@pytest.mark.parametrize(
    "name", [n for n in quant.__all__ if isinstance(getattr(quant, n), Format)]
)
def test_weight_only_use_of_each_format(name):
    x, routing, weights = X, random_routing(40, 4, 2), random_weights(4, 21, 48)
    codes = jax.tree.map(lambda w: quant.quantize(w, getattr(quant, name)), weights)
    both = jax.jit(lambda *a: (jmoe.fused_moe(*a), reference.fused_moe(*a)))
    assert_close(*both(x, routing, codes))


@pytest.mark.parametrize(
    "recipe", ["fp8_block", rare("mxfp8"), "nvfp4", rare("w4a8"), "fp8_tensor"]
)
def test_a_bad_token_is_visible_and_spoils_no_other(recipe):
    routing, weights, x = random_routing(40, 4, 2), random_weights(4, 21, 48), X.copy()
    x[:2] = 0
    expected = jmoe.fused_moe(x, routing, weights, recipe=recipe)
    x[0, 3], x[1, 47] = np.nan, np.inf
    y = jmoe.fused_moe(x, routing, weights, recipe=recipe)
    assert np.isnan(y[:2]).all()
    np.testing.assert_array_equal(y[2:], expected[2:])
