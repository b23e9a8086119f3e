"""Brings a balanced table nearer to the previous one, so that fewer weights are copied."""

import numpy as np

from jmoe.parallel.eplb.packing import copies, most_copies, rank_totals


def match(overlap: np.ndarray) -> np.ndarray:
    """For each column of a square `overlap` a row of its own, taking the largest entries first."""
    scores, rows = overlap.astype(float), np.zeros(len(overlap), int)
    for _ in rows:
        row, column = divmod(scores.argmax(), rows.size)
        rows[column] = row
        scores[row, :] = scores[:, column] = -np.inf
    return rows


def match_ranks(table: np.ndarray, load: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Gives each rank the row of `table` that it already holds most of."""
    resident = copies(previous, load.size) > 0
    # The heavy experts count for more, since `bring_back` can return only light ones afterwards.
    weights = 1 + load / load.mean() / copies(table, load.size).sum(axis=0)
    return table[match((resident.T[table] * weights[table, None]).sum(axis=1))]


def bring_back(
    table: np.ndarray, load: np.ndarray, target: float, previous: np.ndarray
) -> np.ndarray:
    """Returns experts to the ranks that they left, wherever no rank then exceeds `target`."""
    resident = np.minimum(copies(previous, load.size), most_copies(table, load.size))
    while True:
        before = table
        for rank, expert in np.argwhere(resident > copies(table, load.size)):
            table = _return_one(table, load, target, resident, rank, expert)
        if table is before:
            return table


def _return_one(
    table: np.ndarray, load: np.ndarray, target: float, resident: np.ndarray, rank: int, expert: int
) -> np.ndarray:
    """Puts `expert` in the place of a newcomer to `rank`, if that saves a copy."""
    held = copies(table, load.size)
    if held[rank, expert] >= resident[rank, expert]:
        return table
    replicas, is_new = held.sum(axis=0), held > resident
    shares, totals = load / replicas, rank_totals(table, load)
    for slot in np.flatnonzero(is_new[rank, table[rank]]):
        newcomer, changed = table[rank, slot], table.copy()
        changed[rank, slot] = expert
        if replicas[newcomer] > 1 and rank_totals(changed, load).max() <= target:
            return changed
        shed = shares[expert] - shares[newcomer]
        can_swap = is_new[:, expert] & (held[:, newcomer] < most_copies(table, load.size))
        others = np.flatnonzero(can_swap & (totals - shed <= target))
        if others.size and totals[rank] + shed <= target:
            changed[others[0], np.argmax(table[others[0]] == expert)] = newcomer
            return changed
    return table


def keep_slots(table: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Orders each rank's slots so that the experts that it already holds stay where they are."""
    ordered = np.full_like(table, -1)
    for row, new, old in zip(ordered, table.tolist(), previous.tolist(), strict=True):
        for slot, expert in enumerate(old):
            if expert >= 0 and expert in new:
                row[slot] = expert
                new.remove(expert)
        row[row < 0] = new
    return ordered
