"""Sorting assignments into rows."""

import jax
import numpy as np
import pytest

from jmoe.backends.grouped.permute import permute, window

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("num_experts", [32, 33])  # Counted, and sorted.
def test_rows_are_in_the_order_of_a_stable_sort(num_experts):
    ids = np.random.default_rng(0).integers(-1, num_experts + 1, (50, 3), np.int32)
    perm = jax.jit(lambda ids: permute(ids, num_experts, tile_m=1, rows_per_expert=4))(ids)
    order = np.argsort(ids.ravel(), kind="stable")
    order = order[np.isin(ids.ravel()[order], np.arange(num_experts))]
    np.testing.assert_array_equal(perm.assignments[: len(order)], order)
    np.testing.assert_array_equal(perm.sizes, np.bincount(ids.ravel()[order], None, num_experts))


def test_windows_hold_each_row_once_even_if_more_assignments_were_filled_than_promised():
    perm = permute(np.arange(8)[:, None] % 2, 2, tile_m=1, rows_per_expert=4, max_rows=5)
    parts = [window(perm, first, 3) for first in (0, 3)]
    assert [part.sizes.tolist() for part in parts] == [[3, 0], [1, 1]]
    assert [part.tokens.tolist() for part in parts] == [[0, 2, 4], [6, 1, 8]]
