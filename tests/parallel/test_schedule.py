"""The static choices of a parallel call, and the bounds on a round."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe.parallel import Traffic
from jmoe.parallel.dispatch.all_to_all import AllToAll, Ragged
from jmoe.parallel.dispatch.rounds import next_round
from jmoe.parallel.schedule import choose_dispatch, decide_overlap

USUAL = {"dispatches": True, "platform": "tpu", "has_shared": True}
USUAL |= {"num_tokens": 4096, "needs_all_rows": False}


@pytest.mark.parametrize(
    ("asked", "change", "shared", "micro_batches"),
    [
        (None, {}, True, True),
        (None, {"platform": "gpu", "num_tokens": 256}, True, True),
        (None, {"num_tokens": 255}, True, "fewer than 256 tokens"),
        (None, {"has_shared": False}, "no shared expert", True),
        (None, {"platform": "cpu"}, "a CPU", "a CPU"),
        (None, {"needs_all_rows": True}, True, "per-tensor scale"),
        (False, {}, "overlap=False", "overlap=False"),
        (True, {"platform": "cpu", "num_tokens": 2}, True, True),
        (True, {"num_tokens": 1}, True, "fewer than 2 tokens"),
        (True, {"needs_all_rows": True}, True, "per-tensor scale"),
        (True, {"dispatches": False}, "no token leaves its device", "no token leaves its device"),
    ],
)
def test_overlap(asked, change, shared, micro_batches):
    decisions = decide_overlap(asked, **USUAL | change)
    for (on, reason), expected in zip(decisions, (shared, micro_batches), strict=True):
        assert on == (expected is True)
        assert on or expected in reason


def traffic(ranks, tokens, k, experts):
    sizes = {"num_ranks": ranks, "num_tokens": tokens, "experts_per_rank": experts // ranks}
    return Traffic(axis="expert", k=k, headroom=1.25, **sizes)


@pytest.mark.parametrize(
    ("ranks", "tokens", "k", "expected"),
    [
        (4, 4096, 8, "all_gather"),
        (2, 1, 8, "all_gather"),
        (8, 4096, 8, "all_to_all"),
        (2, 4096, 2, "all_to_all"),
        (64, 128, 8, "low_latency"),
        (64, 129, 8, "all_to_all"),
        (256, 128, 8, "all_to_all"),
    ],
)
def test_auto(ranks, tokens, k, expected):
    assert choose_dispatch(traffic(ranks, tokens, k, 256))[0] == expected


@pytest.mark.parametrize("kind", [AllToAll, Ragged])
def test_rounds_send_each_assignment_once_and_within_the_bounds(kind):
    dispatcher = kind(traffic(8, 64, 4, 16))
    step = jax.jit(jax.vmap(lambda ids: next_round(dispatcher, ids)[1:], axis_name="expert"))

    @settings(max_examples=30)
    @given(st.integers(0, 999), st.floats(0.02, 20), st.floats(0, 1))
    def check(seed, evenness, filled):
        rng = np.random.default_rng(seed)
        ids = rng.choice(16, (8, 64, 4), p=rng.dirichlet(np.full(16, evenness)))
        waiting = np.where(rng.random(ids.shape) < filled, ids, -1).astype(np.int32)
        while (waiting >= 0).any():
            going, rest = map(np.asarray, step(waiting))
            np.testing.assert_array_equal(going + rest + 1, waiting)
            assert 0 < np.bincount(going[going >= 0] // 2).max() <= dispatcher.pair_limit
            waiting = rest

    check()
