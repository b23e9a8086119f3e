"""`GroupedGemm`: the matrix multiplications that `GroupedMlp` builds a backend from.

A grouped GEMM multiplies each row by the matrix of that row's expert. A row is one (token, expert)
pair, and a `Permutation` sorts the M rows by expert. Weights always have the shape that the forward
pass uses, `[E, N, K]`. As in Transformer Engine, "dgrad" is the gradient of a GEMM's input and
"wgrad" is the gradient of its weights.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np

from jmoe.backends.base import ExpertsSpec, TopKKernel
from jmoe.backends.grouped.permute import Permutation, SortedRouting, permute, take_or_zero
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized, Operand, Transposed
from jmoe.routing.protocol import Routing
from jmoe.weights import ExpertWeights, WeightCodes

# The methods of `GroupedGemm` that an implementation may leave to XLA for some calls.
BackwardGemm = Literal["gather_dgrad", "dgrad_combine", "wgrad"]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Elementwise work that is applied to each tile of a GEMM's result before the tile is stored.

    Attributes:
      function: Takes a list of float32 tiles `[m, N]`, one for each weight, and the matching parts
        of `per_row` and `per_expert` as float32 arrays that broadcast against the tiles. It returns
        a pytree of such tiles, and of `RowSum`s of them.
      per_row: A pytree of arrays `[M]` or, in the backward pass, `[M, N]`.
      per_expert: A pytree of arrays `[E, N]`.
      format: The format that the function's first result will be quantized to, if each row's
        scales depend on that row alone. An implementation may do that quantization itself, and
        return a `QuantizedArray` in place of the result.
    """

    function: Callable[[list[jax.Array], Any, Any], Any]
    per_row: Any = None
    per_expert: Any = None
    format: Format | None = None


