"""The static choices of a parallel call, the bounds on a round, and what is on the wire."""

import subprocess
import sys

import dispatch
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch import collectives, lowered_forward
from helpers import make_layer, normal, on_mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import SHAPES

from jmoe.parallel import Traffic
from jmoe.parallel.dispatch.all_to_all import AllToAll, Ragged
from jmoe.parallel.dispatch.rounds import next_round
from jmoe.parallel.schedule import choose_dispatch, decide_overlap

USUAL = {"dispatches": True, "platform": "tpu", "has_shared": True}
USUAL |= {"num_tokens": 4096, "needs_all_rows": False}


@pytest.mark.parametrize(
    ("asked", "change", "shared", "halves"),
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
        (True, {"dispatches": False}, "no token travels", "no token travels"),
    ],
)
def test_overlap(asked, change, shared, halves):
    decisions = decide_overlap(asked, **USUAL | change)
    for (on, reason), expected in zip(decisions, (shared, halves), strict=True):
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
def test_rounds_send_each_slot_once_and_within_the_bounds(kind):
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


def test_fp8_travels_as_bytes_in_both_passes():
    parallel = on_mesh((4,), dispatch="low_latency")
    layer = make_layer(hidden_size=256, parallel=parallel, recipe="fp8_block", dtype=jnp.bfloat16)
    step = jax.jit(jax.grad(lambda m, x: jnp.sum(m(x)[0].astype(jnp.float32) ** 2), (0, 1)))
    found = collectives(step.lower(layer, normal(32, 256)).compile())
    row = 256 + 2 * 4  # Codes, and a float32 scale for each 128.
    assert sorted((c.dtype, c.size // 32) for c in found if c.kind == "all-to-all") == [
        ("u16", 2 * 256),  # The output.
        ("u16", 2 * 256 + 2 * 4),  # The gradients of the input and of its routing weights.
        ("u8", row),  # The output's cotangent.
        ("u8", row + 2 * 8),  # The input, with its ids and weights.
    ]
    sent = f"{3 * 8 * (row + 16):,} to dispatch and {3 * 8 * 512:,} to combine"
    assert sent in layer.explain(num_tokens=32)


def test_fp8_halves_the_payload_at_deepseek_s_width():
    def payload(recipe):
        parallel = on_mesh((8,), dispatch="all_to_all")
        found = collectives(lowered_forward(SHAPES["deepseek"], parallel, 4096, recipe).compile())
        return next(c for c in found if c.kind == "all-to-all" and "dispatch" in c.scope)

    fp8, bfloat16 = payload("fp8_block"), payload(None)
    assert (fp8.dtype, bfloat16.dtype) == ("u8", "u16")
    assert fp8.size <= 0.53 * bfloat16.size


def test_all_to_all_needs_a_quarter_of_all_gather_s_room_on_64_ranks(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    command = [sys.executable, dispatch.__file__, "--ranks=64", "--dispatch=all_gather,all_to_all"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    gathered, sent = (np.array(line.split("|")[2:4], float) for line in lines[-2:])
    assert np.all((sent > 0) & (sent <= gathered / 4))
