"""What the expert MLP asks of a backend: the grouped products, and whether it can run them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jmoe.backends.grouped.permute import Layout
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized, Operand


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a backend is told before it accepts a call.

    Attributes:
      device_kind: The device that the call is compiled for, as `jax.Device.device_kind` names it.
      num_cores: A GPU's multiprocessors, if known.
      partitioned: Whether the compiler may have to split the call over several devices.
      dtype: The dtype of the computation.
      weight_formats: The formats among the weights, with `None` for floats.
      activation_format: The format of the left operands, or `None` for floats.
      activation: The name of the function in the first product's epilogue, if there is one.
      num_tokens: The most tokens that can arrive.
      expected_size: An expert's rows under even routing.
    """

    device_kind: str
    num_cores: int | None
    partitioned: bool
    dtype: np.dtype
    weight_formats: frozenset[Format | None]
    activation_format: Format | None
    activation: str | None
    num_tokens: int
    expected_size: int


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What becomes of a tile of products before it is stored.

    Attributes:
      function: Takes a list of float32 tiles `[m, N]`, one for each product, and the matching parts
        of `per_row` and `per_expert` as float32 arrays that broadcast against them. It is
        elementwise, and returns a pytree of such tiles and of `RowSum`s of them.
      per_row: A pytree of arrays `[M]` or, in the backward pass, `[M, N]`.
      per_expert: A pytree of arrays `[E, N]`.
      format: The format, with scales from each row alone, that the first of those tiles will be
        rounded to. A backend may do that itself, and return a `QuantizedArray` in its place.
    """

    function: Callable[[list[jax.Array], Any, Any], Any]
    per_row: Any = None
    per_expert: Any = None
    format: Format | None = None


@dataclasses.dataclass(frozen=True)
class BiasAndWeight:
    """The function of the epilogue of `to_tokens`. A kernel that knows it may apply it itself."""

    weighs: bool

    def __call__(
        self, tiles: list[jax.Array], weight: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        biased = tiles[0] if bias is None else tiles[0] + bias
        return weight * biased if self.weighs else biased


class Stage(NamedTuple):
    """One of the two forward products."""

    weights: Sequence[Operand]
    epilogue: Epilogue


class Backend(Hashable, Protocol):
    """The products of both passes. Weights are always the forward pass's `[E, N, K]`."""

    reads_views: ClassVar[bool]  # Whether the forward products take a `View` of weights.

    def refusal(self, problem: Problem) -> str | None:
        """Why this backend cannot take the problem, or `None` if it can."""

    def alignment(self, problem: Problem) -> int:
        """The `Layout.alignment` that the products need."""

    def to_rows(
        self, x: MaybeQuantized, weights: Sequence[Operand], layout: Layout, epilogue: Epilogue
    ) -> Any:
        """Each row's epilogue of `x[token] @ w[expert].T` for all `w`: `[T, K] -> [M, N]`."""

    def to_tokens(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        layout: Layout,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        """Each token's sum of the epilogues of `row @ weight[expert].T`: `[M, K] -> [T, N]`."""

    def through(
        self, x: MaybeQuantized, first: Stage, second: Stage, layout: Layout, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        """`to_tokens` of the first result of `to_rows`, and its other results, in one step.

        Those keep their tree, with `None` for the first. Returns `None` if the backend has no such
        step for these operands.
        """

    def rows_gradient(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        layout: Layout,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        """For each row, the epilogue of `dy[token] @ weight[expert]`: `[T, N] -> [M, K]`."""

    def tokens_gradient(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        layout: Layout,
        dtype: np.dtype,
    ) -> jax.Array:
        """Each token's sum of `row @ w[expert]` over its rows and all pairs: `[M, N] -> [T, K]`."""

    def weights_gradient(
        self,
        cotangent: Factor,
        activation: Factor,
        layout: Layout,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        """Each expert's `cotangent.T @ activation` over its rows: `[E, N, K]`."""

    def bias_gradient(self, cotangent: Factor, weights: jax.Array, layout: Layout) -> jax.Array:
        """Each expert's float32 sum of its rows, weighted by `weights [M]`: `[E, N]`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """An operand of a weight gradient, whose contraction axis is an expert's rows.

    Attributes:
      values: `[T, N]` if `by_token`, else `[M, N]` with zeros in the padding of each expert's last
        tile, as `rows_gradient` leaves it.
      by_token: Whether a row reads `values` at its token.
      format: The format to round the matrix of each expert's rows to, if any.
    """

    values: MaybeQuantized
    by_token: bool = dataclasses.field(metadata={"static": True})
    format: Format | None = dataclasses.field(metadata={"static": True})
