"""Dispatchers in which each rank has a fixed place for every token of every other rank."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.protocol import Decode, Dispatcher


def exchange(buffers: jax.Array, axis: str) -> jax.Array:
    """Sends the r-th share of the rows to rank r."""
    return lax.all_to_all(buffers, axis, split_axis=0, concat_axis=0, tiled=True)


class LowLatency(Dispatcher):
    """One collective each way, with nothing to count, sort or agree on."""

    def start_dispatch(self, route: jax.Array, payload: jax.Array) -> jax.Array:
        buffers = jnp.where(route[..., None], payload, 0)
        return exchange(buffers.reshape(route.size, -1), self.traffic.axis)

    def start_combine(self, route: jax.Array, payload: jax.Array, decode: Decode) -> Any:
        return exchange(payload, self.traffic.axis)

    def finish_combine(self, route: jax.Array, in_flight: Any, decode: Decode) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(*route.shape, *x.shape[1:]).sum(axis=0), decode(in_flight)
        )


class AllGather(LowLatency):
    """Gather, compute, reduce-scatter.

    The collective would round every partial sum of narrow rows, and cannot add codes at all. Those
    are scattered as they are, which moves as many bytes, and summed on arrival.
    """

    def start_dispatch(self, route: jax.Array, payload: jax.Array) -> jax.Array:
        return lax.all_gather(payload, self.traffic.axis, tiled=True)

    def start_combine(self, route: jax.Array, payload: jax.Array, decode: Decode) -> Any:
        if payload.dtype.itemsize < 4:
            return {"rows": super().start_combine(route, payload, decode)}
        return {"sums": lax.psum_scatter(decode(payload), self.traffic.axis, tiled=True)}

    def finish_combine(self, route: jax.Array, in_flight: Any, decode: Decode) -> Any:
        if "sums" in in_flight:
            return in_flight["sums"]
        return super().finish_combine(route, in_flight["rows"], decode)
