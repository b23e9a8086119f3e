"""Brings a balanced table closer to the previous one, so that fewer weights move.

A table is `[num_ranks, slots_per_rank]`: the expert in each slot, as an index into `load`.
`previous` is the table in use, which may have empty slots, and `target` is the most load that a
rank may have. An expert is *resident* on a rank that held it in `previous`.
"""

import numpy as np

from jmoe.parallel.eplb.packing import count_held, most_held, rank_loads


def match(in_common: np.ndarray) -> np.ndarray:
    """Returns a distinct row for each column of a square matrix, taking large entries first."""
    scores, rows = in_common.astype(float), np.zeros(len(in_common), int)
    for _ in rows:
        row, column = divmod(scores.argmax(), rows.size)
        rows[column] = row
        scores[row, :] = scores[:, column] = -np.inf
    return rows


def match_ranks(table: np.ndarray, load: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Returns `table` with its rows permuted, so that each rank keeps many resident experts."""
    resident = count_held(previous, load.size) > 0
    # Heavy experts count for more, since `bring_back` can later move only light ones.
    weights = 1 + load / load.mean() / count_held(table, load.size).sum(axis=0)
    return table[match((resident.T[table] * weights[table, None]).sum(axis=1))]


def bring_back(
    table: np.ndarray, load: np.ndarray, target: float, previous: np.ndarray
) -> np.ndarray:
    """Moves experts back to the ranks that they left, wherever no rank then exceeds `target`."""
    resident = np.minimum(count_held(previous, load.size), most_held(table, load.size))
    while True:
        before = table
        for rank, expert in np.argwhere(resident > count_held(table, load.size)):
            table = _return_one(table, load, target, resident, rank, expert)
        if table is before:
            return table


def _return_one(
    table: np.ndarray, load: np.ndarray, target: float, resident: np.ndarray, rank: int, expert: int
) -> np.ndarray:
    """Puts `expert` back on `rank` in place of a newcomer, if that saves a transfer.

    The newcomer either gives up this replica, or takes the slot that `expert` had moved to. If
    neither is possible within `target`, the result is `table` itself.
    """
    held = count_held(table, load.size)
    if held[rank, expert] >= resident[rank, expert]:
        return table
    replicas, is_new = held.sum(axis=0), held > resident
    shares, totals = load / replicas, rank_loads(table, load)
    for slot in np.flatnonzero(is_new[rank, table[rank]]):
        newcomer, changed = table[rank, slot], table.copy()
        changed[rank, slot] = expert
        if replicas[newcomer] > 1 and rank_loads(changed, load).max() <= target:
            return changed
        shed = shares[expert] - shares[newcomer]
        can_swap = is_new[:, expert] & (held[:, newcomer] < most_held(table, load.size))
        others = np.flatnonzero(can_swap & (totals - shed <= target))
        if others.size and totals[rank] + shed <= target:
            changed[others[0], np.argmax(table[others[0]] == expert)] = newcomer
            return changed
    return table


def keep_slots(table: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Returns `table` with each row reordered, so that resident experts keep their slots."""
    ordered = np.full_like(table, -1)
    for row, new, old in zip(ordered, table.tolist(), previous.tolist(), strict=True):
        for slot, expert in enumerate(old):
            if expert >= 0 and expert in new:
                row[slot] = expert
                new.remove(expert)
        row[row < 0] = new
    return ordered
