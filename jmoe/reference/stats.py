"""The reference for the balance losses, in NumPy and one sequence at a time."""

import numpy as np


def balance_loss(expert_ids: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns `E * sum(f * p)` for real tokens' `expert_ids [T, k]` and `probabilities [T, E]`."""
    num_experts = probabilities.shape[1]
    load = np.bincount(expert_ids[expert_ids >= 0], minlength=num_experts)
    return float(num_experts * (load / max(load.sum(), 1)) @ probabilities.mean(axis=0))


def sequence_balance_loss(
    expert_ids: np.ndarray, probabilities: np.ndarray, mask: np.ndarray, segment_ids: np.ndarray
) -> float:
    """Returns the mean `balance_loss` of the sequences. Each array starts with `[rows, length]`."""
    losses = []
    for row, (is_real, segments) in enumerate(zip(mask, segment_ids, strict=True)):
        for segment in np.unique(segments[is_real]):
            tokens = row, is_real & (segments == segment)
            losses.append(balance_loss(expert_ids[tokens], probabilities[tokens]))
    return float(np.mean(losses)) if losses else 0.0
