"""`plan_placement`, which chooses the experts to replicate and the rank of every replica.

It works on tables: a placement's `slot_experts` in the shape `[num_ranks, slots_per_rank]`. It
first plans a fresh table. Given a previous placement, it then looks for a table close to that one
whose busiest rank is nearly as good. `homes` is `[num_groups]`, the node of each group of experts.
"""

import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from jmoe.parallel.eplb.local_search import improve
from jmoe.parallel.eplb.node_groups import Nodes, better_homes, fresh_homes, kept_homes
from jmoe.parallel.eplb.packing import count_held, pack, rank_loads, refill
from jmoe.parallel.eplb.reuse import bring_back, keep_slots, match, match_ranks
from jmoe.parallel.placement import Placement, as_load, by_rank, check_counts

# A fresh plan is good enough when its busiest rank is this near the mean.
_PRECISION = 1e-4
# How much busier than a fresh plan's the busiest rank may stay, so that fewer experts move.
_SLACK = 0.015
# The search takes time and memory in proportion to the square of the slots, or more.
_MOST_SLOTS = 4096


def plan_placement(
    load: ArrayLike,
    *,
    num_ranks: int,
    num_slots: int,
    num_groups: int = 1,
    num_nodes: int = 1,
    alive: ArrayLike | None = None,
    previous: Placement | None = None,
) -> Placement:
    """Places every expert, and replicas of the busy ones, to even out the ranks' loads.

    It runs in NumPy on the host. The same arguments give the same plan, so every host can plan for
    itself. No rank holds an expert twice, unless it has more slots than experts to choose from.

    Args:
      load: `[E]`, each expert's tokens in any unit, such as a sum of `stats.expert_load`.
      num_ranks: The size of the expert axis, dead ranks included.
      num_slots: The number of slots on all ranks, dead ones included. A slot holds one expert, so
        the slots beyond E hold replicas.
      num_groups: The number of equal groups of consecutive experts, as in `TopK`.
      num_nodes: The number of equal nodes of consecutive ranks. With several groups and nodes, a
        group and its replicas stay within one node. If the live nodes cannot hold whole groups,
        the plan ignores the nodes and warns.
      alive: Bool `[num_ranks]`, the ranks to use. `None` means the live ranks of `previous`, or
        else all ranks.
      previous: The placement in use, which may lack experts. The plan then moves few experts, and
        the load of its busiest rank is within 2% of a fresh plan's. An expert that stays on a rank
        keeps its slot.

    Returns:
      A placement in which every expert has a slot on a live rank.

    Raises:
      ValueError: If a load is negative or not finite, if the sizes do not divide or do not match
        `previous`, if the live ranks have fewer than E slots, or if there are over 4,096 slots.

    Example:
      >>> load = [60, 20, 20, 20]
      >>> placement = jmoe.parallel.plan_placement(load, num_ranks=2, num_slots=6)
      >>> placement.rank_load(load).tolist()
      [60.0, 60.0]
      >>> int(np.sum(placement.slot_experts == 0))  # The busy expert has two replicas.
      2
    """
    load = as_load(load)
    _check_sizes(load.size, num_ranks, num_slots, num_groups, num_nodes)
    if previous is not None:
        _check_previous(previous, load.size, num_ranks, num_slots)
        alive = previous.alive if alive is None else alive
    alive, slots_per_rank = as_alive(alive, num_ranks), num_slots // num_ranks
    _check_room(load.size, alive, slots_per_rank)

    num_groups, nodes = _hierarchy(load.size, alive, slots_per_rank, num_groups, num_nodes)
    # Scaling keeps sums finite, and the floor spreads spare slots evenly over idle experts.
    scaled = np.maximum(load / (load.max() or 1), 1e-12)
    planner = _Planner(scaled, num_groups, nodes, (num_ranks, slots_per_rank))
    table = planner.fresh()
    if previous is not None:
        target = planner.peak(table) * (1 + _SLACK) if load.any() else np.inf
        table = planner.revise(by_rank(previous), target, table)
    return Placement(table.reshape(-1), num_experts=load.size, num_ranks=num_ranks)


