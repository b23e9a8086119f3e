"""Routing inside the layer: statistics, bad tokens, replay, custom methods and balancing."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import CONFIG, all_finite, assert_close, layer_gradients, make_layer, normal
from layer_inputs import EVERYTHING, MASK, X

import jmoe
from jmoe.routing import ExpertChoice, Hash, Sinkhorn, SparseMixer, TopK
from jmoe.testing import assert_matches_reference


def test_statistics_match_their_formulas():
    layer = make_layer(routing=TopK(2, score="sigmoid"))
    _, stats = layer(X, mask=MASK)
    logits = X @ np.asarray(layer.router.weight[...], float).T
    scores = 1 / (1 + np.exp(-logits))
    probabilities = scores / scores.sum(axis=-1, keepdims=True)
    ids = np.argsort(-logits)[..., :2]

    def balance(where):
        load = np.bincount(ids[where].ravel(), minlength=8)
        return 8 * np.sum(load / load.sum() * probabilities[where].mean(axis=0))

    per_sequence = [balance(MASK & (np.arange(3) == b)[:, None]) for b in (0, 1)]
    np.testing.assert_array_equal(stats.expert_ids, np.where(MASK[..., None], ids, -1))
    np.testing.assert_array_equal(stats.expert_load, np.bincount(ids[MASK].ravel(), minlength=8))
    assert_close(
        [stats.balance_loss, stats.sequence_balance_loss, stats.z_loss],
        [balance(MASK), np.mean(per_sequence), np.mean(np.log(np.exp(logits[MASK]).sum(-1)) ** 2)],
    )
    assert stats.dropped == 0


@pytest.mark.parametrize(
    "keywords",
    [EVERYTHING, {"routing": Sinkhorn(2)}, {"routing": ExpertChoice(2)}, {"recipe": "fp8_tensor"}],
    ids=["capacity", "sinkhorn", "expert_choice", "per_tensor"],
)
def test_a_token_that_is_not_finite_spoils_only_its_own_row(keywords):
    layer, x, others = make_layer(**keywords), X.copy(), np.ones((3, 7), bool)
    x[0, 1, 5], x[2, 0, 0] = np.nan, np.inf
    others[0, 1] = others[2, 0] = False
    y, stats = jax.device_get(layer(x, mask=np.ones_like(others)))
    expected, expected_stats = jax.device_get(layer(X, mask=others))
    assert np.isnan(y[~others]).all()
    chex.assert_trees_all_equal((y[others], stats), (expected[others], expected_stats))


@pytest.mark.parametrize("routing", [TopK(2, score="sigmoid"), SparseMixer()])
def test_extreme_logits_give_finite_results(routing):
    layer = make_layer(routing=routing, router_bias=True)
    layer.router.bias[...] = jnp.array([3e38, -3e38, -1e4, 1e20, 0, 0, -np.inf, np.inf])
    assert all_finite(layer_gradients(layer, X))


def test_replay_keeps_the_ids_and_recomputes_the_weights():
    layer = make_layer()
    recorded = np.array(make_layer(seed=1)(X)[1].expert_ids, np.int16)
    recorded[1] = -1
    recorded[2, :, 1] = -1
    _, stats, (gradients, _) = layer_gradients(layer, X, expert_ids=recorded)
    expected = recorded.copy()
    expected[1] = np.asarray(layer(X)[1].expert_ids)[1]
    np.testing.assert_array_equal(stats.expert_ids, expected)
    assert np.any(gradients.router.weight[...])
    assert_matches_reference(layer, X, expert_ids=recorded)


def test_traced_replay_out_of_range_is_empty():
    run = jax.jit(lambda layer, ids: layer(X, expert_ids=ids))
    y, stats = run(make_layer(), np.full((3, 7, 2), 8))
    assert not np.any(y)
    assert not np.any(stats.expert_load)


def test_hash_routing_ignores_the_token_ids_of_padding():
    table = np.arange(20).reshape(10, 2) % 8
    layer, token_ids = make_layer(routing=Hash(table)), np.where(MASK, np.arange(7), -100)
    _, stats = jax.device_get(layer(X, mask=MASK, token_ids=token_ids))
    np.testing.assert_array_equal(stats.expert_ids[MASK], table[token_ids[MASK]])
    with pytest.raises(ValueError, match="token_ids holds -100"):
        layer(X, token_ids=token_ids)
    with pytest.raises(ValueError, match="pass token_ids="):
        layer(X)


def test_a_router_of_the_users_own():
    def least_likely(logits):
        ids = jnp.argmin(logits, axis=1, keepdims=True)
        return jmoe.Routing(ids, jnp.take_along_axis(jax.nn.sigmoid(logits), ids, axis=1))

    layer = make_layer(routing=least_likely)
    ids, logits = np.asarray(layer(X)[1].expert_ids), X @ np.asarray(layer.router.weight[...]).T
    np.testing.assert_array_equal(ids[..., 0], np.argmin(logits, axis=-1))
    with pytest.raises(TypeError, match="replay needs a routing method with a parameter"):
        layer(X, expert_ids=ids)
    with pytest.raises(TypeError, match="selection_bias=True needs"):
        make_layer(routing=least_likely, selection_bias=True)
    with pytest.raises(TypeError, match=r"must be a jmoe\.Routing"):
        make_layer(routing=lambda logits: logits)(X)


def test_what_a_users_router_is_passed():
    seen = {}

    def router(logits, token_ids, bias="mine", **others):
        seen.update(others, token_ids=token_ids, bias=bias)
        return TopK(1)(logits)

    nnx.eval_shape(lambda layer: layer(X), make_layer(routing=router))
    assert seen.pop("mask").shape == (21,)
    assert seen == {"token_ids": None, "bias": "mine", "training": True}


def test_jitter_moves_the_router_in_training_only():
    layer = make_layer(input_jitter=0.5)
    first, second = (np.asarray(layer(X)[1].expert_ids) for _ in range(2))
    assert np.any(first != second)
    np.testing.assert_array_equal(nnx.view(layer, deterministic=True)(X)[0], make_layer()(X)[0])
    layer.eval()
    np.testing.assert_array_equal(layer(X)[0], make_layer()(X)[0])
    with pytest.raises(ValueError, match="routing="):
        jmoe.MoE(layer.config, rngs=nnx.Rngs(params=0))


def test_nan_cannot_hide_in_the_selection_bias():
    layer, load = make_layer(selection_bias=True), np.array([1, np.nan, 2, 3, 0, 0, 0, 0])
    before = np.array(layer.router.selection_bias[...])
    with pytest.raises(ValueError, match="not finite"):
        layer.update_selection_bias(load)
    nnx.jit(jmoe.MoE.update_selection_bias)(layer, load)
    np.testing.assert_array_equal(layer.router.selection_bias[...], before)
    layer.router.selection_bias[...] = load
    assert np.isnan(layer(X)[0]).all()


@pytest.mark.newest
def test_selection_bias_balances_and_no_optimizer_touches_it():
    layer = make_layer(
        routing=TopK(2, score="sigmoid"), selection_bias=True, param_dtype=jnp.bfloat16
    )
    x, before = normal(512, 48), np.array(layer.router.selection_bias[...])
    optimizer = nnx.Optimizer(layer, optax.adamw(1e-3, weight_decay=1.0), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.state(m, nnx.Param)))(layer, optimizer)
    np.testing.assert_array_equal(layer.router.selection_bias[...], before)

    @nnx.jit
    def step(layer):
        load = layer(x)[1].expert_load
        layer.update_selection_bias(load, rate=5e-3)
        return load.max() / load.mean()

    ratios = [step(layer) for _ in range(150)]
    assert ratios[0] > 2 > 1.15 > ratios[-1]
    assert layer.router.selection_bias.dtype == jnp.float32


@pytest.mark.newest
def test_selection_bias_step():
    layer = jmoe.MoE(dataclasses.replace(CONFIG, selection_bias=True), rngs=nnx.Rngs(0))
    layer.update_selection_bias(np.array([9, 3, 3, 3, 3, 3, 0, 0]), rate=0.5)
    np.testing.assert_array_equal(layer.router.selection_bias[...], [-0.5, 0, 0, 0, 0, 0, 0.5, 0.5])
    with pytest.raises(ValueError, match=r"expected \[8\]"):
        layer.update_selection_bias(np.ones(7))
    with pytest.raises(ValueError, match="set selection_bias=True"):
        make_layer().update_selection_bias(np.ones(8))
