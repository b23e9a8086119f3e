"""What a dispatcher is told, and what it must do."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

Decode = Callable[[jax.Array], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traffic:
    """The static sizes of one exchange, which are the same on every rank.

    Attributes:
      axis: The `shard_map` axis that the ranks lie along.
      num_ranks: R, its size.
      num_tokens: T, the tokens that each rank holds.
      k: The most experts that a token has.
      experts_per_rank: The experts that each rank holds, replicas included.
      headroom: The multiple of an even load that bounded buffers should hold. If it is infinite,
        one round should take every token.
    """

    axis: str
    num_ranks: int
    num_tokens: int
    k: int
    experts_per_rank: int
    headroom: float


@dataclasses.dataclass(frozen=True)
class Dispatcher(abc.ABC):
    """Carries tokens to the ranks of their experts, and one row for each copy back.

    To add one, subclass it and pass the class as `ExpertParallel(dispatch=)`. Its methods run
    inside `shard_map`. A payload is unsigned integers `[rows, W]` that hold everything about a row,
    so a dispatcher knows no formats. It is never differentiated: the backward pass dispatches
    cotangents along the same route, and combines gradients.

    Each direction has two phases. The start issues the collective, and returns any pytree of
    arrays. The finish is the first to read that, and the layer may put other work between the two.

    Attributes:
      traffic: The sizes that it is made for.
    """

    traffic: Traffic

    @property
    def rows_sent(self) -> int:
        """How many rows leave a rank in a round, for `MoE.explain`."""
        return (self.traffic.num_ranks - 1) * self.traffic.num_tokens

    @property
    def pair_limit(self) -> int | None:
        """The most (token, expert) pairs that `admit` lets reach a rank. `None` admits all."""
        return None

    def admit(self, pairs: jax.Array) -> jax.Array:
        """Which copies go in this round, as bool `[R, T]`. Called only under a `pair_limit`.

        The others are offered again in further rounds. If no rank admits any, they give NaN, as do
        the tokens of a rank that gets more than the limit.

        Args:
          pairs: int32 `[R, T]`, how many of a waiting token's experts are on a rank.
        """
        return pairs > 0

    def route(self, wanted: jax.Array) -> Any:
        """The pytree that the phases are given, from bool `[R, T]`: which token goes where."""
        return wanted

    @abc.abstractmethod
    def start_dispatch(self, route: Any, payload: jax.Array) -> Any:
        """Sends `[T, W]`. A rank must get each token that wants it once, and may get others."""

    def finish_dispatch(self, route: Any, in_flight: Any) -> jax.Array:
        """The rows that arrived, `[N, W]`, with zeros in unused room."""
        return in_flight

    @abc.abstractmethod
    def start_combine(self, route: Any, payload: jax.Array, decode: Decode) -> Any:
        """Sends back `[N, W]`, in the order in which the rows arrived.

        `decode` turns any rows `[n, W]` into a pytree of float32 arrays `[n, ...]`, and zeros into
        zeros. The row of a token that had no expert here decodes to zeros.
        """

    @abc.abstractmethod
    def finish_combine(self, route: Any, in_flight: Any, decode: Decode) -> Any:
        """The sum of each token's decoded rows: a pytree of float32 arrays `[T, ...]`."""
