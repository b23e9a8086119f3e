"""Plans are valid, at least as even as EPLB's, and near the previous one."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.parallel.placement import POLICIES, after_drift, max_over_mean, sample_layers
from jmoe.parallel import Placement, plan_placement


def skewed(num_experts, seed=0):
    return np.random.default_rng(seed).lognormal(size=num_experts)


def rows(placement):
    return placement.slot_experts.reshape(placement.num_ranks, -1)


def moves(old, new):
    return np.sum((old.slot_experts != new.slot_experts) & (new.slot_experts >= 0))


def assert_valid(placement, num_groups=1, num_nodes=1, **_):
    assert placement.missing == ()
    group_size, groups_seen = placement.num_experts // num_groups, set()
    for node in np.split(rows(placement), num_nodes if num_groups > 1 else 1):
        experts = set(node[node >= 0])
        groups = {expert // group_size for expert in experts}
        assert not groups & groups_seen
        groups_seen |= groups
        for row in node[node[:, 0] >= 0]:
            assert len(set(row)) == row.size or row.size > len(experts)


@pytest.mark.parametrize("policy", POLICIES)
def test_balances_at_least_as_well_as_eplb(policy):
    ours, eplb = [], []
    for layer in sample_layers(policy):
        plan = plan_placement(layer.load, **layer.sizes)
        assert_valid(plan, **layer.sizes)
        ours.append(max_over_mean(plan, layer.load))
        eplb.append(layer.eplb)
    ours, eplb = np.array(ours), np.array(eplb)
    assert np.mean(ours <= eplb + 1e-3) >= 0.9
    assert (ours < 1.05 * eplb).all()
    assert ours.mean() < eplb.mean()


@pytest.mark.parametrize("policy", POLICIES)
def test_few_slots_move_after_a_drift(policy):
    rng = np.random.default_rng(1)
    moved, _, excess = np.transpose([after_drift(layer, rng) for layer in sample_layers(policy)])
    assert moved.mean() <= 0.1
    assert excess.max() <= 1.02


@pytest.mark.parametrize("num_ranks", [40, 80])
def test_few_slots_move_when_ranks_have_only_one_or_two(num_ranks):
    """Swaps soon run out here, so the plan is a fresh one that is fitted to the old ranks."""
    rng, moved = np.random.default_rng(0), []
    for seed in range(10):
        load, sizes = skewed(64, seed), {"num_ranks": num_ranks, "num_slots": 80}
        old = plan_placement(load, **sizes)
        new = plan_placement(load * rng.normal(1, 0.1, 64), previous=old, **sizes)
        moved.append(moves(old, new) / 80)
    assert np.mean(moved) <= 0.2


@st.composite
def problems(draw):
    """Draws a load, the sizes, the live ranks, and any placement at all to start from."""
    num_groups, num_nodes = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    num_experts = num_groups * draw(st.integers(1, 5))
    num_ranks = num_nodes * draw(st.integers(1, 4))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    alive, was_alive = rng.random((2, num_ranks)) < draw(st.sampled_from([1, 0.7]))
    alive[rng.integers(num_ranks)] = was_alive[rng.integers(num_ranks)] = True
    slots_per_rank = -(-num_experts // alive.sum()) + draw(st.integers(0, 3))
    table = np.where(
        was_alive[:, None], rng.integers(num_experts, size=(num_ranks, slots_per_rank)), -1
    )
    previous = Placement(table.reshape(-1), num_experts=num_experts, num_ranks=num_ranks)
    load = rng.lognormal(0, draw(st.sampled_from([0, 1, 3])), num_experts)
    load[rng.random(num_experts) < draw(st.sampled_from([0, 0.5, 1]))] = 0
    sizes = {"num_groups": num_groups, "num_nodes": num_nodes, "num_ranks": num_ranks}
    return load, sizes | {"num_slots": table.size}, alive, previous


@settings(max_examples=150)
@given(problems())
def test_any_plan_is_valid_stable_and_keeps_slots(problem):
    load, sizes, alive, previous = problem
    with warnings.catch_warnings(record=True) as spans_nodes:
        warnings.simplefilter("always")
        fresh = plan_placement(load, alive=alive, **sizes)
        revised = plan_placement(load, alive=alive, previous=previous, **sizes)
        assert plan_placement(load * 4, alive=alive, **sizes) == fresh
        for plan in (fresh, revised):
            assert plan_placement(load, previous=plan, **sizes) == plan
    assert all("span nodes" in str(warning.message) for warning in spans_nodes)
    for plan in (fresh, revised):
        assert_valid(plan, **({} if spans_nodes else sizes))
        assert (plan.alive == alive).all()
    assert revised.rank_load(load).max() <= 1.02 * fresh.rank_load(load).max()
    for old, new in zip(rows(previous), rows(revised), strict=True):
        assert set(old) & set(new) == set(old[old == new])


def test_small_plans_are_near_the_best_there_is():
    tables = itertools.combinations_with_replacement(itertools.combinations(range(5), 2), 3)
    every = [Placement(np.ravel(table), num_experts=5, num_ranks=3) for table in tables]
    ratios = []
    for load in (skewed(5, seed) for seed in range(20)):
        best = min(max_over_mean(p, load) for p in every if not p.missing)
        ratios.append(max_over_mean(plan_placement(load, num_ranks=3, num_slots=6), load) / best)
    assert np.mean(ratios) < 1.02


@pytest.mark.parametrize("load", [np.zeros(8), np.full(8, 1e308), np.full(8, 5e-324)])
def test_extreme_even_loads_spread_replicas_evenly(load):
    plan = plan_placement(load, num_ranks=4, num_slots=16)
    assert np.bincount(plan.slot_experts).tolist() == [2] * 8


def test_no_load_is_no_reason_to_move():
    old = plan_placement(skewed(16), num_ranks=4, num_slots=24)
    assert plan_placement(np.zeros(16), num_ranks=4, num_slots=24, previous=old) == old


def test_a_rank_dies_and_comes_back():
    load, sizes = skewed(64), {"num_ranks": 8, "num_slots": 80}
    table = rows(plan_placement(load, **sizes)).copy()
    table[3] = -1
    wounded = Placement(table.reshape(-1), num_experts=64, num_ranks=8)
    assert wounded.missing

    healed = plan_placement(load, previous=wounded, **sizes)
    whole = plan_placement(load, previous=healed, alive=[True] * 8, **sizes)
    assert (healed.alive.sum(), whole.alive.sum()) == (7, 8)
    for old, new in [(wounded, healed), (healed, whole)]:
        assert_valid(new)
        assert max_over_mean(new, load) < 1.02
        assert moves(old, new) <= 20  # Twice the rank's slots.


def test_nodes_get_groups_in_proportion_to_their_live_ranks():
    alive = np.repeat([True, False, True, False], [4, 2, 2, 4])
    sizes = {"num_ranks": 12, "num_slots": 96, "num_groups": 6, "num_nodes": 3}
    plan = plan_placement(np.ones(24), alive=alive, **sizes)
    assert_valid(plan, **sizes)
    assert max_over_mean(plan, np.ones(24)) == pytest.approx(1)


def test_groups_span_nodes_with_a_warning_when_they_no_longer_fit():
    sizes = {"num_ranks": 32, "num_slots": 288, "num_groups": 8, "num_nodes": 4}
    with pytest.warns(UserWarning, match=r"\[63, 72, 72, 72\] live slots"):
        plan = plan_placement(skewed(256), alive=np.arange(32) > 0, **sizes)
    assert_valid(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"load": [1, -1, 1, 1]}, r"load\[1\] is -1"),
        ({"load": [1, 1, np.nan, 1]}, r"load\[2\] is nan"),
        ({"load": [np.inf, 1, 1, 1]}, r"load\[0\] is inf"),
        ({"load": np.ones((2, 4))}, "of one layer"),
        ({"load": []}, "of one layer"),
        ({"load": None}, "real numbers"),
        ({"num_slots": 2}, "too few for 4 experts; use num_slots=4"),
        ({"num_slots": 5}, "pass num_slots=6"),
        ({"num_ranks": 2.0}, "num_ranks=2.0 must be an integer"),
        ({"num_groups": 3}, "num_groups=3 does not divide"),
        ({"num_nodes": 3}, "num_nodes=3 does not divide"),
        ({"alive": [True, False]}, "use num_slots=8 or more, or bring a rank back"),
        ({"alive": [False, False]}, "at least one live rank"),
        ({"alive": [0, 1]}, "True or False for each of the 2 ranks"),
        ({"alive": [True]}, "True or False for each of the 2 ranks"),
        ({"previous": [0, 1, 2, 3, 0, 1]}, "must be a Placement"),
        ({"previous": Placement(range(6), num_experts=6, num_ranks=2)}, "same layer's"),
    ],
)
def test_refuses_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan_placement(**{"load": np.ones(4), "num_ranks": 2, "num_slots": 6} | change)
