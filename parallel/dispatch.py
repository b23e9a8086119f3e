"""Dispatchers, which run inside `shard_map`.

They move bytes and are never differentiated: the gradient of `dispatch` is `combine` and the
gradient of `combine` is `resend`, and the caller's VJP says so.
"""

import dataclasses
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jmoe.parallel.wire import as_one_payload

Rows = TypeVar("Rows")


class Dispatcher(Protocol):
    """Takes tokens to the ranks of their experts. Rows are a pytree of arrays `[T, ...]`."""

    name: ClassVar[str]

    @property
    def num_ranks(self) -> int:
        """The number of ranks that exchange tokens."""

    def dispatch(self, expert_ids: jax.Array, rows: Rows) -> tuple[Any, jax.Array, Rows]:
        """Returns the route taken, the received tokens' ids among this rank's experts, and rows.

        An id outside this rank's experts marks a slot that is empty here.
        """

    def resend(self, route: Any, rows: Rows) -> Rows:
        """Sends other rows of the same tokens along a route."""

    def combine(self, route: Any, rows: jax.Array, wire_dtype: DTypeLike) -> jax.Array:
        """Sends float32 rows back, and sums those of each token in float32."""


@dataclasses.dataclass(frozen=True)
class Local:
    """All experts are on this device, so nothing moves."""

    name: ClassVar[str] = "local"
    num_ranks: int = 1

    def dispatch(self, expert_ids: jax.Array, rows: Rows) -> tuple[None, jax.Array, Rows]:
        return None, expert_ids, rows

    def resend(self, route: None, rows: Rows) -> Rows:
        return rows

    def combine(self, route: None, rows: jax.Array, wire_dtype: DTypeLike) -> jax.Array:
        return rows


@dataclasses.dataclass(frozen=True)
class AllToAll:
    """One copy of a token for each rank that holds any of its experts.

    Each rank has room for all of every other rank's tokens, so no routing can overflow. The route
    is a bool `[R, T]`: whether a token goes to a rank.
    """

    name: ClassVar[str] = "all_to_all"
    axis: str
    num_ranks: int
    experts_per_rank: int

    def dispatch(self, expert_ids: jax.Array, rows: Rows) -> tuple[jax.Array, jax.Array, Rows]:
        ranks = jnp.arange(self.num_ranks)[:, None, None]
        route = jnp.any(expert_ids // self.experts_per_rank == ranks, axis=-1)
        # Unused room arrives as zeros, so ids travel plus one.
        ids, rows = self.resend(route, (expert_ids + 1, rows))
        return route, ids - 1 - lax.axis_index(self.axis) * self.experts_per_rank, rows

    def resend(self, route: jax.Array, rows: Rows) -> Rows:
        def send(payload: jax.Array) -> jax.Array:
            buffers = jnp.where(route[..., None], payload, 0)
            return self._exchange(buffers.reshape(route.size, -1))

        return as_one_payload(send, rows)

    def combine(self, route: jax.Array, rows: jax.Array, wire_dtype: DTypeLike) -> jax.Array:
        parts = as_one_payload(self._exchange, rows.astype(wire_dtype)).reshape(*route.shape, -1)
        return jnp.where(route[..., None], parts, 0).sum(axis=0, dtype=jnp.float32)

    def _exchange(self, buffers: jax.Array) -> jax.Array:
        return lax.all_to_all(buffers, self.axis, split_axis=0, concat_axis=0, tiled=True)
