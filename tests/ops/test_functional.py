"""`fused_moe` and `grouped_matmul` against NumPy, and what they refuse."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, random_routing, random_weights, scalar_experts
from hypothesis import given, settings
from hypothesis import strategies as st

import jmoe

X, ROUTING, WEIGHTS = normal(6, 24), random_routing(6, 4, 2), random_weights(4, 10, 24)


def numpy_moe(x, routing, weights):
    y = np.zeros(x.shape)
    for (t, j), e in np.ndenumerate(routing.expert_ids):
        if e >= 0:
            gate, up = weights.gate[e] @ x[t].astype(float), weights.up[e] @ x[t].astype(float)
            y[t] += routing.weights[t, j] * (weights.down[e] @ (gate / (1 + np.exp(-gate)) * up))
    return y


@pytest.mark.parametrize("function", [jmoe.fused_moe, jmoe.reference.fused_moe])
@settings(max_examples=40)
@given(st.lists(st.integers(-1, 3), min_size=12, max_size=12))
def test_any_routing_matches_a_loop_over_tokens(function, ids):
    routing = dataclasses.replace(ROUTING, expert_ids=np.reshape(ids, (6, 2)))
    assert_close(function(X, routing, WEIGHTS), numpy_moe(X, routing, WEIGHTS))


@pytest.mark.parametrize("function", [jmoe.grouped_matmul, jmoe.reference.grouped_matmul])
def test_grouped_matmul_matches_numpy(function):
    w = WEIGHTS.up
    expected = np.concatenate([X[:2] @ w[0].T, X[2:5] @ w[2].T, np.zeros((1, 10))])
    assert_close(function(X, w, np.array([2, 0, 3, 0])), expected)
    assert function(X[:0], w, np.zeros(4, int)).shape == (0, 10)


def test_traced_group_sizes_are_clamped():
    run = jax.jit(lambda sizes: jmoe.grouped_matmul(X, WEIGHTS.up, sizes))
    np.testing.assert_array_equal(run(np.array([2, -3, 9, 1])), run(np.array([2, 0, 4, 0])))


def test_traced_id_out_of_range_is_an_empty_assignment():
    run = jax.jit(
        lambda ids: jmoe.fused_moe(
            np.ones((1, 1), np.float32),
            jmoe.Routing(ids, np.ones((1, 4), np.float32)),
            scalar_experts(1, 2, 3, 4),
            activation="relu",
        )
    )
    assert run(np.array([[4, -2, 1, 1000]])).item() == 2


def test_wide_ids_do_not_wrap():
    with jax.enable_x64():
        ids = np.where(ROUTING.expert_ids == 1, 2**32 + 1, ROUTING.expert_ids.astype(np.int64))
        y = jax.jit(jmoe.fused_moe)(X, jmoe.Routing(ids, ROUTING.weights), WEIGHTS)
    assert_close(
        y, numpy_moe(X, jmoe.Routing(np.where(ids > 3, -1, ids), ROUTING.weights), WEIGHTS)
    )


def test_leading_axes_and_vmap():
    shaped = jax.tree.map(lambda a: a.reshape(2, 3, -1), (X, ROUTING))
    expected = numpy_moe(X, ROUTING, WEIGHTS).reshape(2, 3, 24)
    assert_close(jmoe.fused_moe(*shaped, WEIGHTS), expected)
    assert_close(jax.vmap(jmoe.fused_moe, (0, 0, None))(*shaped, WEIGHTS), expected)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "dtype", "expected"),
    [
        (jnp.bfloat16, jnp.bfloat16, None, jnp.bfloat16),
        (jnp.bfloat16, jnp.float32, None, jnp.float32),
        (jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16),
        (np.float64, jnp.bfloat16, None, jnp.float32),
    ],
)
def test_dtypes_follow_flax(x_dtype, weight_dtype, dtype, expected):
    weights = random_weights(4, 10, 24, dtype=weight_dtype)

    def run(weights):
        y, pull_back = jax.vjp(
            lambda w: jmoe.fused_moe(X.astype(x_dtype), ROUTING, w, dtype=dtype), weights
        )
        return y, pull_back(y)[0].up

    y, gradient = jax.eval_shape(run, weights)
    assert (y.dtype, gradient.dtype) == (expected, weight_dtype)


def weights_with(**changes):
    return {"weights": dataclasses.replace(WEIGHTS, **changes)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"x": X[:, :20]},
            ValueError,
            r"weights.up has shape \[4, 10, 24\]; expected \[E, I, 20\]",
        ),
        ({"x": X[:5]}, ValueError, r"expert_ids has shape \[6, 2\]; expected \[5, k\]"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32; use one of float32"),
        ({"x": X.astype(jnp.float8_e4m3fn)}, TypeError, "float8_e4m3fn.*recipe="),
        ({"x": X.tolist()}, TypeError, "not list"),
        ({"routing": (ROUTING.expert_ids, ROUTING.weights)}, TypeError, "jmoe.Routing"),
        ({"routing": jmoe.Routing(ROUTING.weights, ROUTING.weights)}, TypeError, "integer dtype"),
        ({"routing": jmoe.Routing(ROUTING.expert_ids, X)}, ValueError, r"expected \[6, 2\]"),
        (
            {"routing": jmoe.Routing(ROUTING.expert_ids * 0 + 4, ROUTING.weights)},
            ValueError,
            "holds 4",
        ),
        (
            {"routing": jmoe.Routing(ROUTING.expert_ids * 0 - 2, ROUTING.weights)},
            ValueError,
            "holds -2",
        ),
        (weights_with(down=WEIGHTS.up), ValueError, r"weights.down.*expected \[4, 24, 10\]"),
        (weights_with(up_bias=X), ValueError, r"up_bias.*expected \[4, 10\]"),
        (weights_with(gate=None), ValueError, "is gated"),
        (weights_with(input_scale=X[0, :4]), ValueError, "no single scale"),
        ({"activation": "relu"}, ValueError, "is ungated"),
        ({"activation": "silu"}, ValueError, "unknown activation 'silu'.*'swiglu'"),
        ({"activation": lambda: 0}, TypeError, r"\(gate, up\)"),
        ({"activation": lambda g, u: g.sum()}, ValueError, "elementwise"),
        ({"recipe": "fp8"}, ValueError, "unknown recipe 'fp8'.*'fp8_block'"),
        ({"recipe": jmoe.quant.MXFP8}, TypeError, r"Recipe\(weights="),
        ({"backend": "cuda"}, ValueError, "unknown backend 'cuda'.*'hopper'"),
        ({"parallel": "expert"}, TypeError, "ExpertParallel"),
        ({"dtype": jnp.int8}, TypeError, "dtype int8"),
    ],
)
def test_bad_arguments_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        jmoe.fused_moe(**{"x": X, "routing": ROUTING, "weights": WEIGHTS} | changes)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([2, 2, 2, 1], "at most the 6 rows"), ([3, -1, 0, 0], "negative"), ([6], r"expected \[4\]")],
)
def test_bad_group_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        jmoe.grouped_matmul(X, WEIGHTS.up, np.array(sizes))
