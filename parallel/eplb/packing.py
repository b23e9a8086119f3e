"""First drafts of a plan for one node: from nothing, or from what its ranks already hold.

A table is `[ranks, slots of a rank]` of indices into the node's `load`, with -1 in an empty slot.
"""

import numpy as np


def copies(table: np.ndarray, num_experts: int) -> np.ndarray:
    """`[ranks, num_experts]`: how often each rank holds each expert."""
    cells = np.arange(len(table))[:, None] * num_experts + table
    counts = np.bincount(cells[table >= 0], minlength=len(table) * num_experts)
    return counts.reshape(len(table), num_experts)


def most_copies(table: np.ndarray, num_experts: int) -> int:
    """How often a rank may hold one expert: once, unless it has more slots than there are."""
    return -(-table.shape[1] // num_experts)


def rank_totals(table: np.ndarray, load: np.ndarray) -> np.ndarray:
    """Each rank's load, when an expert's is split evenly over its slots."""
    shares = load / np.maximum(np.bincount(table[table >= 0], minlength=load.size), 1)
    return np.where(table >= 0, shares[table], 0).sum(axis=1)


def pack(load: np.ndarray, num_ranks: int, width: int) -> np.ndarray:
    """Replicates the busiest experts, then deals them out, heaviest first to the lightest rank."""
    if width >= load.size:  # Ranks that hold the same experts have the same load.
        return np.tile(np.arange(width) % load.size, (num_ranks, 1))
    replicas = np.ones(load.size, int)
    for _ in range(num_ranks * width - load.size):
        replicas[np.where(replicas < num_ranks, load / replicas, -1).argmax()] += 1
    shares = load / replicas

    table = np.full((num_ranks, width), -1)
    totals, used = np.zeros(num_ranks), np.zeros(num_ranks, int)
    for expert in np.argsort(-shares, kind="stable"):
        ranks = np.flatnonzero(used < width)
        ranks = ranks[np.argsort(totals[ranks], kind="stable")[: replicas[expert]]]
        table[ranks, used[ranks]] = expert
        totals[ranks] += shares[expert]
        used[ranks] += 1
    # Near the end, an expert may find fewer ranks with room than it has replicas.
    return refill(table, load)


def refill(table: np.ndarray, load: np.ndarray) -> np.ndarray:
    """Completes a table, changing no more slots than it must.

    Every expert gets a slot and every slot an expert, and a rank's surplus copies go.
    """
    table, limit = table.copy(), most_copies(table, load.size)
    for rank, expert in np.argwhere(copies(table, load.size) > limit):
        table[rank, np.flatnonzero(table[rank] == expert)[limit:]] = -1

    missing = np.setdiff1d(np.arange(load.size), table)
    for _ in range(missing.size - np.count_nonzero(table < 0)):
        _vacate_a_replica(table, load)
    for expert in missing[np.argsort(-load[missing], kind="stable")]:
        table[_lightest_vacancy(table, load)] = expert

    while (table < 0).any():
        rank, slot = _lightest_vacancy(table, load)
        held = copies(table, load.size)
        table[rank, slot] = np.where(held[rank] < limit, load / held.sum(axis=0), -1).argmax()
    return table


def _vacate_a_replica(table: np.ndarray, load: np.ndarray) -> None:
    """Empties a slot of the expert that needs its replicas least, on the busiest of its ranks."""
    others = np.bincount(table[table >= 0], minlength=load.size) - 1
    expert = np.where(others > 0, load / np.maximum(others, 1), np.inf).argmin()
    totals = rank_totals(table, load)
    table.flat[np.where(table == expert, totals[:, None], -1).argmax()] = -1


def _lightest_vacancy(table: np.ndarray, load: np.ndarray) -> tuple[int, int]:
    totals = np.where(table < 0, rank_totals(table, load)[:, None], np.inf)
    return divmod(int(totals.argmin()), table.shape[1])
