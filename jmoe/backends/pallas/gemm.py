"""`PallasGemm`: each grouped GEMM as one kernel call, for any architecture.

A kernel computes the GEMM and its epilogue for every row. Around it, XLA quantizes the operands and
sums each token's rows.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.base import BackendContext, ExpertsSpec
from jmoe.backends.grouped.base import BackwardGemm, Epilogue, GroupedGemm, Stage, WgradOperand
from jmoe.backends.grouped.permute import Permutation, realigned, take, take_or_zero
from jmoe.backends.grouped.quantizer import dgrad_formats, wgrad_formats
from jmoe.backends.pallas import operands
from jmoe.pallas_kernels.api import GemmCall, Kernels, PyTree, RowSum, make_gemm_call, make_schedule
from jmoe.pallas_kernels.base import (
    BLOCK,
    Arrays,
    Matrix,
    Requantize,
    Target,
    Term,
    TileSchedule,
    WgradOperands,
)
from jmoe.pallas_kernels.tuning import tuned
from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import MaybeQuantized, Operand, dequantize, format_of

_INTERPRETED_CORES = 2  # So few that each thread block takes several tiles of a small problem.


@dataclasses.dataclass(frozen=True)
class PallasGemm(GroupedGemm):
    """The `GroupedGemm` of one architecture's kernels. A subclass adds that architecture's limits.

    In the backward pass, a kernel multiplies codes only if both operands are FP8 with suitable
    scales. XLA dequantizes the other operands of a dgrad first, and `fallback_reason` names the
    GEMMs that no kernel can run.

    Attributes:
      kernels: The kernels, as `make_kernels` returns them.
    """

    kernels: Kernels
    needs_self_check: ClassVar[bool] = True  # The tests cannot run the kernels on their devices.

    @property
    @abc.abstractmethod
    def dtypes(self) -> tuple[str, ...]:
        """The names of the float types that the kernels multiply."""

    @abc.abstractmethod
    def unsupported_hardware(self, spec: ExpertsSpec) -> str | None:
        """Returns why the device or this version of jax cannot run the kernels, or `None`."""

    @abc.abstractmethod
    def tile_m(self, spec: ExpertsSpec) -> int:
        """Returns the rows in a tile."""

    def unsupported_reason(self, spec: ExpertsSpec) -> str | None:
        if reason := self.unsupported_hardware(spec):
            return reason
        if spec.partitioned:
            return "the compiler cannot split a kernel over the mesh (pass parallel=)"
        if spec.has_custom_activation:
            return "its kernel cannot fuse a custom activation"
        if len(set(spec.weight_formats)) > 1:
            return "it needs all of an expert's matrices in one format"
        weights, activations = spec.weight_formats[0], spec.recipe.activations
        if activations is not None:
            if operands.is_native_fp8(activations) and operands.is_native_fp8(weights):
                return None
            return (
                "it multiplies quantized activations only as FP8 by FP8, with a scale for each "
                f"128 along K or for all of it, not '{activations}' by '{weights or 'floats'}'"
            )
        if weights is not None and not operands.can_dequantize(weights):
            return f"it widens FP8, MXFP8 and MXFP4 weights, not '{weights}'"
        if spec.dtype.name not in self.dtypes:
            return f"it multiplies {' or '.join(self.dtypes)}, not {spec.dtype.name}"
        return None

    def fallback_reason(self, spec: ExpertsSpec, gemm: BackwardGemm) -> str | None:
        if gemm == "wgrad":
            formats = wgrad_formats(spec.recipe)
            if all(operands.is_native_fp8(format, transpose=True) for format in formats):
                return None
            if any(formats):
                return (
                    "its kernel multiplies rounded gradients and activations only as FP8 by FP8, "
                    "with a scale for each 128 rows or for all of them"
                )
        else:
            gradients, weights = dgrad_formats(spec, gemm)
            if operands.is_fp8_dgrad([gradients], weights):
                return None
        if spec.dtype.name in self.dtypes:
            return None
        return f"its kernel multiplies FP8, {' or '.join(self.dtypes)}, not {spec.dtype.name}"

    def gather_gemm(
        self,
        x: MaybeQuantized,
        weights: Sequence[Operand],
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> PyTree:
        requantize, term = operands.as_requantize(epilogue.format), _forward_term(x, weights)
        # A kernel can quantize its result only if a tile spans a whole block. A tile may be
        # narrower than a row, and is under 128 where two weights have a scale for each column.
        is_narrow = len(weights) > 1 and term.weights[0].block[0] == 1
        requantize = requantize if requantize and requantize.block and not is_narrow else None
        call = _gemm_call([term], perm, epilogue, gather=True, requantize=requantize)
        return operands.with_quantized_arrays(self.kernels.gemm(call))

    def gemm_combine(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        call = _gemm_call([_forward_term(rows, [weight])], perm, _downcast(epilogue, dtype))
        return self.combine(self.kernels.gemm(call), perm)

    def fused_mlp(
        self, x: MaybeQuantized, first: Stage, second: Stage, perm: Permutation, dtype: np.dtype
    ) -> tuple[jax.Array, PyTree] | None:
        requantize = operands.as_requantize(first.epilogue.format)
        if isinstance(x, QuantizedArray) and requantize is None:
            return None  # The hidden activation must be quantized, and no kernel can do that.
        up_term = _forward_term(x, first.weights)
        up = _gemm_call([up_term], perm, first.epilogue, gather=True, requantize=requantize)
        hidden = jnp.zeros((0, up.gemm.n), dtype)  # A placeholder for what the kernel computes.
        down_term = _forward_term(hidden, second.weights, as_fp8=requantize is not None)
        down = _gemm_call([down_term], perm, _downcast(second.epilogue, dtype))
        if (results := self.kernels.fused_mlp(up, down)) is None:
            return None
        residuals, outputs = results
        return self.combine(outputs, perm), residuals

    def gather_dgrad(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> PyTree:
        terms, masked = _dgrad_terms([dy], [weight], dtype), _zero_in_padding(epilogue, perm)
        return self.kernels.gemm(_gemm_call(terms, perm, masked, gather=True, transposed=True))

    def dgrad_combine(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        perm: Permutation,
        dtype: np.dtype,
    ) -> jax.Array:
        downcast = Epilogue(lambda accumulators, *_: accumulators[0].astype(dtype))
        call = _gemm_call(_dgrad_terms(rows, weights, dtype), perm, downcast, transposed=True)
        return self.combine(self.kernels.gemm(call), perm)

    def wgrad(
        self,
        cotangent: WgradOperand,
        activation: WgradOperand,
        perm: Permutation,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        perm, old_rows = realigned(perm, BLOCK)  # These kernels sum 128 rows at a time.
        schedule = _schedule(perm)

        def prepare(operand: WgradOperand) -> tuple[Matrix[jax.Array], jax.Array | None]:
            """Returns the kernel's operand, and the tokens by which the kernel gathers its rows."""
            if operand.format is not None:
                rows = operands.wgrad_rows(operand, perm, dtype, old_rows)
                return operands.quantize_along_m(rows, operand.format, schedule), None
            if operand.by_token:
                return Matrix(dequantize(operand.values, dtype)), perm.tokens
            return Matrix(operands.wgrad_rows(operand, perm, dtype, old_rows)), None

        (lhs, lhs_tokens), (rhs, rhs_tokens) = prepare(cotangent), prepare(activation)
        arrays = WgradOperands(schedule, lhs, rhs, (lhs_tokens, rhs_tokens))
        return self.kernels.wgrad(arrays, out_dtype)

    def bias_gradient(
        self, cotangent: WgradOperand, row_weights: jax.Array, perm: Permutation
    ) -> jax.Array:
        rows = operands.wgrad_rows(cotangent, perm, jnp.float32, None) * row_weights[:, None]
        rows = jnp.where((perm.experts < perm.num_experts)[:, None], rows, 0)
        tile_sums = rows.reshape(-1, perm.tile_m, rows.shape[1]).sum(axis=1)
        # A scatter would add atomically, in an order that changes from run to run.
        is_own = _schedule(perm).tile_experts == jnp.arange(perm.num_experts)[:, None]
        return jnp.where(is_own[..., None], tile_sums, 0).sum(axis=1)

    def combine(self, outputs: jax.Array, perm: Permutation) -> jax.Array:
        """Sums each token's rows of `outputs [M, N]`, and returns float32 `[T, N]`."""
        return take_or_zero(outputs, perm.rows).sum(axis=1, dtype=jnp.float32)