def count_moves(old: Placement, new: Placement) -> int:
    """Returns how many slots hold an expert in `new` that they did not hold in `old`."""
    return int(np.count_nonzero((new.slot_experts != old.slot_experts) & (new.slot_experts >= 0)))


def as_alive(alive: ArrayLike | None, num_ranks: int) -> np.ndarray:
    """Returns `alive` as bool `[num_ranks]`, or raises. `None` means all ranks."""
    mask = np.ones(num_ranks, bool) if alive is None else np.asarray(alive)
    # Integers are refused, since a list of ranks could pass for a mask.
    if mask.dtype != bool or mask.shape != (num_ranks,):
        raise ValueError(
            f"alive is {mask.dtype} {list(mask.shape)}; pass True or False for each of the "
            f"{num_ranks} ranks"
        )
    return mask


@dataclasses.dataclass(frozen=True)
class _Planner:
    """Makes tables node by node. A plan that ignores nodes has one group on one node.

    Attributes:
      load: `[E]`, each expert's load, all above zero.
      num_groups: The number of groups of experts.
      nodes: The nodes that have a live rank.
      shape: The shape of a table.
    """

    load: np.ndarray
    num_groups: int
    nodes: Nodes
    shape: tuple[int, int]

    def peak(self, table: np.ndarray) -> float:
        """Returns the load of the busiest rank."""
        return rank_loads(table, self.load).max()

    def fresh(self) -> np.ndarray:
        """Returns the most even table that it can find, whatever the ranks hold now."""
        choices = fresh_homes(self._by_group(self.load), self.nodes)
        return min(map(self._pack, choices), key=self.peak)

    def revise(self, previous: np.ndarray, target: float, fresh: np.ndarray) -> np.ndarray:
        """Returns a table near `previous` with no rank above `target`, which `fresh` must meet."""
        group_load, group_slots = self._by_group(self.load), self._group_slots(previous)
        for homes in better_homes(kept_homes(group_slots, self.nodes), group_load, self.nodes):
            if (np.bincount(homes, group_load) / self.nodes.sizes).max() <= target:
                table = self._repair(homes, previous, target)
                if self.peak(table) <= target:
                    return keep_slots(table, previous)

        # The search missed the target, so fall back on the fresh table. Nodes of equal size may
        # trade their parts of it, and each takes the part of which it already holds most.
        homes, sizes = self._group_slots(fresh).argmax(axis=1), self.nodes.sizes
        in_common = np.stack([group_slots[homes == node].sum(axis=0) for node in range(sizes.size)])
        sources, traded = match(np.where(sizes[:, None] == sizes, in_common, -1)), fresh.copy()
        for ranks, source in zip(self.nodes.ranks, sources, strict=True):
            traded[ranks] = fresh[self.nodes.ranks[source]]
        table = self._repair(np.argsort(sources)[homes], previous, target, fallback=traded)
        return keep_slots(table, previous)

    def _pack(self, homes: np.ndarray) -> np.ndarray:
        table = np.full(self.shape, -1)
        for ranks, experts in self._members(homes):
            load = self.load[experts]
            target = load.sum() / ranks.size * (1 + _PRECISION)
            table[ranks] = experts[improve(pack(load, ranks.size, self.shape[1]), load, target)]
        return table

    def _repair(
        self,
        homes: np.ndarray,
        previous: np.ndarray,
        target: float,
        fallback: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns `previous`, changed on each node until it follows `homes` and meets `target`.

        A node that misses the target takes its rows of `fallback` instead, if that is given.
        """
        table = np.full(self.shape, -1)
        for ranks, experts in self._members(homes):
            load, old = self.load[experts], _renumber(previous[ranks], experts)
            new = improve(refill(old, load), load, target, old)
            if fallback is not None and rank_loads(new, load).max() > target:
                new = match_ranks(_renumber(fallback[ranks], experts), load, old)
            table[ranks] = experts[bring_back(new, load, target, old)]
        return table

    def _group_slots(self, table: np.ndarray) -> np.ndarray:
        """Returns `[num_groups, num_nodes]`: how many slots each group has on each node."""
        held = count_held(table, self.load.size)
        return np.stack([self._by_group(held[r].sum(axis=0)) for r in self.nodes.ranks], axis=1)

    def _members(self, homes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each node's ranks and experts."""
        expert_homes = np.repeat(homes, self.load.size // self.num_groups)
        for node, ranks in enumerate(self.nodes.ranks):
            yield ranks, np.flatnonzero(expert_homes == node)

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.num_groups, -1).sum(axis=1)


def _renumber(table: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """Turns expert ids into indices into a node's `experts`, and all other ids into -1."""
    return np.where(np.isin(table, experts), np.searchsorted(experts, table), -1)


def _hierarchy(
    num_experts: int, alive: np.ndarray, slots_per_rank: int, num_groups: int, num_nodes: int
) -> tuple[int, Nodes]:
    """Returns the number of groups to plan with, and the nodes that they go to."""
    live = np.flatnonzero(alive)
    if num_groups > 1 and num_nodes > 1:
        node_of = live // (alive.size // num_nodes)
        ranks = [live[node_of == node] for node in np.unique(node_of)]
        slots, group_size = [own.size * slots_per_rank for own in ranks], num_experts // num_groups
        nodes = Nodes(ranks, np.array(slots) // group_size)
        if nodes.can_hold(num_groups):
            return num_groups, nodes
        warnings.warn(
            f"{num_groups} groups of {group_size} experts cannot be dealt whole to nodes with "
            f"{slots} live slots, so this plan lets groups span nodes; add slots, or pass "
            "num_nodes=1 to ask for that",
            stacklevel=3,
        )
    return 1, Nodes([live], np.ones(1, int))


def _check_sizes(
    num_experts: int, num_ranks: int, num_slots: int, num_groups: int, num_nodes: int
) -> None:
    check_counts(
        num_ranks=num_ranks, num_slots=num_slots, num_groups=num_groups, num_nodes=num_nodes
    )
    if (size := max(num_experts, num_ranks, num_slots)) > _MOST_SLOTS:
        name = {num_experts: "len(load)", num_ranks: "num_ranks", num_slots: "num_slots"}[size]
        raise ValueError(
            f"{name}={size} is over the planner's limit of {_MOST_SLOTS:,}; "
            "build a Placement from a table of your own"
        )
    if num_slots % num_ranks:
        enough = -(-max(num_slots, num_experts) // num_ranks) * num_ranks
        raise ValueError(
            f"num_slots={num_slots} does not divide over {num_ranks} ranks; pass num_slots={enough}"
        )
    if num_experts % num_groups:
        raise ValueError(
            f"num_groups={num_groups} does not divide the {num_experts} experts; "
            "pass the routing method's num_groups"
        )
    if num_ranks % num_nodes:
        raise ValueError(
            f"num_nodes={num_nodes} does not divide the {num_ranks} ranks; count the dead ranks "
            "too, and name them in alive"
        )


def _check_room(num_experts: int, alive: np.ndarray, slots_per_rank: int) -> None:
    if not (num_live := int(alive.sum())):
        raise ValueError("alive is False for every rank; a placement needs at least one live rank")
    if (live_slots := num_live * slots_per_rank) < num_experts:
        raise ValueError(
            f"{num_live} live ranks have {live_slots} slots, too few for {num_experts} "
            f"experts; use num_slots={-(-num_experts // num_live) * alive.size} or more"
            + ("" if alive.all() else ", or bring a rank back")
        )


def _check_previous(previous: Placement, num_experts: int, num_ranks: int, num_slots: int) -> None:
    check_placement("previous", previous)
    sizes = previous.num_experts, previous.num_ranks, previous.num_slots
    if sizes != (num_experts, num_ranks, num_slots):
        raise ValueError(
            f"previous has {sizes[0]} experts, {sizes[1]} ranks and {sizes[2]} slots, but this "
            f"plan has {num_experts}, {num_ranks} and {num_slots}; pass the same layer's placement"
        )


def check_placement(name: str, value: object) -> None:
    """Raises TypeError unless `value`, the argument called `name`, is a `Placement`."""
    if not isinstance(value, Placement):
        raise TypeError(
            f"{name} must be a Placement, such as layer.placement, not {type(value).__name__}"
        )
