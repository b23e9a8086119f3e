"""Each routing method against its formula, written token by token in float64 NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import all_finite, assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe.routing import ExpertChoice, Hash, LoadBalanced, Sinkhorn, SparseMixer, Static, TopK
from jmoe.routing.capacity import over_capacity

T, E = 12, 8
LOGITS, BIAS = normal(T, E, scale=1.5), normal(E, scale=0.2)
TABLE, TOKEN_IDS = np.argsort(normal(20, E))[:, :3], np.arange(T)[::-1] + 5
MASK = np.arange(T) % 4 != 1
SCORES = {
    "softmax": lambda row: np.exp(row) / np.exp(row).sum(),
    "sigmoid": lambda row: 1 / (1 + np.exp(-row)),
    "sqrt_softplus": lambda row: np.sqrt(np.log1p(np.exp(row))),
}


def top(values, k):
    return np.argsort(-values, kind="stable")[:k]


def weights_at(method, scores, ids):
    return (
        scores[ids] / (scores[ids].sum() if method.normalize else 1) * getattr(method, "scale", 1)
    )


def top_k(method, logits, bias=0):
    for row in logits:
        capped = method.soft_cap * np.tanh(row / method.soft_cap) if method.soft_cap else row
        scores = SCORES[method.score](capped)
        groups = (scores + bias).reshape(method.num_groups, -1)
        ranks = np.sort(groups)[:, -1 if method.group_score == "max" else -2 :].sum(axis=1)
        groups[top(ranks, method.num_groups)[method.top_groups or method.num_groups :]] = -np.inf
        ids = top(groups.ravel(), method.k)
        yield ids, weights_at(method, scores, ids)


def sparse_mixer(method, logits):
    for row in logits:
        ids, weights = [], []
        for _ in range(method.k):
            left = [e for e in range(E) if e not in ids]
            ids.append(max(left, key=lambda e: row[e]))
            m = row[ids[-1]]
            near = [e for e in left if (m - row[e]) / max(abs(row[e]), m) <= 2 * method.epsilon]
            weights.append(np.exp(m) / np.exp(row[near]).sum())
        yield ids, weights


def hashed(method, logits, token_ids):
    for row, token in zip(logits, token_ids, strict=True):
        yield TABLE[token], weights_at(method, SCORES[method.score](row), TABLE[token])


def sinkhorn(method, logits, mask):
    plan = np.exp(logits)
    for _ in range(method.iterations):
        plan /= plan.sum(axis=1, keepdims=True)
        plan[mask] /= plan[mask].sum(axis=0)
    for row, balanced in zip(logits, plan, strict=True):
        ids = top(balanced, method.k)
        yield ids, weights_at(method, SCORES[method.score](row), ids)


def expert_choice(method, logits, mask):
    scores = np.array([SCORES["softmax"](row) for row in logits]) * mask[:, None]
    capacity = math.ceil(method.capacity_factor * mask.sum() / E)
    picks = [top(column, capacity) for column in scores.T]
    for t, row in enumerate(scores):
        ids = [e for e in top(row, E) if t in picks[e]][: method.max_per_token]
        empty = method.max_per_token - len(ids)
        yield ids + [-1] * empty, [*row[ids]] + [0] * empty


V3 = TopK(3, score="sigmoid", scale=2.5, num_groups=4, top_groups=2, group_score="top2")
CASES = {
    "renormalize": (TopK(3), top_k, {}),
    "default": (TopK(3, normalize=False), top_k, {}),
    "softmax_bias": (TopK(2, normalize=False, scale=6), top_k, {"bias": BIAS}),
    "groups_by_max": (TopK(3, num_groups=4, top_groups=2), top_k, {}),
    "groups_by_top2": (TopK(2, num_groups=2, top_groups=1, group_score="top2"), top_k, {}),
    "deepseek_v3": (V3, top_k, {"bias": BIAS}),
    "sqrt_softplus": (TopK(2, score="sqrt_softplus"), top_k, {"bias": BIAS}),
    "soft_cap": (TopK(2, normalize=False, soft_cap=1.5), top_k, {}),
    "all_experts": (TopK(E, score="sigmoid", normalize=False), top_k, {}),
    "sparse_mixer": (SparseMixer(3, epsilon=0.3), sparse_mixer, {}),
    "hash": (Hash(TABLE, score="sqrt_softplus", scale=1.5), hashed, {"token_ids": TOKEN_IDS}),
    "sinkhorn": (Sinkhorn(2, iterations=5), sinkhorn, {"mask": MASK}),
    "expert_choice": (ExpertChoice(2, capacity_factor=1.5), expert_choice, {"mask": MASK}),
}
each_case = pytest.mark.parametrize(("method", "oracle", "keywords"), CASES.values(), ids=CASES)


@jax.jit(static_argnums=0)
def _routing_and_gradient(method, logits, keywords):
    def total(logits):
        routing = method(logits, **keywords)
        return jnp.sum(routing.weights * normal(*routing.weights.shape)), routing

    gradient, routing = jax.grad(total, has_aux=True)(logits)
    return routing, gradient


def routing_and_gradient(method, logits, keywords):
    """Returns NumPy arrays, since indexing a JAX array compiles a program of its own."""
    return jax.device_get(_routing_and_gradient(method, logits, keywords))


def route(method, logits, **keywords):
    """Calls a method as one compiled program, and returns NumPy arrays."""
    return jax.device_get(jax.jit(lambda logits: method(logits, **keywords))(logits))


@each_case
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_ids_weights_and_gradients(method, oracle, keywords, seed):
    logits = normal(T, E, seed=seed, scale=1.5)

    def expected(logits):
        return [np.array(part) for part in zip(*oracle(method, logits, **keywords), strict=True)]

    routing, gradient = routing_and_gradient(method, logits, keywords)
    ids, weights = expected(logits.astype(float))
    np.testing.assert_array_equal(routing.expert_ids, ids)
    assert (routing.expert_ids.dtype, routing.weights.dtype) == (jnp.int32, jnp.float32)
    assert_close(routing.weights, weights)

    # A token's weights depend on its own logits alone, so one finite difference for each expert
    # gives that expert's column of the gradient for all tokens.
    columns = [expected(logits + step)[1] - expected(logits - step)[1] for step in 1e-7 * np.eye(E)]
    assert_close(gradient, np.einsum("etk,tk->te", columns, normal(*ids.shape)) / 2e-7)


@each_case
def test_extreme_logits(method, oracle, keywords):
    values = np.array([-np.inf, -3e38, -1e4, -90, 0, 90, 1e4, 3e38, np.inf], np.float32)
    logits = np.random.default_rng(0).choice(values, (T, E))
    logits[: len(values)] = values[:, None]
    routing, gradient = routing_and_gradient(method, logits, keywords)
    assert all_finite((routing, gradient))
    for ids in np.asarray(routing.expert_ids):
        assert len(set(ids[ids >= 0])) == np.sum(ids >= 0)


@each_case
def test_a_nan_token_changes_no_other(method, oracle, keywords):
    logits, others = LOGITS.copy(), np.arange(T) != 2
    logits[2] = np.nan
    actual, _ = routing_and_gradient(method, logits, keywords)
    without = {"mask": MASK & others} if "mask" in keywords else keywords
    expected, _ = routing_and_gradient(method, LOGITS, without)
    np.testing.assert_array_equal(actual.expert_ids[others], expected.expert_ids[others])
    np.testing.assert_array_equal(actual.weights[others], expected.weights[others])


@each_case
def test_replaying_its_own_ids_changes_nothing(method, oracle, keywords):
    routing, gradient = routing_and_gradient(method, LOGITS, keywords)
    recorded = np.array(routing.expert_ids)
    recorded[0] = -1
    recorded[4] = (recorded[4] + 1) % E
    replayed, replayed_gradient = routing_and_gradient(
        method, LOGITS, keywords | {"expert_ids": recorded}
    )
    same = np.arange(T) != 4
    np.testing.assert_array_equal(replayed.expert_ids[4], recorded[4])
    assert_close(
        *(
            jax.tree.map(lambda a: a[same], r)
            for r in ((replayed, replayed_gradient), (routing, gradient))
        )
    )


def test_ties_go_to_the_lower_id():
    logits = np.array([[1.0] * 4, [-0.0, -1, 0.0, -0.0]], np.float32)
    np.testing.assert_array_equal(TopK(2)(logits).expert_ids, [[0, 1], [0, 2]])


def test_saturated_scores_still_rank_and_normalize():
    routing = route(TopK(2, score="sigmoid"), np.float32([[30, 50, 40], [-200, -100, -101]]))
    np.testing.assert_array_equal(routing.expert_ids, [[1, 2], [1, 2]])
    np.testing.assert_allclose(routing.weights, [[0.5, 0.5], [0.731059, 0.268941]], rtol=1e-5)


def test_sinkhorn_evens_out_a_skewed_batch_in_training_only():
    logits = normal(512, E, scale=3) + 6 * (np.arange(E) == 0).astype(np.float32)
    busiest = [
        np.bincount(route(Sinkhorn(), logits, training=training).expert_ids[:, 0]).max()
        for training in (True, False)
    ]
    assert busiest[0] < 1.25 * 64 < 250 < busiest[1]


def test_fixed_routings():
    dealt = route(LoadBalanced(3), LOGITS)
    np.testing.assert_array_equal(
        dealt.expert_ids, [[(t * 3 + j) % E for j in range(3)] for t in range(T)]
    )
    np.testing.assert_array_equal(dealt.weights, np.ones((T, 3)))
    static = Static([[1, -1], [0, 7]], [[0.5, 9], [1, 2]])
    routing, gradient = routing_and_gradient(static, LOGITS[:2], {})
    np.testing.assert_array_equal(routing.expert_ids, [[1, -1], [0, 7]])
    np.testing.assert_array_equal(routing.weights, [[0.5, 0], [1, 2]])
    assert not np.any(gradient)
    assert len({Hash(TABLE), Hash(TABLE.copy()), Hash(TABLE[::-1])}) == 2


def test_traced_token_id_outside_the_table_goes_nowhere():
    routing, _ = routing_and_gradient(Hash(TABLE), LOGITS[:3], {"token_ids": np.array([-1, 20, 3])})
    np.testing.assert_array_equal(routing.expert_ids, [[-1] * 3, [-1] * 3, TABLE[3]])


_over_capacity = jax.jit(over_capacity, static_argnums=(1, 2))


@settings(max_examples=80)
@given(st.lists(st.integers(-1, 2), min_size=30, max_size=30), st.sampled_from([5, 10, 11]))
def test_capacity_keeps_the_earliest(ids, tenths):
    capacity = -(-tenths * sum(e >= 0 for e in ids) // 30)
    expected = [e >= 0 and ids[:n].count(e) >= capacity for n, e in enumerate(ids)]
    actual = _over_capacity(np.reshape(ids, (15, 2)), tenths / 10, 3)
    np.testing.assert_array_equal(np.asarray(actual).ravel(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TopK(0), "k=0 must be an integer of at least 1"),
        (lambda: TopK(9)(LOGITS), "k=9 is more than the 8 experts"),
        (lambda: TopK(2, score="relu"), "unknown score 'relu'"),
        (lambda: TopK(2, num_groups=3)(LOGITS), "num_groups=3 does not divide the 8"),
        (
            lambda: TopK(3, num_groups=4, top_groups=1)(LOGITS),
            "cannot supply k=3; raise top_groups to 2",
        ),
        (lambda: TopK(2, num_groups=2, top_groups=3), "more than num_groups=2"),
        (
            lambda: TopK(2, num_groups=8, top_groups=4, group_score="top2")(LOGITS),
            "two experts in a group",
        ),
        (lambda: TopK(2)(LOGITS[0]), r"expected \[T, E\]"),
        (lambda: TopK(2)(LOGITS, BIAS[:4]), r"bias has shape \[4\]; expected \[8\]"),
        (lambda: TopK(2)(LOGITS, expert_ids=TABLE[:T]), r"expected \[12, 2\]"),
        (lambda: TopK(3)(LOGITS, expert_ids=TABLE[:T] + 1), "holds 8"),
        (lambda: Hash(TABLE + 1)(LOGITS, token_ids=TOKEN_IDS), "table holds 8"),
        (
            lambda: Hash(TABLE)(LOGITS, token_ids=TOKEN_IDS + 4),
            "holds 20, but the table has 20 rows",
        ),
        (lambda: Static(TABLE)(LOGITS), "for 20 tokens, but the call has 12"),
        (lambda: ExpertChoice(9)(LOGITS), "max_per_token=9"),
        (lambda: SparseMixer(epsilon=-1), "epsilon=-1"),
    ],
)
def test_impossible_settings_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
