"""Dispatchers as a user would write them, including some that break the contract."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    scalar_experts,
    with_gradients,
)
from jax import lax

import jmoe
from jmoe.parallel import Dispatcher

# The tokens, their routing, the experts, and the cotangent of the output.
ARGUMENTS = normal(256, 16), random_routing(256, 8, 2), random_weights(8, 12, 16), normal(256, 16)


class Ring(Dispatcher):
    """Sends all of a rank's tokens to every rank, by rotating them around a ring."""

    def _rotate(self, x, steps):
        size = self.traffic.num_ranks
        return lax.ppermute(x, self.traffic.axis, [(r, (r + steps) % size) for r in range(size)])

    def start_dispatch(self, route, payload):
        return [self._rotate(payload, steps) for steps in range(self.traffic.num_ranks)]

    def finish_dispatch(self, route, in_flight):
        return jnp.concatenate(in_flight)

    def start_combine(self, route, payload, decode):
        parts = jnp.split(payload, self.traffic.num_ranks)
        return [self._rotate(part, -steps) for steps, part in enumerate(parts)]

    def finish_combine(self, route, in_flight, decode):
        return jax.tree.map(lambda *parts: sum(parts), *map(decode, in_flight))


def test_a_user_s_dispatcher():
    actual = with_gradients(jmoe.fused_moe, parallel=on_mesh((4,), dispatch=Ring))
    expected = with_gradients(jmoe.reference.fused_moe)
    assert_close(jax.jit(actual)(*ARGUMENTS), jax.jit(expected)(*ARGUMENTS))


def test_a_dispatcher_that_never_admits_a_token_gives_nan_and_no_hang():
    class Stubborn(Ring):
        pair_limit = 512

        def admit(self, pairs):
            return (pairs > 0) & (jnp.arange(64) != 3)

    y = jmoe.fused_moe(*ARGUMENTS[:3], parallel=on_mesh((4,), dispatch=Stubborn))
    assert np.flatnonzero(np.isnan(y).any(axis=1)).tolist() == [3, 67, 131, 195]


def test_a_dispatcher_that_breaks_its_limit_gives_nan():
    overfull = type("Overfull", (Ring,), {"pair_limit": 64})
    assert np.isnan(jmoe.fused_moe(*ARGUMENTS[:3], parallel=on_mesh((4,), dispatch=overfull))).all()


class Trickle(Ring):
    """Admits one token from each rank in each round."""

    pair_limit = 2

    def admit(self, pairs):
        return (pairs > 0) & (jnp.cumsum(pairs, 1) == 1)


@pytest.mark.parametrize("keywords", [{"max_tokens": 1}, {"dispatch": Trickle}])
def test_chunks_and_rounds_add_bfloat16_gradients_in_float32(keywords):
    x = np.ones((640, 1), jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    routing = jmoe.Routing(np.zeros((640, 1), np.int32), np.ones((640, 1), np.float32))
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), scalar_experts(1, 1))
    run = with_gradients(jmoe.fused_moe, activation="relu", parallel=on_mesh((2,), **keywords))
    assert jax.jit(run)(x, routing, weights, x)["up"][0] == 640
