"""What is particular to the `xla` backend: tile heights, work and memory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    abstract_qwen3,
    assert_close,
    normal,
    random_routing,
    random_weights,
    rare,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import jmoe
from jmoe.backends.grouped.permute import permute
from jmoe.backends.xla.tile_loop import for_each_tile
from jmoe.quant import (
    FP8_BLOCK,
    FP8_BLOCK_UE8M0,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP8,
    QuantizedArray,
    quantize,
)

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("recipe", [None, rare("fp8_block"), rare("fp8_channel")])
def test_skewed_load_uses_every_tile_height(recipe):
    sizes = [600, 130, 70, 40, 9, 1] + [0] * 2
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(8), sizes)).reshape(-1, 1)
    routing = dataclasses.replace(random_routing(len(ids), 8, 1), expert_ids=ids)
    arguments = (
        normal(len(ids), 512),
        routing,
        random_weights(8, 256, 512),
        normal(len(ids), 512, seed=1),
    )
    actual = jax.jit(with_gradients(jmoe.fused_moe, backend="xla", recipe=recipe))(*arguments)
    expected = jax.jit(with_gradients(jmoe.reference.fused_moe, recipe=recipe))(*arguments)
    assert_close(actual, expected, 5e-3 if recipe else 1e-5)


@pytest.mark.parametrize(
    "format",
    [None, FP8_BLOCK, FP8_CHANNEL, rare(FP8_TENSOR), rare(FP8_BLOCK_UE8M0), rare(MXFP8)],
    ids=str,
)
def test_experts_with_one_or_two_rows(format):
    ids = np.array([[0, 1], [3, 1], [3, -1], [-1, 3]], np.int32)
    routing = dataclasses.replace(random_routing(4, 4, 2), expert_ids=ids)
    weights = random_weights(4, 256, 576, biases=True)
    for name in ("gate", "up", "down"):
        w = getattr(weights, name)
        w *= np.logspace(-1, 1, w[0].size, dtype=np.float32).reshape(w.shape[:0:-1]).T
        weights = dataclasses.replace(weights, **{name: quantize(w, format) if format else w})
    arguments = normal(4, 576), routing, weights
    actual = jmoe.fused_moe(*arguments, backend="xla")
    assert_close(actual, jax.jit(jmoe.reference.fused_moe)(*arguments))


def test_every_e4m3_code_is_dequantized_as_ml_dtypes_does():
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)[None]
    dequantized = QuantizedArray(codes, np.ones((1, 1), np.float32), FP8_TENSOR).dequantize()
    np.testing.assert_array_equal(dequantized, codes.astype(np.float32))


@jax.jit(static_argnums=(1, 2))
def visits(ids, tile_m, heights):
    """Returns each assignment's visits and expert, and the rows computed for each expert."""
    perm = permute(ids, 6, tile_m=tile_m, rows_per_expert=4)

    def store(tile, _, carry):
        counts, experts, rows = carry
        assignments = perm.assignments.at[tile.rows].get(mode="fill", fill_value=ids.size)
        return (
            counts.at[assignments].add(1, mode="drop"),
            experts.at[assignments].set(tile.expert, mode="drop"),
            rows.at[tile.expert].add(len(tile.rows)),
        )

    init = jnp.zeros(ids.size, int), jnp.full(ids.size, -1), jnp.zeros(6, int)
    return perm, *for_each_tile(perm, heights, lambda tile: (), store, init)


@settings(max_examples=60)
@given(
    st.lists(st.integers(-2, 7), min_size=40, max_size=40),
    st.sampled_from([(1, (1, 4, 8)), (8, (4, 8))]),
)
def test_work_follows_the_rows_routed(ids, tiling):
    ids = np.array(ids, np.int32)
    perm, counts, experts, rows = jax.device_get(visits(ids.reshape(20, 2), *tiling))
    valid = (ids >= 0) & (ids < 6)
    np.testing.assert_array_equal(counts, valid)
    np.testing.assert_array_equal(experts, np.where(valid, ids, -1))
    (tile_m, heights), sizes = tiling, np.bincount(ids[valid], minlength=6)
    is_unpadded = ((sizes <= 2) | (sizes % 8 == 1)) & (1 in heights)
    np.testing.assert_array_equal(rows, np.where(is_unpadded, sizes, 4 * np.ceil(sizes / 4)))
    np.testing.assert_array_equal(
        perm.assignments[perm.rows.reshape(-1)[valid]], np.flatnonzero(valid)
    )
    assert not np.any(perm.starts % tile_m)


@pytest.mark.parametrize(
    ("num_tokens", "recipe", "frozen", "megabytes"),
    [
        (1, None, False, 20),
        (4096, None, False, 80),
        (1, "fp8_block", False, 40),
        (1, "fp8_block", True, 40),
        rare(1, "mxfp4", True, 40),
    ],
)
def test_only_the_experts_in_use_are_dequantized(num_tokens, recipe, frozen, megabytes):
    x = jax.ShapeDtypeStruct((num_tokens, 2048), jnp.bfloat16)
    compiled = (
        jax.jit(lambda layer, x: layer(x)[0])
        .lower(abstract_qwen3("xla", recipe, frozen), x)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < megabytes * 1e6


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_backward_pass_keeps_nothing_as_large_as_all_rows(recipe):
    t, (h, i, e, k) = 4096, (2048, 768, 128, 8)
    x = jax.ShapeDtypeStruct((t, h), jnp.bfloat16)
    saved = jax.eval_shape(
        lambda *a: jax.vjp(lambda m, x: m(x)[0], *a)[1], abstract_qwen3("xla", recipe), x
    )
    kept = [a for a in jax.tree.leaves(saved) if a.shape not in ((e, i, h), (e, h, i))]
    assert max(a.size for a in kept) == t * k * i
    assert (
        sum(a.size * a.dtype.itemsize for a in kept) <= (125 + 9 * bool(recipe)) * 2**20
    )  # Codes.


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_inside_the_callers_shard_map(backend):
    mesh, by_token = jax.make_mesh((4,), ("data",)), jax.P("data")
    x, routing, weights = normal(16, 24), random_routing(16, 4, 2), random_weights(4, 12, 24)
    fused_moe = functools.partial(jmoe.fused_moe, backend=backend)
    sharded = jax.shard_map(
        fused_moe, mesh=mesh, in_specs=(by_token, by_token, jax.P()), out_specs=by_token
    )

    def gradient(function, *arguments):
        return jax.jit(jax.grad(lambda *a: jnp.sum(function(*a) ** 2), 2))(*arguments)

    with jax.set_mesh(mesh):
        actual = gradient(sharded, *jax.device_put((x, routing), by_token), weights)
    assert_close(actual, gradient(jmoe.reference.fused_moe, x, routing, weights))
