"""The custom VJPs of `fused_moe` and `grouped_matmul` at their edges."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import assert_close, normal, random_routing, random_weights, with_gradients

import jmoe

X, ROUTING, WEIGHTS = normal(6, 24), random_routing(6, 4, 2), random_weights(4, 10, 24)


@pytest.mark.parametrize("wrt", [0, 1])
@pytest.mark.parametrize("function", ["fused_moe", "parallel", "grouped_matmul"])
def test_second_derivatives_are_refused(function, wrt):
    def loss(x, up):
        if function == "grouped_matmul":
            return jmoe.grouped_matmul(x, up, np.array([2, 0, 3, 1])).sum()
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("expert",))
        parallel = jmoe.parallel.ExpertParallel(mesh) if function == "parallel" else None
        return jmoe.fused_moe(
            x, ROUTING, dataclasses.replace(WEIGHTS, up=up), parallel=parallel
        ).sum()

    second = jax.grad(lambda *a: jax.grad(loss, 1 - wrt)(*a).sum(), wrt)
    with pytest.raises(TypeError, match="first-order gradients only"):
        jax.eval_shape(second, X, WEIGHTS.up)


def test_zero_tokens_have_zero_gradients():
    gradients = jax.grad(lambda w: jmoe.fused_moe(X[:0], random_routing(0, 4, 2), w).sum())(WEIGHTS)
    assert not any(np.any(g) for g in jax.tree.leaves(gradients))


@pytest.mark.newest
def test_numpy_arguments_and_cotangents_without_jit():
    weights = random_weights(2, 4, 8, biases=True)
    arguments = normal(3, 8), random_routing(3, 2, 1), weights, normal(3, 8, seed=1)
    with jax.disable_jit():
        actual = with_gradients(jmoe.fused_moe)(*arguments)
    assert_close(actual, jax.jit(with_gradients(jmoe.reference.fused_moe))(*arguments))


def test_each_pullback_of_one_traced_call_has_its_own_gradients():
    """JAX traces a forward rule for each set of inputs, and remembers only the last one's tree."""

    def pullbacks(function):
        call = jax.jit(lambda x, w: function(x, ROUTING, w))
        by_weights = jax.vjp(lambda w: call(X, w), WEIGHTS)[1]
        by_x = jax.vjp(lambda x: call(x, WEIGHTS), X)[1]
        by_up = jax.vjp(lambda up: call(X, dataclasses.replace(WEIGHTS, up=up)), WEIGHTS.up)[1]
        return [pullback(X) for pullback in (by_weights, by_x, by_up)]

    assert_close(pullbacks(jmoe.fused_moe), jax.jit(lambda: pullbacks(jmoe.reference.fused_moe))())
