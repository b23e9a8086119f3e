"""Dispatchers whose buffers are sized for the expected load. What does not fit waits a round.

Two things are bounded: the copies of tokens, which size the buffers on the wire, and the (token,
expert) pairs, which size the experts' activations.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.dispatch.dense import exchange
from jmoe.parallel.dispatch.ragged import ragged_all_to_all
from jmoe.parallel.protocol import Decode, Dispatcher, Traffic


class Room(NamedTuple):
    """What a rank takes in one round. `pairs` is `None` if any routing fits."""

    copies: int
    pairs: int | None


def chance_of_a_copy(traffic: Traffic) -> float:
    """The chance that k distinct experts, drawn evenly, include one on a given rank."""
    here, experts = traffic.experts_per_rank, traffic.experts_per_rank * traffic.num_ranks
    k = min(traffic.k, experts)
    return 1 - math.comb(experts - here, k) / math.comb(experts, k)


def _room(traffic: Traffic, num_tokens: int) -> Room:
    """The room for what `num_tokens` tokens send to one rank."""

    def with_margin(expected: float, most: int) -> int:
        wanted = min(traffic.headroom * expected + 3 * math.sqrt(expected), most)
        return min(8 * math.ceil(wanted / 8), most)

    all_pairs = num_tokens * traffic.k
    pairs = max(with_margin(all_pairs / traffic.num_ranks, all_pairs), traffic.k)
    if 2 * pairs >= all_pairs:  # Too small a saving to pay for the code of further rounds.
        return Room(num_tokens, None)
    return Room(with_margin(num_tokens * chance_of_a_copy(traffic), num_tokens), pairs)


def _before(x: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(x, axis, dtype=jnp.int32) - x


class Packing(NamedTuple):
    """Where the copies of tokens lie in a send buffer. An index to nothing is past the end."""

    tokens: jax.Array  # The token of each row.
    rows: jax.Array  # [T, min(k, R)], the rows of each token.

    @classmethod
    def of(cls, wanted: jax.Array, starts: jax.Array, size: int, k: int) -> "Packing":
        """Puts the copies for rank r in token order, from row `starts[r]` on."""
        num_ranks, num_tokens = wanted.shape
        places = jnp.where(wanted, starts[:, None] + _before(wanted, 1), size)
        is_nth = _before(wanted, 0)[..., None] == jnp.arange(min(k, num_ranks))
        rows = jnp.min(jnp.where(is_nth, places[..., None], size), axis=0)
        tokens = jnp.full(size, num_tokens, jnp.int32)
        indices = jnp.arange(num_tokens, dtype=jnp.int32)[:, None]
        return cls(tokens.at[rows].set(indices, mode="drop"), rows)

    def fill(self, payload: jax.Array) -> jax.Array:
        """The send buffer."""
        return payload.at[self.tokens].get(mode="fill", fill_value=0)

    def sum(self, buffer: jax.Array, decode: Decode) -> Any:
        """Each token's sum of its rows. A scatter would add in an order that changes."""
        rows = decode(buffer.at[self.rows.T.ravel()].get(mode="fill", fill_value=0))
        return jax.tree.map(lambda x: x.reshape(*self.rows.T.shape, *x.shape[1:]).sum(0), rows)


class AllToAll(Dispatcher):
    """Each rank has the same room for every sender, so senders need no counts from each other."""

    @property
    def _room(self) -> Room:
        return _room(self.traffic, self.traffic.num_tokens)

    @property
    def rows_sent(self) -> int:
        return (self.traffic.num_ranks - 1) * self._room.copies

    @property
    def pair_limit(self) -> int | None:
        return self._room.pairs and self.traffic.num_ranks * self._room.pairs

    def admit(self, pairs: jax.Array) -> jax.Array:
        room, wanted = self._room, pairs > 0
        assert room.pairs is not None
        fits = (jnp.cumsum(wanted, 1) <= room.copies) & (jnp.cumsum(pairs, 1) <= room.pairs)
        return wanted & fits

    def route(self, wanted: jax.Array) -> Packing:
        num_ranks, copies = self.traffic.num_ranks, self._room.copies
        starts = jnp.arange(num_ranks, dtype=jnp.int32) * copies
        return Packing.of(wanted, starts, num_ranks * copies, self.traffic.k)

    def start_dispatch(self, route: Packing, payload: jax.Array) -> jax.Array:
        return exchange(route.fill(payload), self.traffic.axis)

    def start_combine(self, route: Packing, payload: jax.Array, decode: Decode) -> jax.Array:
        return exchange(payload, self.traffic.axis)

    def finish_combine(self, route: Packing, in_flight: jax.Array, decode: Decode) -> Any:
        return route.sum(in_flight, decode)


class RaggedRoute(NamedTuple):
    packing: Packing
    sizes: jax.Array  # [R, R], the copies from each rank to each rank.


class Ragged(Dispatcher):
    """Ranks exchange counts, then send only real rows, into room that all senders share."""

    @property
    def _room(self) -> Room:
        return _room(self.traffic, self.traffic.num_ranks * self.traffic.num_tokens)

    @property
    def _send_rows(self) -> int:
        return self.traffic.num_tokens * min(self.traffic.k, self.traffic.num_ranks)

    @property
    def rows_sent(self) -> int:
        return round(super().rows_sent * chance_of_a_copy(self.traffic))

    @property
    def pair_limit(self) -> int | None:
        return self._room.pairs

    def admit(self, pairs: jax.Array) -> jax.Array:
        axis, room, wanted = self.traffic.axis, self._room, pairs > 0
        # Lower ranks go first, so a rank's copies queue behind all of theirs.
        running = jnp.cumsum(jnp.stack([wanted.astype(pairs.dtype), pairs]), axis=2)
        ahead = _before(lax.all_gather(running[..., -1:], axis), 0)[lax.axis_index(axis)]
        copies, pairs = ahead + running
        return wanted & (copies <= room.copies) & (pairs <= room.pairs)

    def route(self, wanted: jax.Array) -> RaggedRoute:
        sizes = wanted.sum(axis=1, dtype=jnp.int32)
        packing = Packing.of(wanted, _before(sizes, 0), self._send_rows, self.traffic.k)
        return RaggedRoute(packing, lax.all_gather(sizes, self.traffic.axis))

    def start_dispatch(self, route: RaggedRoute, payload: jax.Array) -> jax.Array:
        return self._exchange(route.packing.fill(payload), route.sizes, self._room.copies)

    def start_combine(self, route: RaggedRoute, payload: jax.Array, decode: Decode) -> jax.Array:
        return self._exchange(payload, route.sizes.T, self._send_rows)

    def finish_combine(self, route: RaggedRoute, in_flight: jax.Array, decode: Decode) -> Any:
        return route.packing.sum(in_flight, decode)

    def _exchange(self, rows: jax.Array, sizes: jax.Array, room: int) -> jax.Array:
        rank = lax.axis_index(self.traffic.axis)
        return ragged_all_to_all(
            rows,
            jnp.zeros_like(rows, shape=(room, rows.shape[1])),
            _before(sizes, 1)[rank],
            sizes[rank],
            _before(sizes, 0)[rank],
            sizes[:, rank],
            axis_name=self.traffic.axis,
        )