@dataclasses.dataclass(frozen=True)
class BiasAndWeight:
    """The epilogue function of the down projection: `routing weight * (tile + bias)`.

    It is a class so that a kernel which cannot call Python can recognize it and do the same.

    Attributes:
      weighs: Whether to apply the routing weight. It is false if the input was already weighted.
    """

    weighs: bool

    def __call__(
        self, tiles: list[jax.Array], weight: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        biased = tiles[0] if bias is None else tiles[0] + bias
        return weight * biased if self.weighs else biased


class Stage(NamedTuple):
    """The weights and the epilogue of one of the two forward GEMMs."""

    weights: Sequence[Operand]
    epilogue: Epilogue


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WgradOperand:
    """An operand of `wgrad`, which contracts over each expert's rows.

    Attributes:
      values: `[T, N]` if `by_token`. Otherwise `[M, N]`, with zeros in the padding of each expert's
        last tile, as `gather_dgrad` leaves it.
      by_token: Whether each row reads `values` at the index of its token.
      format: The format to round the matrix of each expert's rows to, if any.
      codes: The rounded rows, if `GroupedGemm.quantize_rows` has made them for its own `wgrad`.
    """

    values: MaybeQuantized
    by_token: bool = dataclasses.field(metadata={"static": True})
    format: Format | None = dataclasses.field(metadata={"static": True})
    codes: Any = None


class GroupedGemm(abc.ABC):
    """The grouped GEMMs of both passes. A subclass must be immutable and hashable.

    In every method, `perm` says which token and which expert each row has, and `dtype` is the dtype
    of the computation. Sums over a token's rows are float32.

    Attributes:
      reads_views: Whether the forward GEMMs accept a `View` as a weight. If not, they get a copy.
      can_sort: Whether a sort is cheap on the device. If not, rows are placed by counting.
      needs_self_check: Whether `"auto"` compares the GEMMs with `xla` on the device first.
    """

    reads_views: ClassVar[bool] = False
    can_sort: ClassVar[bool] = True
    needs_self_check: ClassVar[bool] = False

    @abc.abstractmethod
    def unsupported_reason(self, spec: ExpertsSpec) -> str | None:
        """Returns why these GEMMs cannot run such a call, as in "it needs a TPU", or `None`."""

    def fallback_reason(self, spec: ExpertsSpec, gemm: BackwardGemm) -> str | None:
        """Returns why one GEMM of an accepted call must run on XLA, or `None` if it need not.

        Given a reason, the caller runs `XlaGemm`'s method in place of this object's, and `explain`
        prints the reason. An implementation never calls `XlaGemm` itself.
        """
        return None

    def tile_m(self, spec: ExpertsSpec) -> int:
        """Returns the rows in a tile. Each expert's rows will start at a multiple of it."""
        return 1

    @property
    def top_k(self) -> TopKKernel | None:
        """As `Backend.top_k`."""
        return None

    def is_made_for(self, device_kind: str) -> bool:
        """Returns whether these are the GPU kernels that `"auto"` is meant to take on a device."""
        return False

    def for_trial(self, spec: ExpertsSpec) -> "GroupedGemm":
        """Returns GEMMs that run a few experts with the kernels that the call `spec` would get."""
        return self

    def permute(self, spec: ExpertsSpec, expert_ids: jax.Array) -> Permutation:
        """Returns the permutation of `expert_ids [T, k]` that these GEMMs need for this call."""
        return permute(
            expert_ids,
            spec.num_experts,
            tile_m=self.tile_m(spec),
            rows_per_expert=spec.rows_per_expert,
            max_rows=spec.max_rows,
            sort=self.can_sort,
        )

    def sort(self, spec: ExpertsSpec, routing: Routing) -> SortedRouting:
        """Sorts the assignments `[T, k]` of an MLP by expert."""
        perm = self.permute(spec, routing.expert_ids)
        return SortedRouting(perm, take_or_zero(routing.weights.reshape(-1), perm.assignments))

    def quantize_weights(self, spec: ExpertsSpec, weights: ExpertWeights) -> WeightCodes | None:
        """Quantizes the float matrices for both passes of a training step, or returns `None`.

        With `None`, each GEMM quantizes what it reads, and nothing is kept between the passes.
        """
        return None

    def for_dgrad(self, spec: ExpertsSpec, codes: QuantizedArray) -> QuantizedArray | Transposed:
        """Returns weights that are to be kept, as the dgrad GEMMs read them best."""
        return codes

    def quantize_rows(
        self, operand: WgradOperand, perm: Permutation, dtype: np.dtype, by_row: Format | None
    ) -> tuple[WgradOperand, MaybeQuantized]:
        """Lets an implementation quantize an operand for all of its GEMMs from one read.

        Returns:
          The operand for any number of calls of `wgrad`. And its values, which may have been
          quantized to the format `by_row`, for a dgrad GEMM.
        """
        return operand, operand.values

    @abc.abstractmethod
    def gather_gemm(
        self,
        x: MaybeQuantized,
        weights: Sequence[Operand],
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        """Computes `x[token] @ w[expert].T` for each row and each `w`, and applies the epilogue.

        `x` is `[T, K]`. Returns the epilogue's pytree, with arrays `[M, N]`.
        """

    @abc.abstractmethod
    def gemm_combine(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        """Computes `row @ weight[expert].T`, applies the epilogue, and sums each token's rows.

        `rows` is `[M, K]`, and the epilogue's function is a `BiasAndWeight`. Returns `[T, N]`.
        """

    def fused_mlp(
        self, x: MaybeQuantized, first: Stage, second: Stage, perm: Permutation, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        """Runs both forward GEMMs on each tile, so that the hidden activation is never stored.

        Returns:
          The output `[T, H]` and the first epilogue's pytree, with `None` in place of its first
          array, the hidden activation. Or `None`, if these operands cannot be fused.
        """
        return None

    @abc.abstractmethod
    def gather_dgrad(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        """Computes `dy[token] @ weight[expert]` for each row, and applies the epilogue.

        `dy` is `[T, N]`. Returns the epilogue's pytree, with arrays `[M, K]`, and `[M]` for each
        `RowSum`. The padding of each expert's last tile holds zeros.
        """

    @abc.abstractmethod
    def dgrad_combine(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        perm: Permutation,
        dtype: np.dtype,
    ) -> jax.Array:
        """Sums `rows[i] @ weights[i][expert]` over `i` and over each token's rows.

        Each of `rows` is `[M, N]`. Returns `[T, K]`.
        """

    @abc.abstractmethod
    def wgrad(
        self,
        cotangent: WgradOperand,
        activation: WgradOperand,
        perm: Permutation,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        """Computes `cotangent.T @ activation` over each expert's rows. Returns `[E, N, K]`."""

    @abc.abstractmethod
    def bias_gradient(
        self, cotangent: WgradOperand, row_weights: jax.Array, perm: Permutation
    ) -> jax.Array:
        """Sums each expert's rows, weighted by `row_weights [M]`. Returns float32 `[E, N]`."""
