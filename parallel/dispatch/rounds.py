"""Driving a dispatcher: who goes in a round, what overlaps what, and how many rounds there are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.dispatch.payload import pack
from jmoe.parallel.protocol import Dispatcher

Total = TypeVar("Total")


class Round(NamedTuple):
    """A routing's slots `[T, k]`, parted into those that go now and those that wait."""

    route: Any
    going: jax.Array
    waiting: jax.Array


@jax.named_scope("dispatch")
def next_round(dispatcher: Dispatcher, ids: jax.Array) -> Round:
    """Admits as many of `ids [T, k]` as fit. A token's slots on one rank go together."""
    ranks = jnp.arange(dispatcher.traffic.num_ranks)[:, None, None]
    is_on = ids // dispatcher.traffic.experts_per_rank == ranks
    pairs = is_on.sum(axis=2, dtype=jnp.int32)
    wanted = pairs > 0
    if dispatcher.pair_limit is None:
        return Round(dispatcher.route(wanted), ids, jnp.full_like(ids, -1))
    wanted &= dispatcher.admit(pairs)
    goes = jnp.any(is_on & wanted[..., None], axis=0)
    return Round(dispatcher.route(wanted), jnp.where(goes, ids, -1), jnp.where(goes, -1, ids))


def count_waiting(ids: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The slots that wait on any device. Devices that disagreed on it would hang."""
    return lax.psum(jnp.sum(ids >= 0, dtype=jnp.int32), axes)


def further_rounds(
    dispatcher: Dispatcher,
    axes: tuple[str, ...],
    waiting: jax.Array,
    add: Callable[[Round, Total], Total],
    total: Total,
) -> tuple[Total, jax.Array]:
    """Runs rounds while any slot on any device waits. Returns the total, and what never went."""

    def is_progressing(state: tuple[Any, ...]) -> jax.Array:
        *_, left, left_before = state
        return (left > 0) & (left < left_before)

    def run(state: tuple[Any, ...]) -> tuple[Any, ...]:
        total, waiting, left, _ = state
        round = next_round(dispatcher, waiting)
        return add(round, total), round.waiting, count_waiting(round.waiting, axes), left

    left = count_waiting(waiting, axes)
    return lax.while_loop(is_progressing, run, (total, waiting, left, left + 1))[:2]


class _Transfer(NamedTuple):
    scope: str
    in_flight: Any
    finish: Callable[[Any], Any]

    def wait(self, beside: Any = None) -> tuple[Any, Any]:
        """Finishes only once `beside` is computed, so that the compiler can overlap the two."""
        in_flight = self.in_flight
        if beside is not None:
            in_flight, beside = lax.optimization_barrier((in_flight, beside))
        with jax.named_scope(self.scope):
            return self.finish(in_flight), beside


def dispatch_and_combine(
    dispatcher: Dispatcher,
    batches: Sequence[tuple[Any, Any]],
    compute: Callable[[int, Any], tuple[Any, Any]],
    widen: Callable[[Any], Any],
    beside: Any = None,
) -> tuple[Any, list[Any], Any]:
    """Dispatches, computes and combines micro-batches, each travelling while another is computed.

    Args:
      dispatcher: Made for the tokens of one micro-batch.
      batches: The route of each, and its pytree of arrays `[T, ...]`.
      compute: From a micro-batch's index and its rows as they arrived, to the pytree of rows to
        send back, and anything to keep.
      widen: From the rows that were sent back to a pytree of float32 arrays.
      beside: The result of other work, to overlap with the first dispatch.

    Returns:
      Each token's sums, with the micro-batches joined; what `compute` kept; and `beside`.
    """

    @jax.named_scope("dispatch")
    def dispatch(route: Any, rows: Any) -> _Transfer:
        payload, unpack = pack(rows)
        in_flight = dispatcher.start_dispatch(route, payload)
        return _Transfer(
            "dispatch", in_flight, lambda x: unpack(dispatcher.finish_dispatch(route, x))
        )

    @jax.named_scope("combine")
    def combine(route: Any, rows: Any) -> _Transfer:
        payload, unpack = pack(rows)

        def decode(payload: jax.Array) -> Any:
            return widen(unpack(payload))

        in_flight = dispatcher.start_combine(route, payload, decode)
        return _Transfer(
            "combine", in_flight, lambda x: dispatcher.finish_combine(route, x, decode)
        )

    outgoing = [dispatch(*batch) for batch in batches]
    arrived, beside = outgoing[0].wait(beside)
    returning: list[_Transfer] = []
    sums, kept = [], []
    for index, (route, _) in enumerate(batches):
        rows, keep = compute(index, arrived)
        if index + 1 < len(batches):
            arrived, rows = outgoing[index + 1].wait(rows)
        if index > 0:
            returned, rows = returning[-1].wait(rows)
            sums.append(returned)
        returning.append(combine(route, rows))
        kept.append(keep)
    sums.append(returning[-1].wait()[0])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums), kept, beside


def local_ids(dispatcher: Dispatcher, ids: jax.Array) -> jax.Array:
    """Ids among this rank's experts. Those of other ranks, and -1, fall outside their range."""
    traffic = dispatcher.traffic
    return ids - lax.axis_index(traffic.axis) * traffic.experts_per_rank
