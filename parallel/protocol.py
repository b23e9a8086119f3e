"""The interface for sending tokens between ranks: `Dispatcher`, and the sizes that it is given."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

# One mesh axis, or several that act as one, with the first as the major.
Axes = str | tuple[str, ...]
# Turns rows `[n, W]` of a payload into a pytree of float32 arrays `[n, ...]`.
Decode = Callable[[jax.Array], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traffic:
    """Holds the static sizes that a `Dispatcher` is built for. They are the same on every rank.

    The layer builds one for each call, and a dispatcher reads it as `self.traffic`.

    Attributes:
      axis: The `shard_map` axis that the ranks lie along, or a tuple of several. JAX's collectives
        take either.
      num_ranks: R, the size of that axis.
      num_tokens: T, the number of tokens that each rank sends at once.
      k: The largest number of experts that a token has.
      experts_per_rank: The number of experts that each rank holds, replicas included.
      headroom: The multiple of an even load that bounded buffers should hold. If it is infinite,
        one round should take every token.

    Example:
      >>> traffic = jmoe.parallel.Traffic(
      ...     axis="expert", num_ranks=4, num_tokens=128, k=2, experts_per_rank=8, headroom=1.25
      ... )
      >>> traffic.num_ranks * traffic.num_tokens  # The most tokens that can reach one rank.
      512
    """

    axis: Axes
    num_ranks: int
    num_tokens: int
    k: int
    experts_per_rank: int
    headroom: float


@dataclasses.dataclass(frozen=True)
class Dispatcher(abc.ABC):
    """Sends tokens to the ranks that hold their experts, and brings the experts' outputs back.

    To write your own, subclass this class and pass the subclass as `ExpertParallel(dispatch=)`. It
    must define `start_dispatch`, `start_combine` and `finish_combine`. The methods run inside
    `shard_map`. In their shapes, R is the number of ranks, T the number of tokens that a rank
    sends, and N the number of rows that a rank has room to receive, which the dispatcher chooses.

    A dispatcher moves *payloads*: arrays of unsigned integers `[rows, W]`, in which a row holds
    everything about one token. So it needs no knowledge of number formats. It is never
    differentiated either, because the backward pass dispatches the cotangents along the same route
    and combines the gradients.

    Dispatch and combine have two phases each. The start issues the collective and returns any
    pytree of arrays. The finish is the first to read that pytree, and the layer may run other work
    between the two.

    Attributes:
      traffic: The sizes that this dispatcher is built for.

    Example:
      >>> class Broadcast(jmoe.parallel.Dispatcher):
      ...     def start_dispatch(self, route, payload):
      ...         return jax.lax.all_gather(payload, self.traffic.axis, tiled=True)
      ...
      ...     def start_combine(self, route, payload, decode):
      ...         return jax.lax.psum_scatter(decode(payload), self.traffic.axis, tiled=True)
      ...
      ...     def finish_combine(self, route, in_flight, decode):
      ...         return in_flight
      >>> mesh = jax.make_mesh((2,), ("expert",))
      >>> parallel = jmoe.parallel.ExpertParallel(mesh, dispatch=Broadcast)
      >>> weights = jmoe.ExpertWeights(up=np.ones((2, 1, 1), "f4"), down=np.ones((2, 1, 1), "f4"))
      >>> x, routing = np.float32([[2], [3]]), jmoe.Routing(np.int32([[1], [0]]), jnp.ones((2, 1)))
      >>> jmoe.fused_moe(x, routing, weights, activation="relu", parallel=parallel).tolist()
      [[2.0], [3.0]]
    """

    traffic: Traffic

    @property
    def rows_sent(self) -> int:
        """The number of rows that leave a rank in one round. Only `MoE.explain` reads it."""
        return (self.traffic.num_ranks - 1) * self.traffic.num_tokens

    @property
    def pair_limit(self) -> int | None:
        """The most assignments, or (token, expert) pairs, that reach one rank in a round.

        The default, `None`, means that one round takes any routing. A number sizes the experts'
        activations, and `admit` must then keep to it.
        """
        return None

    def admit(self, pairs: jax.Array) -> jax.Array:
        """Chooses the tokens to send in this round. It is called only if there is a `pair_limit`.

        The other tokens are offered again in further rounds. If no rank admits any, the waiting
        tokens give NaN. So do the tokens of a rank that receives more than the limit.

        Args:
          pairs: int32 `[R, T]`, how many of each waiting token's experts are on each rank.

        Returns:
          Bool `[R, T]`, whether to send each token to each rank now.
        """
        return pairs > 0

    def route(self, wanted: jax.Array) -> Any:
        """Works out what the four phases need to know about a round, such as indices into buffers.

        Args:
          wanted: Bool `[R, T]`, whether each token goes to each rank.

        Returns:
          Any pytree of arrays, which each phase receives as `route`. The default is `wanted`.
        """
        return wanted

    @abc.abstractmethod
    def start_dispatch(self, route: Any, payload: jax.Array) -> Any:
        """Starts sending this rank's tokens.

        Each rank must receive every token that is routed to it exactly once. It may receive other
        tokens too, and ignores them.

        Args:
          route: The result of `route`.
          payload: Unsigned integers `[T, W]`, a row for each token.

        Returns:
          Any pytree of arrays, for `finish_dispatch`.
        """

    def finish_dispatch(self, route: Any, in_flight: Any) -> jax.Array:
        """Finishes a dispatch.

        Args:
          route: The result of `route`.
          in_flight: The result of `start_dispatch`.

        Returns:
          The rows that arrived, `[N, W]`, with zeros in unused rows. The default is `in_flight`.
        """
        return in_flight

    @abc.abstractmethod
    def start_combine(self, route: Any, payload: jax.Array, decode: Decode) -> Any:
        """Starts sending the experts' outputs back to the ranks that their tokens came from.

        Args:
          route: The result of `route`.
          payload: Unsigned integers `[N, W]`, a row for each row that `finish_dispatch` returned,
            in the same order. W may differ from that of the dispatch.
          decode: Turns any rows `[n, W]` into a pytree of float32 arrays `[n, ...]`. A row of zeros
            decodes to zeros, and so does the row of a token that has no expert on this rank.

        Returns:
          Any pytree of arrays, for `finish_combine`.
        """

    @abc.abstractmethod
    def finish_combine(self, route: Any, in_flight: Any, decode: Decode) -> Any:
        """Finishes a combine.

        Args:
          route: The result of `route`.
          in_flight: The result of `start_combine`.
          decode: As in `start_combine`.

        Returns:
          A pytree of float32 arrays `[T, ...]`: for each token, the sum of its decoded rows.
        """
