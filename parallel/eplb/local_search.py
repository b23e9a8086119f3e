"""Improves one node's table, one small change at a time.

A table is `[num_ranks, slots_per_rank]`: the expert in each slot, as an index into `load`. There
are two kinds of change. A *swap* exchanges the experts of two slots on different ranks. A
*handover* takes a slot from an expert that has several, the giver, and puts another expert in it,
the taker. That changes the load of every replica of both.
"""

from typing import NamedTuple

import numpy as np

from jmoe.parallel.eplb.packing import count_held, most_held

# The least gain that counts, relative to the mean rank load. A smaller one may be a rounding error,
# which the search could make and undo without end.
_NOISE = 1e-9
# Among changes that remove the same excess, the one that leaves ranks nearest the mean wins.
_EVENNESS = 0.1
# Gains are divided by the number of experts that a change transfers. One that transfers none is
# charged this much, so that it still needs a gain to win.
_LEAST_COST = 0.25
# How many handovers are evaluated on every rank.
_SHORTLIST = 256


class _Change(NamedTuple):
    """Puts `experts` into `slots` of the flattened table. A `worth` of 0 means no gain."""

    worth: float
    slots: list[int]
    experts: list[int]


def improve(
    table: np.ndarray, load: np.ndarray, target: float, previous: np.ndarray | None = None
) -> np.ndarray:
    """Takes load off the busiest rank until no rank is above `target`, or no change helps.

    Args:
      table: A valid table, which is left unchanged.
      load: `[num_experts]`, the load of each of the node's experts.
      target: The rank load that is good enough.
      previous: The table in use. If it is given, each change is the one that gains most for each
        expert that it transfers to a new rank.

    Returns:
      The improved table.
    """
    table = table.copy()
    resident = None if previous is None else count_held(previous, load.size)
    for _ in range(2 * table.size):
        search = _Search(table, load, target, resident)
        if search.peak <= target:
            break
        change = search.best_swap()
        # Handovers are slow to evaluate, so they are tried only to save moves or if no swap helps.
        if resident is not None or change.worth <= 0:
            change = max(change, search.best_handover(), key=lambda change: change.worth)
        if change.worth <= 0:
            break
        table.flat[change.slots] = change.experts
    return table


class _Search:
    """Finds the best change that unloads the busiest rank and makes no other rank busier than that.

    Attributes:
      resident: `[num_ranks, num_experts]`, the slots of each expert on each rank in the table in
        use, or `None` if transfers cost nothing.
      experts, ranks: `[num_slots]`, the expert and the rank of each slot.
      held, has_room: `[num_ranks, num_experts]`, how often each rank holds each expert, and whether
        it may hold that expert once more.
      replicas, shares: `[num_experts]`, each expert's number of slots, and the load of each slot.
      totals: `[num_ranks]`, each rank's load. Its maximum is `peak`, on the rank `busiest`.
      own: The slots of the busiest rank.
    """

    def __init__(
        self, table: np.ndarray, load: np.ndarray, target: float, resident: np.ndarray | None
    ) -> None:
        self.load, self.target, self.resident = load, target, resident
        self.experts = table.reshape(-1)
        self.ranks = np.arange(table.size) // table.shape[1]
        self.held = count_held(table, load.size)
        self.has_room = self.held < most_held(table, load.size)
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
        # Shortlist by the two ranks that change most: the slot's own, and the busiest.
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
        """Returns `[handovers, ranks]`: the load of the given `ranks` after each handover."""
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
        """Returns the slot and taker of each handover that can unload the busiest rank.

        That rank must either have the slot, or hold a replica of the taker.
        """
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
        """Returns the best change that puts `experts` in `slots`, both `[1 or 2, changes]`."""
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
