"""Decides, while a layer runs, when a new placement is worth its move."""

import math
import numbers

import numpy as np
from numpy.typing import ArrayLike

from jmoe.parallel.eplb.planner import check_placement, count_moves, plan_placement
from jmoe.parallel.placement import Placement, as_load, check_counts

# Chance alone seldom puts the busiest rank this many standard errors above the mean.
_STANDARD_ERRORS = 3


class Balancer:
    """Keeps a running estimate of one layer's load, and proposes placements that pay off.

    It runs on the host, outside `jit`. Hosts that give it the same loads get the same proposals.

    A proposal must take more off the busiest rank than the estimate's noise could explain, and more
    than `min_gain + move_cost * (the fraction of the slots that move)` of that rank's load.

    Args:
      decay: How much of its weight a step keeps at each later update. The estimate covers about
        `1 / (1 - decay)` updates, and 1 never forgets.
      min_gain: The least gain that is worth an interruption.
      move_cost: The time to move every slot, as a fraction of the experts' computing time from one
        change of placement to the next.
      num_groups, num_nodes: As in `plan_placement`.
    """

    def __init__(
        self,
        *,
        decay: float = 0.95,
        min_gain: float = 0.02,
        move_cost: float = 0.1,
        num_groups: int = 1,
        num_nodes: int = 1,
    ) -> None:
        self._decay = _checked("decay", decay, at_most=1)
        self._min_gain = _checked("min_gain", min_gain, at_most=1)
        self._move_cost = _checked("move_cost", move_cost)
        check_counts(num_groups=num_groups, num_nodes=num_nodes)
        self._num_groups, self._num_nodes = num_groups, num_nodes
        # Decayed sums: of one for each update, of the loads, and of their squared surprises.
        self._weight, self._total, self._variance = 0.0, np.zeros(0), np.zeros(0)

    @property
    def load(self) -> np.ndarray | None:
        """The estimate of a step's load, float64 `[E]`, or `None` before the first update."""
        return self._total / self._weight if self._weight else None

    def update(self, expert_load: ArrayLike) -> None:
        """Adds a step's `stats.expert_load` `[E]`, or the sum of several. It waits for the step."""
        load = as_load(expert_load, self._total.size or None)
        if not self._weight:
            self._total, self._variance = np.zeros_like(load), np.zeros_like(load)
        # A batch of another size is no surprise, so only the shares are compared.
        total = self._total.sum()
        surprise = load - self._total / total * load.sum() if total else 0.0
        self._weight = self._decay * self._weight + 1
        self._total = self._decay * self._total + load
        self._variance = self._decay**2 * self._variance + surprise**2

    def propose(self, placement: Placement, *, alive: ArrayLike | None = None) -> Placement | None:
        """A placement to change to, or `None` if the gain is not worth the move.

        There is always one if `placement` lacks experts or `alive` differs from its live ranks.

        Args:
          placement: The placement in use.
          alive: Bool `[num_ranks]`, the ranks to use. `None` means those of `placement`.
        """
        check_placement("placement", placement)
        load = self._total if self._weight else np.zeros(placement.num_experts)
        if load.size != placement.num_experts:
            raise ValueError(
                f"the placement has {placement.num_experts} experts, but the loads had "
                f"{load.size}; give each layer a Balancer of its own, and leave zero experts out "
                "with load[:num_experts]"
            )
        plan = plan_placement(
            load,
            num_ranks=placement.num_ranks,
            num_slots=placement.num_slots,
            num_groups=self._num_groups,
            num_nodes=self._num_nodes,
            alive=alive,
            previous=placement,
        )
        if placement.missing or (plan.alive != placement.alive).any():
            return plan
        return plan if load.any() and self._pays_off(placement, plan) else None

    def __repr__(self) -> str:
        names = ("decay", "min_gain", "move_cost", "num_groups", "num_nodes")
        settings = [f"{name}={getattr(self, '_' + name)}" for name in names]
        return f"Balancer({', '.join(settings)})"

    def _pays_off(self, old: Placement, new: Placement) -> bool:
        before = old.rank_load(self._total)
        saved = before.max() - new.rank_load(self._total).max()
        noise = math.sqrt(old.rank_load(self._variance)[before.argmax()])
        cost = self._min_gain + self._move_cost * count_moves(old, new) / old.num_slots
        return saved > max(_STANDARD_ERRORS * noise, cost * before.max())


def _checked(name: str, value: float, at_most: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= value <= at_most and math.isfinite(value)):
        bounds = "zero or more" if at_most == math.inf else f"from 0 to {at_most}"
        raise ValueError(f"{name}={value!r} must be a finite Python number, {bounds}")
    return float(value)
