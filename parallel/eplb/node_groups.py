"""Which node each group of experts lives on. `homes` is that node for each group."""

import dataclasses
from collections.abc import Iterator

import numpy as np


@dataclasses.dataclass(frozen=True)
class Nodes:
    """The nodes that have a live rank. Each must get a group, since no slot may stay empty.

    Attributes:
      ranks: Each node's live ranks.
      room: How many groups each node has slots for.
    """

    ranks: list[np.ndarray]
    room: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.array([ranks.size for ranks in self.ranks])

    def can_hold(self, num_groups: int) -> bool:
        return bool(self.room.min() > 0 and self.room.size <= num_groups <= self.room.sum())


def fresh_homes(group_load: np.ndarray, nodes: Nodes) -> list[np.ndarray]:
    """One or two good choices, between which only packing the ranks can decide.

    The first gives nodes groups in proportion to their ranks. The second evens out their loads
    further, but may leave a node too few spare slots for its busiest experts.
    """
    sizes, quota = nodes.sizes, np.ones(nodes.room.size, int)
    for _ in range(group_load.size - quota.size):
        quota[np.where(quota < nodes.room, (quota + 1) / sizes, np.inf).argmin()] += 1

    homes, totals, left = np.zeros(group_load.size, int), np.zeros(quota.size), quota.copy()
    for group in np.argsort(-group_load, kind="stable"):
        node = np.where(left > 0, (totals + group_load[group]) / sizes, np.inf).argmin()
        homes[group] = node
        totals[node] += group_load[group]
        left[node] -= 1

    *_, even = better_homes(homes, group_load, dataclasses.replace(nodes, room=quota))
    *_, uneven = better_homes(even, group_load, nodes)
    return [even] if uneven is even else [even, uneven]


def kept_homes(overlap: np.ndarray, nodes: Nodes) -> np.ndarray:
    """Leaves groups where most of their experts are. `overlap` `[groups, nodes]` counts those."""
    homes, counts = np.full(len(overlap), -1), np.zeros(nodes.room.size, int)
    for left in range(homes.size, 0, -1):
        is_open = counts < nodes.room if left > np.count_nonzero(counts == 0) else counts == 0
        scores = np.where((homes < 0)[:, None] & is_open, overlap, -1)
        group, node = divmod(scores.argmax(), counts.size)
        homes[group] = node
        counts[node] += 1
    return homes


def better_homes(homes: np.ndarray, group_load: np.ndarray, nodes: Nodes) -> Iterator[np.ndarray]:
    """Yields `homes`, and then each further move or swap that unloads the busiest node."""
    sizes, num_groups = nodes.sizes, homes.size
    while True:
        yield homes
        totals, counts = np.bincount(homes, group_load), np.bincount(homes)
        busiest = (totals / sizes).argmax()
        own = np.flatnonzero(homes == busiest)
        # A move is a swap with a node's free room, which weighs nothing.
        free = np.flatnonzero((counts < nodes.room) & (own.size > 1))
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
