"""The one suite that every backend passes. The Pallas ones run in their interpreters."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend_suite import (
    BACKENDS,
    BF16,
    PARTIAL_BACKENDS,
    check_decoding,
    check_training,
    training_arguments,
    training_step,
)
from flax import nnx
from helpers import (
    all_finite,
    assert_close,
    assert_within,
    make_layer,
    normal,
    random_routing,
    random_weights,
    rare,
)
from jax.sharding import Mesh

import jmoe
from jmoe import reference
from jmoe.backends.registry import RefusedError
from jmoe.quant import FP8_BLOCK, FP8_CHANNEL, FP8_TILE, MXFP4, MXFP8, Recipe
from jmoe.quant.recipes import as_recipe
from jmoe.testing import relative_error, tolerance

pytestmark = pytest.mark.usefixtures("interpreters", "with_numpy_backend")
each_recipe = pytest.mark.parametrize("recipe", [None, "fp8_block"])

# (T, I, H), none a multiple of a tile, and each expert's number of tokens.
AWKWARD_SHAPE = 70, 136, 160
AWKWARD_SIZES = [0, 0, 0, 140], [0, 0, 0, 0], [1, 0, 33, 2], [3, 129, 0, 8]
# How far a backend's gradients may be from those of `xla`. Under a recipe the public tolerance is
# 5e-2, which a backward pass that rounds nothing would meet.
# Such a pass is 3.5% to 4.6% from `xla`, and a sound backend at most 2%.
FROM_XLA = {None: 1e-2, "fp8_block": 3e-2}


def each_backend(test):
    """Runs a test on every backend. One of `PARTIAL_BACKENDS` passes by refusing the call, too."""

    @pytest.mark.parametrize("backend", BACKENDS, indirect=True)
    @functools.wraps(test)
    def run(backend, **arguments):
        try:
            test(backend, **arguments)
        except RefusedError:
            if backend not in PARTIAL_BACKENDS:
                raise

    return run


def on_xla(arguments, recipe):
    return training_step(jmoe.fused_moe, backend="xla", recipe=recipe)(*arguments)


@pytest.mark.newest
@each_backend
@each_recipe
def test_awkward_groups_and_sizes(backend, recipe):
    for sizes in AWKWARD_SIZES:
        actual, without_nan = check_training(backend, AWKWARD_SHAPE, sizes, recipe=recipe)
    step = training_step(jmoe.fused_moe, backend=backend, recipe=recipe)
    chex.assert_trees_all_equal(actual, step(*without_nan))
    assert_close(actual, on_xla(without_nan, recipe), FROM_XLA[recipe])


def test_a_backward_pass_that_rounds_no_gradient_is_too_far_from_xla():
    arguments = training_arguments(AWKWARD_SHAPE, AWKWARD_SIZES[-1])
    unrounded = on_xla(arguments, dataclasses.replace(as_recipe("fp8_block"), gradients=None))
    expected = on_xla(arguments, "fp8_block")
    for name in ("x", "gate", "up", "down"):
        assert relative_error(unrounded[name], expected[name]) > FROM_XLA["fp8_block"]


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
    check_training(backend, (9, 40, 72), [9, 0, 7], biases=True, **options)


@each_backend
@pytest.mark.parametrize("recipe", [rare("fp8_tensor"), "mxfp4"])
def test_other_recipes(backend, recipe):
    check_training(backend, (24, 136, 160), [30, 0, 11], recipe=recipe)


@each_backend
@pytest.mark.parametrize(("recipe", "biases"), [(None, True), ("fp8_block", False)])
def test_decoding(backend, recipe, biases, request):
    if (backend, recipe) == ("tpu", "fp8_block"):
        reason = "folding the scales rounds to bfloat16, which gives 2.01% here against 2%"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check_decoding(backend, recipe=recipe, biases=biases)


@functools.cache
def one_token_with_frozen_codes(recipe):
    """Returns the arguments of a call, and the reference's output."""
    quantize = jax.jit(lambda w: jmoe.quant.quantize(w, recipe.weights))
    weights = jax.tree.map(quantize, random_weights(4, 136, 160))
    arguments = normal(1, 160, dtype=BF16), random_routing(1, 4, 2), weights
    return arguments, jax.jit(lambda *a: reference.fused_moe(*a, recipe=recipe, dtype=BF16))(
        *arguments
    )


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
    (x, routing, weights), expected = one_token_with_frozen_codes(recipe)
    run = functools.partial(jmoe.fused_moe, backend=backend, recipe=recipe, dtype=BF16)
    assert_close(run(x, routing, weights), expected, tolerance(BF16, recipe).output)
    assert run(x[:0], random_routing(0, 4, 2), weights).shape == (0, 160)


@jax.jit(static_argnums=0, static_argnames=("recipe", "backend"))
def matmul_with_gradients(function, x, w, sizes, cotangent, **keywords):
    y, pull_back = jax.vjp(lambda x, w: function(x, w, sizes, **keywords), x, w)
    dx, dw = pull_back(cotangent.astype(y.dtype))
    return {"output": y, "x": dx, "w": dw}


@each_backend
@each_recipe
def test_grouped_matmul(backend, recipe):
    x, w = normal(150, 136, dtype=BF16), normal(4, 72, 136, dtype=BF16)
    x[140:] = np.nan
    arguments = x, w, np.array([130, 0, 1, 9]), normal(150, 72, dtype=BF16)
    actual = matmul_with_gradients(jmoe.grouped_matmul, *arguments, recipe=recipe, backend=backend)
    expected = matmul_with_gradients(reference.grouped_matmul, *arguments, recipe=recipe)
    assert_within(actual, expected, tolerance(BF16, recipe))
    assert not np.any(actual["output"][140:])


def gradients_under_remat(**options):
    def loss(layer):
        return jnp.sum(layer(normal(6, 48))[0].astype(jnp.float32) ** 2)

    return nnx.jit(nnx.grad(nnx.remat(loss)))(make_layer(dtype=BF16, num_experts=4, **options))


@pytest.fixture(scope="module")
def gradients_on_one_device():
    return gradients_under_remat()


@each_backend
def test_layer_under_remat_on_two_devices(backend, gradients_on_one_device):
    parallel = jmoe.parallel.ExpertParallel(Mesh(jax.devices()[:2], ("expert",)))
    actual = gradients_under_remat(backend=backend, parallel=parallel)
    assert all_finite(actual)
    assert_close(actual, gradients_on_one_device, 5e-2)
