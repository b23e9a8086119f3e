"""Ranking by counting, which a GPU runs, gives what a sort gives."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jmoe.backends.grouped.permute import permute
from jmoe.pallas_kernels.api import make_schedule
from jmoe.routing import ranking

SPECIAL = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.5, -2.5, np.inf, -np.inf, np.nan])
top_5 = jax.jit(lambda x: (ranking.top_k_by_counting(x, 5), jax.lax.top_k(x, 5)))
count_earlier = jax.jit(ranking.count_earlier, static_argnums=1)


@settings(max_examples=50)
@given(arrays(np.float32, (2, 3, 11), elements=SPECIAL))
def test_top_k_by_counting(values):
    (largest, indices), expected = top_5(values)
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_array_equal(largest, expected[0])


@pytest.mark.parametrize(("length", "num_experts"), [(1, 1), (77, 5), (9, 40)])
@settings(max_examples=30)
@given(data=st.data())
def test_count_earlier(length, num_experts, data):
    ids = data.draw(arrays(np.int32, length, elements=st.integers(-1, num_experts)))
    sizes, earlier = count_earlier(ids, num_experts)
    assert sizes.tolist() == [np.sum(ids == expert) for expert in range(num_experts)]
    for i in np.flatnonzero((ids >= 0) & (ids < num_experts)):
        assert earlier[i] == np.sum(ids[:i] == ids[i])


@jax.jit
def both_permutations(ids):
    sorted_, counted = (
        permute(ids, 40, tile_m=4, rows_per_expert=1, sort=sort) for sort in (True, False)
    )
    return dataclasses.replace(
        sorted_, schedule=make_schedule(sorted_.sizes, sorted_.num_rows, 4)
    ), counted


@settings(max_examples=30)
@given(arrays(np.int32, (23, 3), elements=st.integers(-1, 40)))
def test_counting_gives_the_rows_and_the_schedule_of_a_sort(ids):
    jax.tree.map(np.testing.assert_array_equal, *both_permutations(ids))
