"""Runs any dispatcher: what each round sends, and the order of transfers and computation.

An assignment is one of a token's k choices of an expert. Here it is given as the id of a slot,
counted over all ranks, and an empty assignment is -1. A round is one dispatch and one combine. If a
dispatcher's buffers cannot take every assignment at once, the rest wait for further rounds.

T is the number of tokens on this rank. Every function runs inside `shard_map`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.dispatch.payload import pack
from jmoe.parallel.protocol import Dispatcher

Total = TypeVar("Total")
Residuals = TypeVar("Residuals")
# The total so far, the waiting ids, their count, and their count one round earlier.
_LoopState = tuple[Total, jax.Array, jax.Array, jax.Array]


class Round(NamedTuple):
    """A rank's assignments, split into those that this round sends and those that wait.

    Attributes:
      route: The result of `Dispatcher.route` for this round.
      going: int32 `[T, k]`, the ids that this round sends, and -1 elsewhere.
      waiting: int32 `[T, k]`, the ids that are left for a later round, and -1 elsewhere.
    """

    route: Any
    going: jax.Array
    waiting: jax.Array


@jax.named_scope("dispatch")
def next_round(dispatcher: Dispatcher, ids: jax.Array) -> Round:
    """Returns a round with as many of the assignments `ids [T, k]` as the dispatcher admits.

    A token is sent to a rank only once, so its assignments on one rank go in the same round.
    """
    ranks = jnp.arange(dispatcher.traffic.num_ranks)[:, None, None]
    is_on_rank = ids // dispatcher.traffic.experts_per_rank == ranks  # [R, T, k]
    pairs = is_on_rank.sum(axis=2, dtype=jnp.int32)
    wanted = pairs > 0
    if dispatcher.pair_limit is None:
        return Round(dispatcher.route(wanted), ids, jnp.full_like(ids, -1))
    wanted &= dispatcher.admit(pairs)
    goes = jnp.any(is_on_rank & wanted[..., None], axis=0)
    return Round(dispatcher.route(wanted), jnp.where(goes, ids, -1), jnp.where(goes, -1, ids))


def count_waiting(ids: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Returns the number of assignments in `ids [T, k]`, summed over the devices of mesh `axes`.

    Every device gets the same count. Devices that ran different numbers of rounds would hang.
    """
    return lax.psum(jnp.sum(ids >= 0, dtype=jnp.int32), axes)


def further_rounds(
    dispatcher: Dispatcher,
    axes: tuple[str, ...],
    waiting: jax.Array,
    add: Callable[[Round, Total], Total],
    total: Total,
) -> tuple[Total, jax.Array]:
    """Runs rounds until no assignment waits on any device, or until a round sends nothing.

    Args:
      dispatcher: A dispatcher for T tokens.
      axes: The mesh axes whose devices must run the same number of rounds.
      waiting: int32 `[T, k]`, the ids that the first round left, and -1 elsewhere.
      add: Runs one round, and returns the running total plus that round's result.
      total: The first round's result, a pytree of arrays.

    Returns:
      The total of all rounds, and the ids `[T, k]` that were never sent. Those ids are all -1
      unless the dispatcher stopped admitting tokens.
    """

    def is_progressing(state: _LoopState[Total]) -> jax.Array:
        *_, count, previous_count = state
        return (count > 0) & (count < previous_count)

    def run(state: _LoopState[Total]) -> _LoopState[Total]:
        total, waiting, count, _ = state
        round = next_round(dispatcher, waiting)
        return add(round, total), round.waiting, count_waiting(round.waiting, axes), count

    count = count_waiting(waiting, axes)
    return lax.while_loop(is_progressing, run, (total, waiting, count, count + 1))[:2]


class _Transfer(NamedTuple):
    """A dispatch or a combine that has started. `scope` is its name in a profile."""

    scope: str
    in_flight: Any
    finish: Callable[[Any], Any]

    def wait(self, overlap_with: Any = None) -> tuple[Any, Any]:
        """Returns the transfer's result, and `overlap_with` for the caller to use from now on.

        A barrier keeps the result from being read before `overlap_with` has been computed, so the
        compiler can run that computation while the collective is in flight.
        """
        in_flight = self.in_flight
        if overlap_with is not None:
            in_flight, overlap_with = lax.optimization_barrier((in_flight, overlap_with))
        with jax.named_scope(self.scope):
            return self.finish(in_flight), overlap_with


def dispatch_and_combine(
    dispatcher: Dispatcher,
    batches: Sequence[tuple[Any, Any]],
    compute: Callable[[int, Any], tuple[Any, Residuals]],
    dequantize: Callable[[Any], Any],
    overlap_with: Any = None,
) -> tuple[Any, list[Residuals], Any]:
    """Runs one round: dispatches each micro-batch, computes on it, and combines the results.

    The transfers of each micro-batch overlap the computation of its neighbors.

    Args:
      dispatcher: A dispatcher for the T tokens of one micro-batch.
      batches: For each micro-batch, its route and the pytree of arrays `[T, ...]` to send.
      compute: Takes a micro-batch's index and the pytree of rows `[N, ...]` that arrived. Returns
        a pytree of rows `[N, ...]` to send back, and residuals that stay on this rank.
      dequantize: Turns a pytree of rows that were sent back into a pytree of float32 arrays.
      overlap_with: The result of other work, such as the shared expert, that should run during the
        first dispatch.

    Returns:
      Each token's sum of the rows that came back, with the micro-batches concatenated; the
      residuals of each micro-batch; and `overlap_with`, to use in place of the argument.
    """

    @jax.named_scope("dispatch")
    def start_dispatch(route: Any, rows: Any) -> _Transfer:
        payload, unpack = pack(rows)
        in_flight = dispatcher.start_dispatch(route, payload)
        return _Transfer(
            "dispatch", in_flight, lambda x: unpack(dispatcher.finish_dispatch(route, x))
        )

    @jax.named_scope("combine")
    def start_combine(route: Any, rows: Any) -> _Transfer:
        payload, unpack = pack(rows)

        def decode(payload: jax.Array) -> Any:
            return dequantize(unpack(payload))

        in_flight = dispatcher.start_combine(route, payload, decode)
        return _Transfer(
            "combine", in_flight, lambda x: dispatcher.finish_combine(route, x, decode)
        )

    dispatches = [start_dispatch(*batch) for batch in batches]
    arrived, overlap_with = dispatches[0].wait(overlap_with)
    combines: list[_Transfer] = []
    sums, all_residuals = [], []
    for index, (route, _) in enumerate(batches):
        rows, residuals = compute(index, arrived)
        if index + 1 < len(batches):
            arrived, rows = dispatches[index + 1].wait(rows)
        if index > 0:
            combined, rows = combines[-1].wait(rows)
            sums.append(combined)
        combines.append(start_combine(route, rows))
        all_residuals.append(residuals)
    sums.append(combines[-1].wait()[0])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums), all_residuals, overlap_with


def local_ids(dispatcher: Dispatcher, ids: jax.Array) -> jax.Array:
    """Returns slot ids counted from this rank's first slot.

    An empty assignment, or one for another rank, falls outside `0..experts_per_rank - 1`.
    """
    traffic = dispatcher.traffic
    return ids - lax.axis_index(traffic.axis) * traffic.experts_per_rank
