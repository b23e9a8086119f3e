"""The one suite that every backend passes. The Pallas ones run in their interpreters."""

import dataclasses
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
    all_finite,
    assert_close,
    assert_within,
    kernels,
    make_layer,
    normal,
    random_routing,
    random_weights,
    with_gradients,
)
from jax.sharding import Mesh

import jmoe
from jmoe import reference
from jmoe.testing import tolerance

BF16 = jnp.bfloat16
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_recipe = pytest.mark.parametrize("recipe", [None, "fp8_block"])


def ids_with_sizes(sizes, num_tokens):
    ids = np.full(2 * num_tokens, -1, np.int32)
    ids[: sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng(0).permutation(ids).reshape(num_tokens, 2)


@each_backend
@each_recipe
def test_awkward_groups_and_sizes(backend, recipe):
    """One compiled function meets tiny, empty and tile-straddling groups, and NaN all around."""
    t, e, i, h = 70, 4, 136, 160
    ours = jax.jit(with_gradients(jmoe.fused_moe, backend=backend, recipe=recipe))
    plain = jax.jit(with_gradients(reference.fused_moe, recipe=recipe))
    for sizes in ([1, 0, 33, 2], [0, 0, 0, 140], [3, 129, 0, 8], [0, 0, 0, 0]):
        routing = dataclasses.replace(random_routing(t, e, 2), expert_ids=ids_with_sizes(sizes, t))
        clean = (
            normal(t, h, dtype=BF16),
            routing,
            random_weights(e, i, h, dtype=BF16),
            normal(t, h, seed=1, dtype=BF16),
        )
        x, routing, weights, cotangent = dirty = jax.tree.map(np.copy, clean)
        empty = routing.expert_ids < 0
        x[empty.all(axis=1)] = cotangent[empty.all(axis=1)] = routing.weights[empty] = np.nan
        for w in jax.tree.leaves(weights):
            w[np.array(sizes) == 0] = np.nan
        with kernels(backend):
            actual = ours(*dirty)
            chex.assert_trees_all_equal(actual, ours(*clean))
        assert_within(actual, plain(*clean), tolerance(BF16, recipe))


@each_backend
@pytest.mark.parametrize(
    ("activation", "recipe", "weigh_inputs"),
    [("gpt_oss", "fp8_block_ue8m0", False), ("relu2", None, True)],
)
def test_biases_and_other_activations(backend, activation, recipe, weigh_inputs):
    weights = random_weights(3, 40, 72, dtype=BF16, gated=activation != "relu2", biases=True)
    routing = dataclasses.replace(random_routing(9, 3, 2), weigh_inputs=weigh_inputs)
    arguments = (
        normal(9, 72, dtype=BF16, scale=4),
        routing,
        weights,
        normal(9, 72, seed=1, dtype=BF16),
    )
    options = {"activation": activation, "recipe": recipe}
    with kernels(backend):
        actual = jax.jit(with_gradients(jmoe.fused_moe, backend=backend, **options))(*arguments)
    expected = jax.jit(with_gradients(reference.fused_moe, **options))(*arguments)
    assert_within(actual, expected, tolerance(BF16, recipe))


@each_backend
def test_one_token_and_none_with_frozen_codes(backend):
    weights = jax.tree.map(
        lambda w: jmoe.quant.quantize(w, jmoe.quant.FP8_BLOCK), random_weights(4, 136, 160)
    )
    x, routing = normal(1, 160), random_routing(1, 4, 2)
    with kernels(backend):
        one = jmoe.fused_moe(x, routing, weights, recipe="fp8_block", backend=backend)
        none = jmoe.fused_moe(
            x[:0], random_routing(0, 4, 2), weights, recipe="fp8_block", backend=backend
        )
    assert_close(one, reference.fused_moe(x, routing, weights, recipe="fp8_block"), 2e-2)
    assert none.shape == (0, 160)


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

    with kernels(backend):
        actual = jax.jit(lambda: run(jmoe.grouped_matmul, backend=backend))()
    assert_within(actual, jax.jit(lambda: run(reference.grouped_matmul))(), tolerance(BF16, recipe))
    assert not np.any(actual["output"][140:])


@each_backend
def test_layer_under_remat_on_two_devices(backend):
    parallel = jmoe.parallel.ExpertParallel(Mesh(jax.devices()[:2], ("expert",)))
    options = {"dtype": BF16, "num_experts": 4, "recipe": "fp8_block"}
    x = normal(6, 48)

    def gradients(layer):
        return nnx.jit(nnx.grad(nnx.remat(lambda m: jnp.sum(m(x)[0].astype(jnp.float32) ** 2))))(
            layer
        )

    with kernels(backend):
        actual = gradients(make_layer(backend=backend, parallel=parallel, **options))
    assert all_finite(actual)
    assert_close(actual, gradients(make_layer(**options)), 5e-2)


@pytest.mark.parametrize("backend", BACKENDS[2:])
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


@pytest.mark.parametrize("backend", BACKENDS[1:])
@each_recipe
def test_layer_lowers_to_two_kernels(backend, recipe):
    platform, kind, call = {
        "tpu": ("tpu", "TPU v6 lite", "tpu_custom_call"),
        "hopper": ("cuda", "NVIDIA H100 80GB HBM3", "mosaic_gpu"),
    }[backend]
    layer = make_layer(recipe=recipe, dtype=BF16)
    device = Mesh(jax.devices()[:1], ("d",)).abstract_mesh.abstract_device
    mesh = jax.sharding.AbstractMesh(
        (1,), ("d",), abstract_device=dataclasses.replace(device, device_kind=kind, num_cores=1)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        assert f"backend     {backend}" in layer.explain(64)
        traced = jax.jit(lambda layer, x: layer(x)[0]).trace(layer, normal(64, 48))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count(f"custom_call @{call}") == 2


@pytest.mark.parametrize(
    ("backend", "keywords", "reason"),
    [
        ("hopper", {}, "multiplies bfloat16, not float32"),
        ("tpu", {"recipe": "mxfp8"}, "only quantized product"),
        ("tpu", {"activation": lambda gate, up: gate * up}, "custom activation"),
    ],
)
def test_named_backend_refuses_with_its_reason(backend, keywords, reason):
    with jmoe.testing.interpret_kernels(), pytest.raises(ValueError, match=reason):
        make_layer(backend=backend, **keywords)(normal(4, 48))


def test_interpreter_is_not_remembered_by_jit():
    layer, x = make_layer(backend="tpu"), normal(4, 48)
    call = jax.jit(lambda layer, x: layer(x)[0])
    with jmoe.testing.interpret_kernels():
        assert_close(call(layer, x), reference.moe(layer, x))
        assert "backend     xla" in make_layer().explain(4)
    with pytest.raises(ValueError, match=r"needs a TPU.*'cpu'"):
        call(layer, x)
