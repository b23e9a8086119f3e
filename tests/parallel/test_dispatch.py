"""Every way of dispatching gives what one device gives."""

import functools

import jax
import numpy as np
import pytest
from helpers import (
    DISPATCHES,
    assert_close,
    layer_gradients,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
    routings,
    with_gradients,
)
from jax.sharding import AxisType
from numpy_layers import abstract_layer, numpy_layer

import jmoe

OPTIONS = {"hidden_size": 16, "shared_intermediate_size": 12, "expert_bias": True}
X = normal(7, 147, 16)  # 1029 tokens divide over no mesh.
CASES = routings(X.shape[:-1], num_experts=8)


def results(layer):
    return [layer_gradients(layer, X, **case) for case in CASES.values()]


@functools.cache
def on_one_device(**options):
    return results(numpy_layer(**OPTIONS, **options))


def check(parallel, bound=1e-5, **options):
    """Compares every routing with one device. Only the weights' gradients may use all `bound`."""
    for actual, expected in zip(
        results(numpy_layer(parallel, **OPTIONS, **options)),
        on_one_device(**options),
        strict=True,
    ):
        (y, stats, (_, dx)), (y_1, stats_1, (_, dx_1)) = actual, expected
        assert_close((y, stats, dx), (y_1, stats_1, dx_1), min(bound, 1e-3))
        assert_close(actual, expected, bound)


def meshes():
    """Yields each dispatch on one mesh, and each mesh once or more. The rest are exhaustive."""
    usual = set(zip(DISPATCHES, [(8,), (4,), (2,), (2, 2, 2), (2, 2, 2), (4,)], strict=True))
    for dispatch in DISPATCHES:
        for shape in [(2,), (4,), (8,), (2, 2, 2)]:
            yield rare(dispatch, shape, unless=(dispatch, shape) in usual, id=f"{dispatch}-{shape}")


@pytest.mark.parametrize(("dispatch", "shape"), list(meshes()))
def test_output_statistics_and_raw_gradients(dispatch, shape):
    axis_type = AxisType.Explicit if DISPATCHES.index(dispatch) % 2 else AxisType.Auto
    check(on_mesh(shape, axis_type, dispatch=dispatch, fsdp=len(shape) > 1))


@pytest.mark.newest
def test_micro_batches_chunks_and_rounds_together():
    parallel = on_mesh((8,), dispatch="all_to_all", overlap=True, max_tokens=75, headroom=1)
    text = abstract_layer(parallel=parallel, **OPTIONS).explain(num_tokens=1029)
    assert text.count("overlap on") == 2
    assert "2 of 66 tokens" in text
    assert "a round brings" in text
    check(parallel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dispatch", DISPATCHES[:4])
def test_data_axes_agree_on_the_rounds(dispatch):
    check(on_mesh((2, 4, 1), dispatch=dispatch, headroom=1, overlap=True))


def fp8_cases():
    usual = {("all_to_all", "fp8_block"), ("ragged", "fp8_tensor")}
    for dispatch in DISPATCHES:
        for recipe in ("fp8_block", "fp8_tensor", "mxfp8"):
            yield rare(dispatch, recipe, unless=(dispatch, recipe) in usual)


@functools.cache
def fp8_outputs(dispatch, recipe, **keywords):
    parallel = dispatch and on_mesh((4,), dispatch=dispatch, **keywords)
    layer = numpy_layer(parallel, recipe=recipe, **OPTIONS)
    x = X * np.logspace(0, 1, 7, dtype=np.float32)[:, None, None]  # Ranks differ in magnitude.
    return {name: np.asarray(layer(x, **case)[0]) for name, case in CASES.items()}


@pytest.mark.parametrize(("dispatch", "recipe"), list(fp8_cases()))
def test_fp8_output_depends_on_neither_dispatcher_nor_other_tokens(dispatch, recipe):
    outputs = fp8_outputs(dispatch, recipe)
    assert_close(outputs, fp8_outputs(None, recipe), 1e-6)
    if recipe != "fp8_tensor":
        real = CASES["masked rank"]["mask"]
        assert_close(outputs["masked rank"][real], outputs["zipf"][real], 1e-6)


@pytest.mark.exhaustive
def test_fp8_gradients_cross_the_wire():
    # A weight's gradient quantizes blocks of rows, and further rounds form other blocks.
    check(on_mesh((4,), dispatch="all_to_all", headroom=1), 5e-2, recipe="fp8_block")


def test_fp8_gradients_are_one_device_s_in_a_single_round():
    x, routing, weights = normal(256, 16), random_routing(256, 8, 2), random_weights(8, 12, 16)
    sharded, alone = (
        jax.jit(with_gradients(jmoe.fused_moe, recipe="fp8_block", parallel=parallel))(
            x, routing, weights, x
        )
        for parallel in (on_mesh((2,), dispatch="all_to_all"), None)
    )
    assert_close(sharded, alone)


def test_fp8_combine_rounds_each_rank_s_sum_once():
    ragged, gathered = (fp8_outputs(d, None, fp8_combine=True) for d in ("ragged", "all_gather"))
    assert_close(ragged, gathered, 1e-6)
    error = jmoe.testing.relative_error(ragged["even"], fp8_outputs(None, None)["even"])
    assert 1e-3 < error < 3e-2
