"""Recipes in training and in serving."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    assert_close,
    assert_within,
    layer_gradients,
    make_layer,
    median_token_error,
    normal,
    random_routing,
    random_weights,
    rare,
    with_gradients,
)

import jmoe
from jmoe import quant, reference
from jmoe.quant import Format, Recipe
from jmoe.testing import relative_error, tolerance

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
        w = jax.tree.map(lambda w: through(w, formats.weights), weights)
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


def test_a_quantized_layer_holds_only_codes_and_computes_the_same():
    layer = make_layer(recipe="w4a8", shared_intermediate_size=16)
    y, _, (gradients, dx) = layer_gradients(layer, X)
    layer.quantize()
    assert [path for path, _ in nnx.to_flat_state(nnx.state(layer, nnx.Param))] == [
        ("router", "weight")
    ]
    frozen = jax.tree.leaves(nnx.state(layer, jmoe.FrozenWeight))
    assert [(a.dtype.name, a.shape[-1]) for a in frozen[:2]] == [("float32", 1), ("uint8", 10)]
    assert len(frozen) == 12
    assert "codes in int4 1x128" in layer.explain(1)

    served, _, (served_gradients, served_dx) = layer_gradients(layer, X)
    assert_close(
        (served, served_dx, served_gradients.router.weight), (y, dx, gradients.router.weight)
    )
    codes = layer.experts.up.get_value()
    layer.dequantize(jnp.bfloat16)
    assert isinstance(layer.experts.up, nnx.Param)
    np.testing.assert_array_equal(layer.experts.up[...], codes.dequantize(jnp.bfloat16))


def test_frozen_codes_refuse_a_gradient_and_another_format():
    layer = make_layer()
    with pytest.raises(ValueError, match="no format for weights"):
        layer.quantize()
    layer.quantize("fp8_block")
    with pytest.raises(TypeError, match=r"codes are frozen.*dequantize"):
        jax.grad(lambda layer: layer(X)[0].sum())(layer)
    with pytest.raises(TypeError, match="codes are frozen"):
        jax.grad(lambda w: jmoe.grouped_matmul(X, w, np.full(8, 5)).sum())(
            layer.experts.up.get_value()
        )
    with pytest.raises(ValueError, match="holds codes in format 'e4m3 128x128'"):
        layer.quantize("mxfp8")
    assert str(layer.recipe) == "fp8_block"


@pytest.mark.parametrize(
    ("recipe", "top", "bound"), [("fp8_tensor", 448, 0.08), rare("nvfp4", 6 * 448, 0.3)]
)
def test_calibration_fixes_scales_that_cover_every_batch(recipe, top, bound):
    layer, mask = make_layer(recipe=recipe, shared_intermediate_size=16), np.arange(40) > 0
    x = np.where(mask[:, None], X, np.float32(1e9))
    for batch in (x, x / 4):
        layer.calibrate(batch, mask=mask)
    np.testing.assert_allclose(layer.experts.input_scale[...], np.abs(X[1:]).max() / top, rtol=1e-6)
    y, _ = layer(X)
    assert_close(y, jax.jit(reference.moe)(layer, X), 2e-2)
    assert median_token_error(y, make_layer(shared_intermediate_size=16)(X)[0]) < bound
    # With static scales, a token no longer depends on its batch.
    np.testing.assert_array_equal(layer(np.where(mask[:, None], X, 50 * X))[0][1:], y[1:])

    assert jmoe.quantization_report(layer, 4 * X, recipes=[recipe])[recipe].clipped > 0.01
    jmoe.apply_recipe(layer, "fp8_block")
    assert layer.experts.input_scale is None
    with pytest.raises(ValueError, match="no static activation scales"):
        layer.calibrate(X)


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Dict(mlp=make_layer()) for _ in range(11)])
        self.mtp = nnx.Dict(mlp=make_layer(param_dtype=jnp.bfloat16))


NAMES = {f"layers.{i}.mlp" for i in range(11)} | {"mtp.mlp"}


@pytest.mark.parametrize(
    ("exclude", "left_alone"),
    [
        ("mtp", {"mtp.mlp"}),
        (["layers.1", "mtp.mlp"], {"layers.1.mlp", "mtp.mlp"}),
        ("layers.1*", {"layers.1.mlp", "layers.10.mlp"}),
        (r"re:layers\.(0|10)", {"layers.0.mlp", "layers.10.mlp"}),
        (re.compile(r".*\.9\..*"), {"layers.9.mlp"}),
    ],
)
def test_exclusion(exclude, left_alone):
    assert set(jmoe.apply_recipe(Stack(), "mxfp8", exclude=exclude)) == NAMES - left_alone


def test_an_excluded_layer_keeps_its_weights_and_picks_its_own_backend():
    model = Stack()
    jmoe.apply_recipe(model, "mxfp8", exclude="mtp", quantize=True)
    assert model.layers[3].mlp.experts.up.get_value().format == quant.MXFP8
    assert (model.mtp.mlp.recipe, model.mtp.mlp.experts.up.dtype) == (None, jnp.bfloat16)
    device = jax.make_mesh((1,), ("d",)).abstract_mesh.abstract_device
    tpu = jax.sharding.AbstractMesh(
        (1,), ("d",), abstract_device=dataclasses.replace(device, device_kind="TPU7x")
    )
    with jax.sharding.use_abstract_mesh(tpu):
        assert "backend     tpu" in model.mtp.mlp.explain(8)
        assert "backend     xla" in model.layers[3].mlp.explain(8)


def test_a_failed_change_changes_no_layer():
    model = Stack()
    model.mtp.mlp.quantize("mxfp4")
    for exclude, message in (
        ((), "layer 'mtp.mlp'"),
        ("head", "matches no MoE layer"),
        ("re:(", "regex"),
    ):
        with pytest.raises(ValueError, match=message):
            jmoe.apply_recipe(model, "mxfp8", exclude=exclude, quantize=True)
    assert all(block.mlp.recipe is None for block in model.layers)
    assert isinstance(model.layers[0].mlp.experts.up, nnx.Param)


def test_report():
    layer, floor = make_layer(), Recipe(dataclasses.replace(quant.MXFP8, scale="ue8m0_floor"))
    report = jmoe.quantization_report(layer, X, recipes=["fp8_block", "mxfp4", floor])
    exact, y = layer(X)[0], make_layer(recipe="mxfp4")(X)[0]
    assert report["mxfp4"].relative_l2 == pytest.approx(relative_error(y, exact), rel=1e-4)
    assert report["mxfp4"].median_token_error == pytest.approx(
        median_token_error(y, exact), rel=1e-4
    )

    matrices = [getattr(layer.experts, name)[...] for name in ("gate", "up", "down")]
    rounded = np.concatenate([reference.fake_quantize(w, quant.MXFP4).ravel() for w in matrices])
    assert report["mxfp4"].flushed == pytest.approx(np.mean(rounded == 0))
    assert report["mxfp4"].weight_bytes == sum(
        quant.quantize(w, quant.MXFP4).nbytes for w in matrices
    )
    assert report["fp8_block"].clipped == report["mxfp4"].clipped == 0
    assert 0 < report[str(floor)].clipped < 0.1
    assert re.search(r"^mxfp4 +\d+\.\d\d% ", str(report), re.M)
    assert layer.recipe is None


def test_calibrating_on_nothing_is_refused():
    layer = make_layer(recipe="fp8_tensor")
    with pytest.raises(ValueError, match="calibrate on real tokens"):
        layer.calibrate(X, mask=np.zeros(40, bool))
    assert layer.experts.input_scale is None
