"""Improves one node's table, a small change at a time.

There are two kinds of change. A swap exchanges two slots of different ranks. A handover gives one
of an expert's several slots to another expert, which changes the shares of both.
"""

from typing import NamedTuple

import numpy as np

from jmoe.parallel.eplb.packing import copies, most_copies

# Relative to the mean rank load. A smaller gain may be rounding, and could be undone for ever.
_NOISE = 1e-9
# Among changes that remove the same excess, the one that leaves ranks nearest the mean wins.
_EVENNESS = 0.1
# A change that copies no further weights is nearly free, but must not win with no gain at all.
_LEAST_COST = 0.25
_SHORTLIST = 256


class _Change(NamedTuple):
    worth: float
    slots: list[int]  # Indices into the flat table.
    experts: list[int]


def improve(
    table: np.ndarray, load: np.ndarray, target: float, previous: np.ndarray | None = None
) -> np.ndarray:
    """Unloads the busiest rank until none is above `target`, or no change helps.

    With a `previous` table, each change is the one that gains most for the weights that it copies.
    """
    table = table.copy()
    resident = None if previous is None else copies(previous, load.size)
    for _ in range(2 * table.size):
        search = _Search(table, load, target, resident)
        if search.peak <= target:
            break
        change = search.best_swap()
        # Handovers take longer to weigh. They are worth it when they save moves, or nothing else
        # helps.
        if resident is not None or change.worth <= 0:
            change = max(change, search.best_handover(), key=lambda change: change.worth)
        if change.worth <= 0:
            break
        table.flat[change.slots] = change.experts
    return table


class _Search:
    """The changes that unload a table's busiest rank, and bring no other up to its load."""

    def __init__(
        self, table: np.ndarray, load: np.ndarray, target: float, resident: np.ndarray | None
    ) -> None:
        self.load, self.target, self.resident = load, target, resident
        self.experts = table.reshape(-1)
        self.ranks = np.arange(table.size) // table.shape[1]
        self.held = copies(table, load.size)
        self.has_room = self.held < most_copies(table, load.size)
        self.replicas = self.held.sum(axis=0)
        self.shares = load / self.replicas
        self.totals = self.shares[table].sum(axis=1)
        self.mean = self.totals.mean()
        self.busiest = self.totals.argmax()
        self.peak = self.totals[self.busiest]
        self.own = np.flatnonzero(self.ranks == self.busiest)

    def best_swap(self) -> _Change:
        experts, ranks = self.experts, self.ranks
        leaving = experts[self.own, None]
        shed = self.shares[leaving] - self.shares[experts]  # [own slots, all slots]
        helps = (shed > 0) & (self.totals[ranks] + shed < self.peak)
        own, other = np.nonzero(
            helps & self.has_room[ranks, leaving] & self.has_room[self.busiest, experts]
        )
        shed, own, totals = shed[own, other], self.own[own], self.totals[ranks[other]]
        gain = self._penalty(self.peak) - self._penalty(self.peak - shed)
        gain += self._penalty(totals) - self._penalty(totals + shed)
        return self._best(gain, np.stack([own, other]), np.stack([experts[other], experts[own]]))

    def best_handover(self) -> _Change:
        slots, takers = self._handovers()
        # The two ranks that change most pick the few that are worth weighing on all ranks.
        ends = np.stack([self.ranks[slots], np.full(slots.size, self.busiest)], axis=1)
        peaks = self._after_handovers(slots, takers, ends).max(axis=1)
        promising = np.argsort(peaks, kind="stable")[:_SHORTLIST]
        slots, takers = slots[promising], takers[promising]

        totals = self._after_handovers(slots, takers, np.arange(self.totals.size))
        helps = (totals[:, self.busiest] < self.peak) & (totals.max(axis=1) <= self.peak)
        gain = self._penalty(self.totals).sum() - self._penalty(totals[helps]).sum(axis=1)
        return self._best(gain, slots[None, helps], takers[None, helps])

    def _after_handovers(
        self, slots: np.ndarray, takers: np.ndarray, ranks: np.ndarray
    ) -> np.ndarray:
        """`[handovers, ranks]`: the load of some ranks after each handover."""
        givers, takers = self.experts[slots, None], takers[:, None]
        giver_share = self.load[givers] / (self.replicas[givers] - 1)
        taker_share = self.load[takers] / (self.replicas[takers] + 1)
        return (
            self.totals[ranks]
            + self.held[ranks, givers] * (giver_share - self.shares[givers])
            + self.held[ranks, takers] * (taker_share - self.shares[takers])
            + (ranks == self.ranks[slots, None]) * (taker_share - giver_share)
        )

    def _handovers(self) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their takers, where the busiest rank has the slot or holds the taker."""
        spare = np.flatnonzero(self.replicas[self.experts] > 1)
        ranks = self.ranks[spare]
        possible = (ranks == self.busiest)[:, None] | (self.held[self.busiest] > 0)
        possible[np.arange(spare.size), self.experts[spare]] = False
        slots, takers = np.nonzero(possible & self.has_room[ranks])
        return spare[slots], takers

    def _penalty(self, totals: np.ndarray) -> np.ndarray:
        excess = np.maximum(totals - self.target, 0) / self.mean
        return excess + _EVENNESS * (totals / self.mean - 1) ** 2

    def _best(self, gain: np.ndarray, slots: np.ndarray, experts: np.ndarray) -> _Change:
        """The best of the changes that put `experts` in `slots`, both `[1 or 2, changes]`."""
        if not gain.size:
            return _Change(0.0, [], [])
        worth = np.where(gain > _NOISE, gain, 0)
        if self.resident is not None:
            ranks, surplus = self.ranks[slots], self.held - self.resident
            copied = (surplus[ranks, experts] >= 0).sum(axis=0)
            spared = (surplus[ranks, self.experts[slots]] > 0).sum(axis=0)
            worth = worth / np.maximum(copied - spared, _LEAST_COST)
        best = worth.argmax()
        return _Change(worth[best], slots[:, best].tolist(), experts[:, best].tolist())
