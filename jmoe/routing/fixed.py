"""Routing methods whose choice of experts does not depend on the logits."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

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
from jmoe.utils.meshes import gathered
from jmoe.utils.tracing import standard_promotion


class _Table:
    """A constant array that is hashable and compares by value, so that a config can hold it."""

    def __init__(self, values: np.ndarray, dtype: type) -> None:
        self._key = values.shape, np.asarray(values).astype(dtype).tobytes()
        self._dtype = dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        shape, data = self._key
        return np.array(np.frombuffer(data, self._dtype).reshape(shape), dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Table) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<table {list(self._key[0])}>"


def _freeze_ids(method: object, name: str, shape: tuple[str, str]) -> np.ndarray:
    """Checks the expert ids in a method's attribute `name`, and replaces them by a `_Table`.

    Returns the ids as an array. `shape` names their two axes in error messages.
    """
    ids = np.asarray(getattr(method, name))
    check_integers(name, ids, shape)
    check_expert_ids(name, ids, np.iinfo(np.int32).max)
    object.__setattr__(method, name, _Table(ids, np.int32))
    return ids


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hash(steps.BuiltIn):
    """The routing method that looks up a token's experts by the token's id in the vocabulary.

    The first layers of DeepSeek-V4 use it. The weights still come from the logits, as in `TopK`.

    Attributes:
      table: Expert ids, `[vocabulary size, k]`.
      score, normalize, scale: As in `TopK`.

    Example:
      >>> method = jmoe.routing.Hash(table=np.array([[0, 1], [2, 3], [1, 3]]))
      >>> routing = jax.jit(method)(np.zeros((2, 4), np.float32), token_ids=np.array([2, 0]))
      >>> routing.expert_ids.tolist()
      [[1, 3], [0, 1]]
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
        """Looks up each token's experts, and computes their weights.

        Args:
          logits: The router's output, `[T, E]`.
          token_ids: `[T]`, required. An id outside the table is an error if its value is known, and
            gets no expert if it is traced.
          expert_ids: Recorded ids `[T, k]`, to use in place of the table's.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
        logits = self._prepare(logits)
        if token_ids is None:
            raise ValueError("hash routing looks experts up by token id; pass token_ids=")
        check_integers("token_ids", token_ids, (len(logits),))
        self._check_token_ids(token_ids)
        rows = jnp.asarray(np.asarray(self.table)).at[gathered(token_ids)]
        ids = rows.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return steps.weigh(
            steps.LOG_SCORES[self.score](logits),
            steps.replay(ids, expert_ids, logits.shape[1]),
            normalize=self.normalize,
            scale=self.scale,
        )

    def _check(self, num_experts: int) -> None:
        check_expert_ids("table", self.table, num_experts)

    def _check_token_ids(self, token_ids: jax.Array, mask: jax.Array | None = None) -> None:
        """Requires that the table has a row for each real token, unless the ids are traced."""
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
    """The routing method that gives the same routing on every call, for tests.

    Attributes:
      expert_ids: `[T, k]`. Every call must have T tokens.
      weights: `[T, k]`, or `None` for ones.

    Example:
      >>> method = jmoe.routing.Static(expert_ids=[[0, 3], [2, -1]])
      >>> jax.jit(method)(np.zeros((2, 4), np.float32)).weights.tolist()
      [[1.0, 1.0], [1.0, 0.0]]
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
        """Returns the stored routing.

        Args:
          logits: The router's output, `[T, E]`. Only its shape is used.
          expert_ids: Recorded ids `[T, k]`, to use in place of the stored ids. The weights remain
            the stored ones.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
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
    """The routing method that deals assignments to the experts in turn, for benchmarks.

    Assignment j of token t goes to expert `(t * k + j) % E`, with a weight of 1.

    Attributes:
      k: The number of experts for each token.

    Example:
      >>> method = jmoe.routing.LoadBalanced(k=2)
      >>> jax.jit(method)(np.zeros((3, 4), np.float32)).expert_ids.tolist()
      [[0, 1], [2, 3], [0, 1]]
    """

    k: int

    def __post_init__(self) -> None:
        check_count("k", self.k)

    @standard_promotion()
    def __call__(self, logits: jax.Array, *, expert_ids: jax.Array | None = None) -> Routing:
        """Deals out the assignments.

        Args:
          logits: The router's output, `[T, E]`. Only its shape is used.
          expert_ids: Recorded ids `[T, k]`, to use in place of the dealt ones.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
        num_tokens, num_experts = self._prepare(logits).shape
        turns = jnp.arange(num_tokens * self.k, dtype=jnp.int32).reshape(num_tokens, self.k)
        ids = steps.replay(turns % num_experts, expert_ids, num_experts)
        return Routing(ids, (ids >= 0).astype(jnp.float32))
