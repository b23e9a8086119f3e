"""The running estimate, and when a move is proposed."""

import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.parallel import Balancer, Placement, plan_placement

IN_ORDER = Placement(range(4), num_experts=4, num_ranks=2)


def fed(*loads, **options):
    balancer = Balancer(**options)
    for load in loads:
        balancer.update(load)
    return balancer


def test_estimate_is_a_weighted_mean_of_the_steps():
    assert Balancer().load is None
    assert fed(jnp.array([6, 0])).load.tolist() == [6, 0]
    assert fed([6, 0], [0, 3], decay=0.5).load.tolist() == [2, 2]
    assert fed([6, 0], [0, 3], decay=0).load.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("min_gain", "move_cost", "moves"),
    [(0.16, 0, True), (0.17, 0, False), (0.06, 0.2, True), (0.07, 0.2, False)],
)
def test_gain_must_cover_the_move(min_gain, move_cost, moves):
    """Moving half of the slots takes a sixth off the busiest rank."""
    balancer = fed([3, 3, 2, 2], min_gain=min_gain, move_cost=move_cost)
    assert (balancer.propose(IN_ORDER) is not None) == moves


def test_ignores_noise_and_follows_a_shift():
    rng, balancer, changes = np.random.default_rng(0), Balancer(), []
    before, after = (shares / shares.sum() for shares in rng.lognormal(size=(2, 32)))
    placement = plan_placement(before, num_ranks=8, num_slots=40)
    stale = placement.rank_load(after).max() * 8
    for step in range(1, 601):
        balancer.update(rng.multinomial(rng.integers(32, 256), before if step <= 300 else after))
        if step % 10 == 0 and (proposal := balancer.propose(placement)):
            placement = proposal
            changes.append(step)
    assert changes
    assert min(changes) > 300
    assert max(changes) < 450
    assert placement.rank_load(after).max() * 8 < 1.15 < 1.5 < stale


@pytest.mark.parametrize("loads", [[], [np.zeros(4)], [np.ones(4)]])
def test_proposes_whatever_the_cost_only_when_experts_or_ranks_are_amiss(loads):
    balancer = fed(*loads, min_gain=1)
    whole = Placement([0, 1, 2, 3, 0, 1], num_experts=4, num_ranks=3)
    wounded = Placement([0, 1, -1, -1, 0, 1], num_experts=4, num_ranks=3)
    assert balancer.propose(whole) is None
    healed = balancer.propose(wounded)
    assert (healed.missing, healed.alive.tolist()) == ((), [True, False, True])
    assert balancer.propose(healed) is None
    assert balancer.propose(healed, alive=[True] * 3).alive.all()
    assert not balancer.propose(whole, alive=[True, True, False]).alive[2]


def test_proposals_keep_groups_within_nodes():
    load, old = [9, 9, 1, 1, 5, 5, 5, 5], Placement(range(8), num_experts=8, num_ranks=4)
    new = fed(load, num_groups=2, num_nodes=2).propose(old)
    assert new.rank_load(load).tolist() == [10] * 4
    load = [9, 9, 9, 9, 1, 1, 1, 1]
    assert fed(load).propose(old)
    assert fed(load, num_groups=2, num_nodes=2).propose(old) is None


def test_a_refused_load_leaves_the_estimate():
    balancer = fed([1, 2, 3])
    with pytest.raises(ValueError, match=r"load\[1\] is nan"):
        balancer.update([1, np.nan, 1])
    with pytest.raises(ValueError, match=r"expected \[3\]"):
        balancer.update([1, 1])
    assert balancer.load.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="each layer a Balancer"):
        balancer.propose(IN_ORDER)
    with pytest.raises(TypeError, match="must be a Placement"):
        balancer.propose(None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("decay", 1.5), ("min_gain", np.nan), ("move_cost", -1), ("move_cost", "1"), ("num_nodes", 0)],
)
def test_refuses_bad_options(name, value):
    with pytest.raises(ValueError, match=f"{name}="):
        Balancer(**{name: value})
