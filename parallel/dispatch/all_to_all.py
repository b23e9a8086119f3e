"""Dispatchers whose buffers are sized for the expected load, so that the rest waits for a round.

A token is sent once to each rank that holds any of its experts, and each of those rows is a *copy*.
An *assignment* is a (token, expert) pair, so one copy carries one or more. A round bounds both: the
copies size the communication buffers, and the assignments size the experts' activations.

R is the number of ranks, and T the number of tokens on each.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.dispatch.dense import all_to_all_rows
from jmoe.parallel.dispatch.ragged import ragged_all_to_all
from jmoe.parallel.protocol import Decode, Dispatcher, Traffic


class Room(NamedTuple):
    """How much a rank can receive in one round. `assignments` is `None` if any routing fits."""

    copies: int
    assignments: int | None


def chance_of_a_copy(traffic: Traffic) -> float:
    """Returns the chance that a token with k distinct random experts has one on a given rank."""
    here, experts = traffic.experts_per_rank, traffic.experts_per_rank * traffic.num_ranks
    k = min(traffic.k, experts)
    return 1 - math.comb(experts - here, k) / math.comb(experts, k)


def _room_for(traffic: Traffic, num_tokens: int) -> Room:
    """Returns the room that one rank needs for its share of `num_tokens` tokens.

    Each bound is `headroom` times the expected count plus three standard deviations, rounded up to
    a multiple of 8.
    """

    def with_margin(expected: float, most: int) -> int:
        wanted = min(traffic.headroom * expected + 3 * math.sqrt(expected), most)
        return min(8 * math.ceil(wanted / 8), most)

    total = num_tokens * traffic.k
    assignments = max(with_margin(total / traffic.num_ranks, total), traffic.k)
    if 2 * assignments >= total:  # The saving is too small to pay for compiling further rounds.
        return Room(num_tokens, None)
    return Room(with_margin(num_tokens * chance_of_a_copy(traffic), num_tokens), assignments)


def _exclusive_cumsum(x: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(x, axis, dtype=jnp.int32) - x


class Packing(NamedTuple):
    """Where the copies of the tokens lie in a send buffer.

    An unused entry is out of bounds, so that a gather reads zeros for it.

    Attributes:
      tokens: int32 `[buffer rows]`, the token in each row.
      rows: int32 `[T, min(k, R)]`, the rows of each token's copies.
    """

    tokens: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, wanted: jax.Array, starts: jax.Array, size: int, k: int) -> "Packing":
        """Packs the copies for each rank in the order of their tokens.

        Args:
          wanted: Bool `[R, T]`, whether each token goes to each rank.
          starts: `[R]`, the row of the first copy for each rank.
          size: The number of rows in the buffer.
          k: The largest number of experts that a token has.
        """
        num_ranks, num_tokens = wanted.shape
        places = jnp.where(wanted, starts[:, None] + _exclusive_cumsum(wanted, 1), size)
        is_nth = _exclusive_cumsum(wanted, 0)[..., None] == jnp.arange(min(k, num_ranks))
        rows = jnp.min(jnp.where(is_nth, places[..., None], size), axis=0)
        tokens = jnp.full(size, num_tokens, jnp.int32)
        indices = jnp.arange(num_tokens, dtype=jnp.int32)[:, None]
        return cls(tokens.at[rows].set(indices, mode="drop"), rows)

    def fill(self, payload: jax.Array) -> jax.Array:
        """Returns the send buffer for `payload [T, W]`, with zeros in its unused rows."""
        return payload.at[self.tokens].get(mode="fill", fill_value=0)

    def sum(self, buffer: jax.Array, decode: Decode) -> Any:
        """Returns each token's sum of its decoded rows in `buffer`, as a pytree of `[T, ...]`.

        It gathers the rows, because a scatter would add them in an order that varies between runs.
        """
        rows = decode(buffer.at[self.rows.T.ravel()].get(mode="fill", fill_value=0))
        return jax.tree.map(lambda x: x.reshape(*self.rows.T.shape, *x.shape[1:]).sum(0), rows)


class AllToAll(Dispatcher):
    """Gives every sender the same fixed room on each rank, so that no counts are exchanged."""

    @property
    def _room(self) -> Room:
        return _room_for(self.traffic, self.traffic.num_tokens)

    @property
    def rows_sent(self) -> int:
        return (self.traffic.num_ranks - 1) * self._room.copies

    @property
    def pair_limit(self) -> int | None:
        return self._room.assignments and self.traffic.num_ranks * self._room.assignments

    def admit(self, pairs: jax.Array) -> jax.Array:
        room, wanted = self._room, pairs > 0
        assert room.assignments is not None
        fits = (jnp.cumsum(wanted, 1) <= room.copies) & (jnp.cumsum(pairs, 1) <= room.assignments)
        return wanted & fits

    def route(self, wanted: jax.Array) -> Packing:
        num_ranks, copies = self.traffic.num_ranks, self._room.copies
        starts = jnp.arange(num_ranks, dtype=jnp.int32) * copies
        return Packing.of(wanted, starts, num_ranks * copies, self.traffic.k)

    def start_dispatch(self, route: Packing, payload: jax.Array) -> jax.Array:
        return all_to_all_rows(route.fill(payload), self.traffic.axis)

    def start_combine(self, route: Packing, payload: jax.Array, decode: Decode) -> jax.Array:
        return all_to_all_rows(payload, self.traffic.axis)

    def finish_combine(self, route: Packing, in_flight: jax.Array, decode: Decode) -> Any:
        return route.sum(in_flight, decode)


class RaggedRoute(NamedTuple):
    """A `Packing`, and `sizes [R, R]`: the number of copies from each rank to each rank."""

    packing: Packing
    sizes: jax.Array


class Ragged(Dispatcher):
    """Exchanges counts first, and then sends only real rows, into room that all senders share."""

    @property
    def _room(self) -> Room:
        return _room_for(self.traffic, self.traffic.num_ranks * self.traffic.num_tokens)

    @property
    def _send_rows(self) -> int:
        return self.traffic.num_tokens * min(self.traffic.k, self.traffic.num_ranks)

    @property
    def rows_sent(self) -> int:
        return round(super().rows_sent * chance_of_a_copy(self.traffic))

    @property
    def pair_limit(self) -> int | None:
        return self._room.assignments

    def admit(self, pairs: jax.Array) -> jax.Array:
        axis, room, wanted = self.traffic.axis, self._room, pairs > 0
        # A receiver's room goes to the senders in order, so the copies of lower ranks count first.
        running = jnp.cumsum(jnp.stack([wanted.astype(pairs.dtype), pairs]), axis=2)
        ahead = _exclusive_cumsum(lax.all_gather(running[..., -1:], axis), 0)[lax.axis_index(axis)]
        copies, assignments = ahead + running
        return wanted & (copies <= room.copies) & (assignments <= room.assignments)

    def route(self, wanted: jax.Array) -> RaggedRoute:
        sizes = wanted.sum(axis=1, dtype=jnp.int32)
        packing = Packing.of(wanted, _exclusive_cumsum(sizes, 0), self._send_rows, self.traffic.k)
        return RaggedRoute(packing, lax.all_gather(sizes, self.traffic.axis))

    def start_dispatch(self, route: RaggedRoute, payload: jax.Array) -> jax.Array:
        return self._send(route.packing.fill(payload), route.sizes, self._room.copies)

    def start_combine(self, route: RaggedRoute, payload: jax.Array, decode: Decode) -> jax.Array:
        return self._send(payload, route.sizes.T, self._send_rows)

    def finish_combine(self, route: RaggedRoute, in_flight: jax.Array, decode: Decode) -> Any:
        return route.packing.sum(in_flight, decode)

    def _send(self, rows: jax.Array, sizes: jax.Array, room: int) -> jax.Array:
        """Sends `sizes[i, j]` consecutive rows from rank i to rank j, into `room` rows of zeros."""
        rank = lax.axis_index(self.traffic.axis)
        return ragged_all_to_all(
            rows,
            jnp.zeros_like(rows, shape=(room, rows.shape[1])),
            _exclusive_cumsum(sizes, 1)[rank],
            sizes[rank],
            _exclusive_cumsum(sizes, 0)[rank],
            sizes[:, rank],
            axis_name=self.traffic.axis,
        )
