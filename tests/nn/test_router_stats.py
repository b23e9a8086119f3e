"""The router's own input and results, packed sequences, and the loss of an accumulated batch."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import CONFIG, assert_close, make_layer, normal, on_mesh
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from layer_inputs import EVERYTHING, MASK, X

import jmoe
from jmoe.reference import stats as reference_stats

pytestmark = pytest.mark.newest

SEGMENTS = np.array([[5, 5, -3, -3, -3, 900, 5], [5, 5, 5, 1, 1, 1, 2], [0] * 7])
stats_of = jax.jit(lambda layer, x, **keywords: layer(x, router_stats=True, **keywords)[1])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def test_a_plain_call_returns_the_seven_fields_of_the_first_release():
    stats = jax.eval_shape(lambda: make_layer()(X)[1])
    assert type(stats) is jmoe.MoEStats
    assert len(jax.tree.leaves(stats)) == len(dataclasses.fields(stats)) == 7


def test_logits_probabilities_and_packed_sequences():
    layer, x = make_layer(router_bias=True), np.where(MASK[..., None], X, np.nan)
    stats = jax.device_get(stats_of(layer, x, mask=MASK, segment_ids=SEGMENTS))
    logits = X @ np.asarray(layer.router.weight[...]).T + np.asarray(layer.router.bias[...])
    assert_close(stats.logits, np.where(MASK[..., None], logits, 0))
    ids, probabilities = np.argsort(-logits)[..., :2], softmax(logits)
    assert_close(stats.probability_sums, probabilities[MASK].sum(axis=0))
    assert_close(stats.balance_loss, reference_stats.balance_loss(ids[MASK], probabilities[MASK]))
    expected = reference_stats.sequence_balance_loss(ids, probabilities, MASK, SEGMENTS)
    assert_close(stats.sequence_balance_loss, expected)


def test_packed_sequences_have_the_gradient_of_separate_ones():
    def gradient(x, **keywords):
        def loss(layer):
            return layer(x, **keywords)[1].sequence_balance_loss

        return jax.jit(jax.grad(loss))(make_layer()).router.weight[...]

    packed = gradient(X.reshape(21, 48), mask=MASK.ravel(), segment_ids=np.arange(21) // 7)
    assert_close(packed, gradient(X, mask=MASK))


def test_the_logits_are_sharded_as_the_tokens_on_explicit_axes():
    parallel = on_mesh((2,), AxisType.Explicit)
    by_row = NamedSharding(parallel.mesh, PartitionSpec("expert"))
    x, segments = jax.device_put((X[:2], SEGMENTS[:2]), by_row)
    stats = stats_of(make_layer(parallel=parallel), x, segment_ids=segments)
    assert stats.logits.sharding.spec[0] == "expert"
    assert_close(stats, stats_of(make_layer(), X[:2], segment_ids=SEGMENTS[:2]))


def test_microbatches_that_each_favor_an_expert_are_even_together():
    routing = jmoe.routing.TopK(1, normalize=False)
    layer = make_layer(hidden_size=4, num_experts=4, routing=routing)
    layer.router.weight[...] = 2 * np.eye(4, dtype=np.float32)
    parts = [stats_of(layer, np.tile(row, (8, 1))) for row in np.eye(4, dtype=np.float32)]
    total = jax.tree.map(lambda *x: sum(x), *parts)
    assert jmoe.balance_loss(total.expert_load, total.probability_sums) == pytest.approx(1)
    assert total.balance_loss / 4 == pytest.approx(4 * softmax(np.array([2, 0, 0, 0]))[0])


def test_accumulated_gradients_of_the_balance_loss_are_those_of_the_whole_batch():
    layer = make_layer()
    whole = jax.jit(jax.value_and_grad(lambda layer: layer(X, mask=MASK)[1].balance_loss))(layer)
    load = sum(stats_of(layer, x, mask=mask).expert_load for x, mask in zip(X, MASK, strict=True))

    @jax.jit
    @jax.value_and_grad
    def share(layer, x, mask):
        sums = stats_of(layer, x, mask=mask).probability_sums
        return mask.sum() / MASK.sum() * jmoe.balance_loss(load, sums)

    parts = [share(layer, x, mask) for x, mask in zip(X, MASK, strict=True)]
    assert_close(jax.tree.map(lambda *x: sum(x), *parts), whole)


def test_the_router_reads_its_own_input():
    layer, seen = make_layer(**EVERYTHING), normal(*X.shape, seed=1)
    seen[~MASK] = np.nan

    def results(function):
        def run(layer, x, seen):
            y, pull_back = jax.vjp(function, layer, x, seen)
            return y, pull_back(X)

        return jax.jit(run)

    found = results(lambda layer, x, seen: layer(x, mask=MASK, router_input=seen)[0])
    expected = results(lambda m, x, seen: jmoe.reference.moe(m, x, mask=MASK, router_input=seen))
    assert_close(found(layer, X, seen), expected(layer, X, seen))
    logits = stats_of(make_layer(), X, router_input=X[::-1]).logits
    assert_close(logits, X[::-1] @ np.asarray(make_layer().router.weight[...]).T)

    seen[0, 0, 0] = np.inf
    is_nan = np.isnan(found(layer, X, seen)[0]).any(axis=-1)
    assert np.argwhere(is_nan).tolist() == [[0, 0]]


def test_bad_arguments_are_refused():
    layer = make_layer(CONFIG)
    with pytest.raises(ValueError, match=r"router_input has shape \[7, 48\]; expected \[3, 7, 48"):
        layer(X, router_input=X[0])
    with pytest.raises(TypeError, match="segment_ids has dtype bool"):
        layer(X, segment_ids=MASK)
    with pytest.raises(ValueError, match=r"probability_sums has shape \[3\]; expected \[4\]"):
        jmoe.balance_loss(np.ones(4, int), np.ones(3, np.float32))


@pytest.mark.exhaustive
def test_calibration_routes_by_the_routers_input():
    layer = make_layer(recipe="fp8_tensor")
    with pytest.warns(UserWarning, match="6 of"):  # Equal inputs all choose the same two experts.
        layer.calibrate(X, router_input=np.ones_like(X))
