"""Chooses the node of each group of experts.

A node is a set of consecutive ranks, and a group is a set of consecutive experts that must stay on
one node. `homes` is `[num_groups]`, the node of each group. `group_load` is `[num_groups]`, the
summed load of each group's experts.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np


@dataclasses.dataclass(frozen=True)
class Nodes:
    """The nodes that have a live rank. Each must get a group, since no live slot may stay empty.

    Attributes:
      ranks: Each node's live ranks.
      max_groups: `[num_nodes]`, how many groups each node has slots for.
    """

    ranks: list[np.ndarray]
    max_groups: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of live ranks of each node."""
        return np.array([ranks.size for ranks in self.ranks])

    def can_hold(self, num_groups: int) -> bool:
        """Returns whether the groups fit whole, with at least one on every node."""
        return bool(
            self.max_groups.min() > 0
            and self.max_groups.size <= num_groups <= self.max_groups.sum()
        )


def fresh_homes(group_load: np.ndarray, nodes: Nodes) -> list[np.ndarray]:
    """Returns one or two candidates for `homes`. The caller packs each, and keeps the better.

    The first gives the nodes groups in proportion to their ranks. The second evens out the nodes'
    loads further, but may leave a node too few spare slots for its busiest experts.
    """
    sizes, quota = nodes.sizes, np.ones(nodes.max_groups.size, int)
    for _ in range(group_load.size - quota.size):
        quota[np.where(quota < nodes.max_groups, (quota + 1) / sizes, np.inf).argmin()] += 1

    homes, totals, left = np.zeros(group_load.size, int), np.zeros(quota.size), quota.copy()
    for group in np.argsort(-group_load, kind="stable"):
        node = np.where(left > 0, (totals + group_load[group]) / sizes, np.inf).argmin()
        homes[group] = node
        totals[node] += group_load[group]
        left[node] -= 1

    *_, even = better_homes(homes, group_load, dataclasses.replace(nodes, max_groups=quota))
    *_, uneven = better_homes(even, group_load, nodes)
    return [even] if uneven is even else [even, uneven]


def kept_homes(held: np.ndarray, nodes: Nodes) -> np.ndarray:
    """Returns `homes` that leave each group on the node that holds most of it, where that fits.

    `held` is `[num_groups, num_nodes]`, the number of slots that each group has on each node now.
    """
    homes, counts = np.full(len(held), -1), np.zeros(nodes.max_groups.size, int)
    for left in range(homes.size, 0, -1):
        is_open = counts < nodes.max_groups if left > np.count_nonzero(counts == 0) else counts == 0
        scores = np.where((homes < 0)[:, None] & is_open, held, -1)
        group, node = divmod(scores.argmax(), counts.size)
        homes[group] = node
        counts[node] += 1
    return homes


def better_homes(homes: np.ndarray, group_load: np.ndarray, nodes: Nodes) -> Iterator[np.ndarray]:
    """Yields `homes`, and then its state after each move or swap that unloads the busiest node."""
    sizes, num_groups = nodes.sizes, homes.size
    while True:
        yield homes
        totals, counts = np.bincount(homes, group_load), np.bincount(homes)
        busiest = (totals / sizes).argmax()
        own = np.flatnonzero(homes == busiest)
        # A move counts as a swap with a group of zero load, on a node that has room for one more.
        free = np.flatnonzero((counts < nodes.max_groups) & (own.size > 1))
        others = np.concatenate([homes, free])
        shed = group_load[own, None] - np.pad(group_load, (0, free.size))
        peaks = np.maximum(
            (totals[busiest] - shed) / sizes[busiest], (totals[others] + shed) / sizes[others]
        )
        if peaks.min() >= totals[busiest] / sizes[busiest] * (1 - 1e-9):
            return
        group, other = divmod(peaks.argmin(), others.size)
        homes = homes.copy()
        homes[own[group]] = others[other]
        if other < num_groups:
            homes[other] = busiest
