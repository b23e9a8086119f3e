"""Dispatchers that have room on every rank for every token of every rank.

With R ranks of T tokens each, a rank receives `R * T` rows, so one round takes any routing. The
route is the default one: bool `[R, T]`, whether each token goes to each rank.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.protocol import Axes, Decode, Dispatcher


def all_to_all_rows(buffers: jax.Array, axis: Axes) -> jax.Array:
    """Sends the r-th equal share of the rows to rank r, and returns the shares that arrive."""
    return lax.all_to_all(buffers, axis, split_axis=0, concat_axis=0, tiled=True)


class LowLatency(Dispatcher):
    """Uses one all-to-all each way, in which a token that a rank does not need is zeros.

    There is nothing to count, sort or agree on first, which suits the small batches of decoding.
    """

    def start_dispatch(self, route: jax.Array, payload: jax.Array) -> jax.Array:
        buffers = jnp.where(route[..., None], payload, 0)
        return all_to_all_rows(buffers.reshape(route.size, -1), self.traffic.axis)

    def start_combine(self, route: jax.Array, payload: jax.Array, decode: Decode) -> Any:
        return all_to_all_rows(payload, self.traffic.axis)

    def finish_combine(self, route: jax.Array, in_flight: Any, decode: Decode) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(*route.shape, *x.shape[1:]).sum(axis=0), decode(in_flight)
        )


class AllGather(LowLatency):
    """Gathers all tokens on every rank, and combines the outputs by a reduce-scatter.

    Only float32 outputs take the reduce-scatter. It would round every partial sum of a narrower
    float, and cannot add quantized rows at all. Such rows go back as in `LowLatency`, which moves
    as many bytes, and are summed in float32 on arrival.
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