def make_kernels(architecture: str, context: BackendContext) -> Kernels:
    """Returns the kernels in one folder of `pallas_kernels`, for the context's device."""
    num_cores = _INTERPRETED_CORES if context.interpreter else context.device.num_cores
    kind = context.device.device_kind
    tuning = tuned(kind) if context.tuning is None else context.tuning
    return Kernels(architecture, Target(kind, num_cores, tuning=tuning), context.interpreter)


def decoding_tile_m(spec: ExpertsSpec, choices: tuple[int, ...]) -> int | None:
    """Returns the first of `choices` that holds all the tokens, or `None` if there are too many.

    Each expert then has at most one tile, so a kernel reads each chosen expert's weights once.
    """
    return next((tile_m for tile_m in choices if spec.num_tokens <= tile_m), None)


def _forward_term(
    x: MaybeQuantized, weights: Sequence[Operand], *, as_fp8: bool = False
) -> Term[jax.Array]:
    """Returns the operands of a forward GEMM. `as_fp8` says that `x` stands in for FP8 codes."""
    lhs = operands.as_matrix(x)
    if format_of(weights[0]) is None:
        return Term(lhs, [Matrix(dequantize(w, lhs.values.dtype)) for w in weights])
    is_weight_only = lhs.scales is None and not as_fp8
    return Term(lhs, [operands.as_matrix(w, keep_exponents=is_weight_only) for w in weights])


