"""`Balancer`, which decides while a layer runs whether a new placement is worth the move."""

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

    The gain of a placement is the fraction by which it lowers the load of the busiest rank. A
    placement is proposed only if its gain is more than noise in the estimate could explain, and
    more than `min_gain + move_cost * (the fraction of the slots that move)`.

    Args:
      decay: The factor by which each update multiplies the weight of the earlier ones. The estimate
        covers about `1 / (1 - decay)` updates, and with 1 it never forgets.
      min_gain: The least gain that is worth an interruption.
      move_cost: The time to move every slot, as a fraction of the experts' computing time from one
        change of placement to the next.
      num_groups: The number of groups of experts, as in `plan_placement`.
      num_nodes: The number of nodes, as in `plan_placement`.

    Raises:
      ValueError: If a setting is out of range.

    Example:
      >>> placement = jmoe.parallel.Placement([0, 1, 2, 3], num_experts=4, num_ranks=2)
      >>> balancer = jmoe.parallel.Balancer()
      >>> balancer.update([90, 90, 10, 10])  # A step's stats.expert_load.
      >>> placement = balancer.propose(placement)
      >>> placement.rank_load(balancer.load).tolist()
      [100.0, 100.0]
      >>> print(balancer.propose(placement))
      None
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
        # Decayed sums over the updates: of 1, of the loads, and of their squared deviations.
        self._weight, self._total, self._variance = 0.0, np.zeros(0), np.zeros(0)

    @property
    def load(self) -> np.ndarray | None:
        """The estimate of a step's load, float64 `[E]`, or `None` before the first update."""
        return self._total / self._weight if self._weight else None

    def update(self, expert_load: ArrayLike) -> None:
        """Adds a load to the estimate. Reading it from the device waits for its step to finish.

        Args:
          expert_load: `[E]`, a step's `stats.expert_load`, or the sum over several steps.

        Raises:
          ValueError: If the load holds a negative or non-finite number, or its shape differs from
            that of earlier loads. The estimate is then unchanged.
        """
        load = as_load(expert_load, self._total.size or None)
        if not self._weight:
            self._total, self._variance = np.zeros_like(load), np.zeros_like(load)
        # The estimate is scaled to this batch, so that a change of batch size is not noise.
        total = self._total.sum()
        deviation = load - self._total / total * load.sum() if total else 0.0
        self._weight = self._decay * self._weight + 1
        self._total = self._decay * self._total + load
        self._variance = self._decay**2 * self._variance + deviation**2

    def propose(self, placement: Placement, *, alive: ArrayLike | None = None) -> Placement | None:
        """Plans a placement for the estimated load, and returns it if it is worth the move.

        Args:
          placement: The placement in use.
          alive: Bool `[num_ranks]`, the ranks to use. `None` means the live ranks of `placement`.

        Returns:
          The placement to change to, or `None` to keep the one in use. It is never `None` if
          `placement` lacks an expert, or if `alive` differs from its live ranks.

        Raises:
          ValueError: If the placement and the loads have different numbers of experts, or if the
            live ranks have too few slots.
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
