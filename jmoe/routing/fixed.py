"""Routing methods whose choice of experts does not depend on the logits."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmoe.routing import steps
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import (
    check_choice,
    check_count,
    check_expert_ids,
    check_flags,
    check_floats,
    check_integers,
    check_positive,
    known_values,
)
from jmoe.utils.tracing import standard_promotion


class _Table:
    """A constant array that compares by value, so that it can be part of a config."""

    def __init__(self, values: Any, dtype: type) -> None:
        self._key = values.shape, np.asarray(values).astype(dtype).tobytes()
        self._dtype = dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        shape, data = self._key
        return np.array(np.frombuffer(data, self._dtype).reshape(shape), dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Table) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<table {list(self._key[0])}>"


def _freeze_ids(method: object, name: str, shape: tuple[str, str]) -> np.ndarray:
    ids = np.asarray(getattr(method, name))
    check_integers(name, ids, shape)
    check_expert_ids(name, ids, np.iinfo(np.int32).max)
    object.__setattr__(method, name, _Table(ids, np.int32))
    return ids


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hash(steps.BuiltIn):
    """Looks a token's experts up by its token id, as the first layers of DeepSeek-V4 do.

    The weights come from the logits, as in `TopK`.

    Attributes:
      table: Expert ids `[vocabulary size, k]`.
      score, normalize, scale: As in `TopK`.
    """

    table: ArrayLike
    _: dataclasses.KW_ONLY
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        _freeze_ids(self, "table", ("vocabulary size", "k"))
        check_choice("score", self.score, steps.LOG_SCORES)
        check_flags(self, "normalize")
        check_positive("scale", self.scale)

    @standard_promotion()
    def __call__(
        self,
        logits: jax.Array,
        *,
        token_ids: jax.Array | None = None,
        expert_ids: jax.Array | None = None,
    ) -> Routing:
        """Routes `logits [T, E]`.

        Args:
          logits: The router's output.
          token_ids: `[T]`, required. A traced id outside the table goes to no expert.
          expert_ids: Recorded ids `[T, k]`, to use in place of the table's.
        """
        logits = self._prepare(logits)
        if token_ids is None:
            raise ValueError("hash routing looks experts up by token id; pass token_ids=")
        check_integers("token_ids", token_ids, (len(logits),))
        self._check_token_ids(token_ids)
        table = jnp.asarray(np.asarray(self.table))
        ids = table.at[token_ids].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return steps.weigh(
            steps.LOG_SCORES[self.score](logits),
            steps.replay(ids, expert_ids, logits.shape[1]),
            normalize=self.normalize,
            scale=self.scale,
        )

    def _check(self, num_experts: int) -> None:
        check_expert_ids("table", self.table, num_experts)

    def _check_token_ids(self, token_ids: jax.Array, mask: jax.Array | None = None) -> None:
        size, ids = len(np.asarray(self.table)), known_values(token_ids)
        real = True if mask is None else known_values(mask)
        if ids is None or real is None:
            return
        if (bad := ids[((ids < 0) | (ids >= size)) & np.asarray(real, bool)]).size:
            raise ValueError(
                f"token_ids holds {bad[0]}, but the table has {size} rows; "
                "pass a table for the whole vocabulary, and mask padding out"
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Static(steps.BuiltIn):
    """Gives the same routing on every call, for tests.

    Attributes:
      expert_ids: `[T, k]`. Every call must have T tokens.
      weights: `[T, k]`, or `None` for ones.
    """

    expert_ids: ArrayLike
    weights: ArrayLike | None = None

    def __post_init__(self) -> None:
        ids = _freeze_ids(self, "expert_ids", ("T", "k"))
        weights = np.ones(ids.shape) if self.weights is None else np.asarray(self.weights, float)
        check_floats("weights", weights.astype(np.float32), ids.shape)
        object.__setattr__(self, "weights", _Table(weights, np.float32))

    @standard_promotion()
    def __call__(self, logits: jax.Array, *, expert_ids: jax.Array | None = None) -> Routing:
        """Routes `logits [T, E]`, or replays `expert_ids [T, k]` with the stored weights."""
        num_tokens, num_experts = self._prepare(logits).shape
        ids = np.asarray(self.expert_ids)
        if len(ids) != num_tokens:
            raise ValueError(
                f"this static routing is for {len(ids)} tokens, but the call has {num_tokens}; "
                "give it one row for each token"
            )
        replayed = steps.replay(jnp.asarray(ids), expert_ids, num_experts)
        return Routing(replayed, jnp.where(replayed >= 0, np.asarray(self.weights), 0))

    def _check(self, num_experts: int) -> None:
        check_expert_ids("expert_ids", self.expert_ids, num_experts)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoadBalanced(steps.BuiltIn):
    """Deals slots to the experts in turn, each with weight 1, for benchmarks.

    Attributes:
      k: Experts for each token. Slot j of token t goes to expert `(t * k + j) % E`.
    """

    k: int

    def __post_init__(self) -> None:
        check_count("k", self.k)

    @standard_promotion()
    def __call__(self, logits: jax.Array, *, expert_ids: jax.Array | None = None) -> Routing:
        """Routes `logits [T, E]`, or replays `expert_ids [T, k]`."""
        num_tokens, num_experts = self._prepare(logits).shape
        slots = jnp.arange(num_tokens * self.k, dtype=jnp.int32).reshape(num_tokens, self.k)
        ids = steps.replay(slots % num_experts, expert_ids, num_experts)
        return Routing(ids, (ids >= 0).astype(jnp.float32))