def _dgrad_terms(
    rows: Sequence[MaybeQuantized], weights: Sequence[Operand], dtype: np.dtype
) -> list[Term[jax.Array]]:
    """Pairs each of `rows` with its weight, as FP8 codes if all allow it, and else in `dtype`."""
    pairs = list(zip(rows, weights, strict=True))
    if operands.is_fp8_dgrad([format_of(x) for x in rows], [format_of(w) for w in weights]):
        return [Term(operands.as_matrix(x), [operands.as_matrix(w)]) for x, w in pairs]
    return [Term(Matrix(dequantize(x, dtype)), [Matrix(dequantize(w, dtype))]) for x, w in pairs]


def _schedule(perm: Permutation) -> TileSchedule[jax.Array]:
    return make_schedule(perm.sizes, perm.num_rows, perm.tile_m)


def _gemm_call(
    terms: list[Term[jax.Array]],
    perm: Permutation,
    epilogue: Epilogue,
    *,
    gather: bool = False,
    transposed: bool = False,
    requantize: Requantize | None = None,
) -> GemmCall:
    """Describes a GEMM over the rows of `perm`. `make_gemm_call` explains the other arguments.

    With `gather`, each lhs is `[T, K]`. Its scales are gathered here, and its values by the kernel.
    """
    if gather:
        terms = [
            Term(dataclasses.replace(lhs, scales=take(lhs.scales, perm.tokens)), weights)
            for lhs, weights in terms
        ]
    return make_gemm_call(
        terms,
        _schedule(perm),
        tile_m=perm.tile_m,
        epilogue=epilogue.function,
        per_row=epilogue.per_row,
        per_expert=epilogue.per_expert,
        tokens=perm.tokens if gather else None,
        transposed=transposed,
        requantize=requantize,
    )


def _downcast(epilogue: Epilogue, dtype: np.dtype) -> Epilogue:
    """Makes an epilogue with a single result store that result in `dtype`."""
    return dataclasses.replace(epilogue, function=lambda *a: epilogue.function(*a).astype(dtype))


def _zero_in_padding(epilogue: Epilogue, perm: Permutation) -> Epilogue:
    """Makes an epilogue store zeros in the padding rows, since a wgrad sums whole tiles."""

    def function(accumulators: Arrays, per_row: PyTree, per_expert: PyTree) -> PyTree:
        has_expert, own_per_row = per_row

        def mask(result: jax.Array | RowSum) -> jax.Array | RowSum:
            return result if isinstance(result, RowSum) else jnp.where(has_expert > 0, result, 0)

        return jax.tree.map(mask, epilogue.function(accumulators, own_per_row, per_expert))

    has_expert = perm.experts < perm.num_experts
    return dataclasses.replace(epilogue, function=function, per_row=(has_expert, epilogue.per_row))
