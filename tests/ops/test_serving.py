"""A layer with quantized weights or static scales, and the report on what a recipe costs."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    assert_close,
    layer_gradients,
    make_layer,
    median_token_error,
    normal,
    rare,
)

import jmoe
from jmoe import quant, reference
from jmoe.quant import Recipe
from jmoe.testing import relative_error

X = normal(40, 48)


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


@pytest.mark.filterwarnings("error::UserWarning")
def test_calibration_says_how_many_experts_it_missed():
    layer = make_layer(recipe="fp8_tensor", shared_intermediate_size=16)
    layer.calibrate(X, mask=np.ones(40, bool))
    chosen = np.argsort(-X[0] @ np.asarray(layer.router.weight[...]).T)[:2]
    missed = re.escape(str(sorted(set(range(8)) - set(chosen))))
    with pytest.warns(UserWarning, match=f"did not reach 6 of the 8 experts, {missed}") as caught:
        layer.calibrate(X, mask=np.arange(40) == 0)
    assert caught[0].filename == __file__


def test_calibrating_on_nothing_is_refused():
    layer = make_layer(recipe="fp8_tensor")
    with pytest.raises(ValueError, match="calibrate on real tokens"):
        layer.calibrate(X, mask=np.zeros(40, bool))
    assert layer.experts.input_scale is None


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
