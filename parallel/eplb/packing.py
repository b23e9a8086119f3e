"""Makes a first table for one node, from nothing or from what its ranks already hold.

A table is `[num_ranks, slots_per_rank]`: the expert in each slot, or -1 in an empty one. An expert
is an index into `load`, which has the load of each of the node's experts.
"""

import numpy as np


def count_held(table: np.ndarray, num_experts: int) -> np.ndarray:
    """Returns `[num_ranks, num_experts]`: how many slots each rank gives to each expert."""
    cells = np.arange(len(table))[:, None] * num_experts + table
    counts = np.bincount(cells[table >= 0], minlength=len(table) * num_experts)
    return counts.reshape(len(table), num_experts)


def most_held(table: np.ndarray, num_experts: int) -> int:
    """Returns how many slots a rank may give one expert: 1, unless slots outnumber experts."""
    return -(-table.shape[1] // num_experts)


def rank_loads(table: np.ndarray, load: np.ndarray) -> np.ndarray:
    """Returns each rank's load `[num_ranks]`, with an expert's split evenly over its slots."""
    shares = load / np.maximum(np.bincount(table[table >= 0], minlength=load.size), 1)
    return np.where(table >= 0, shares[table], 0).sum(axis=1)


def pack(load: np.ndarray, num_ranks: int, slots_per_rank: int) -> np.ndarray:
    """Returns a full table, built greedily.

    Each spare slot goes to the expert with the most load for each replica. The experts are then
    dealt out, heaviest first, to the lightest ranks that have a free slot.
    """
    if slots_per_rank >= load.size:  # Ranks that hold the same experts have the same load.
        return np.tile(np.arange(slots_per_rank) % load.size, (num_ranks, 1))
    replicas = np.ones(load.size, int)
    for _ in range(num_ranks * slots_per_rank - load.size):
        replicas[np.where(replicas < num_ranks, load / replicas, -1).argmax()] += 1
    shares = load / replicas

    table = np.full((num_ranks, slots_per_rank), -1)
    totals, used = np.zeros(num_ranks), np.zeros(num_ranks, int)
    for expert in np.argsort(-shares, kind="stable"):
        ranks = np.flatnonzero(used < slots_per_rank)
        ranks = ranks[np.argsort(totals[ranks], kind="stable")[: replicas[expert]]]
        table[ranks, used[ranks]] = expert
        totals[ranks] += shares[expert]
        used[ranks] += 1
    # Near the end, an expert may find fewer ranks with room than it has replicas.
    return refill(table, load)


def refill(table: np.ndarray, load: np.ndarray) -> np.ndarray:
    """Returns a valid table that differs from `table` in as few slots as it can.

    In a valid table, every expert has a slot, every slot has an expert, and no rank holds an expert
    more often than `most_held` allows.
    """
    table, limit = table.copy(), most_held(table, load.size)
    for rank, expert in np.argwhere(count_held(table, load.size) > limit):
        table[rank, np.flatnonzero(table[rank] == expert)[limit:]] = -1

    missing = np.setdiff1d(np.arange(load.size), table)
    for _ in range(missing.size - np.count_nonzero(table < 0)):
        _vacate_a_replica(table, load)
    for expert in missing[np.argsort(-load[missing], kind="stable")]:
        table[_lightest_vacancy(table, load)] = expert

    while (table < 0).any():
        rank, slot = _lightest_vacancy(table, load)
        held = count_held(table, load.size)
        table[rank, slot] = np.where(held[rank] < limit, load / held.sum(axis=0), -1).argmax()
    return table


def _vacate_a_replica(table: np.ndarray, load: np.ndarray) -> None:
    """Empties a slot of the expert that needs its replicas least, on the busiest of its ranks."""
    others = np.bincount(table[table >= 0], minlength=load.size) - 1
    expert = np.where(others > 0, load / np.maximum(others, 1), np.inf).argmin()
    totals = rank_loads(table, load)
    table.flat[np.where(table == expert, totals[:, None], -1).argmax()] = -1


def _lightest_vacancy(table: np.ndarray, load: np.ndarray) -> tuple[int, int]:
    """Returns the rank and index of an empty slot, on the lightest rank that has one."""
    totals = np.where(table < 0, rank_loads(table, load)[:, None], np.inf)
    return divmod(int(totals.argmin()), table.shape[1])
