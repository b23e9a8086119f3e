"""The grouped products as Pallas kernels, for any architecture. XLA sums each token's rows."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.base import BackendContext, ExpertsSpec
from jmoe.backends.grouped.base import BackwardGemm, Epilogue, GroupedGemm, Stage, WgradOperand
from jmoe.backends.grouped.permute import Permutation, realigned, take, take_or_zero
from jmoe.backends.grouped.quantizer import dgrad_formats, wgrad_formats
from jmoe.backends.pallas import operands
from jmoe.pallas_kernels.api import Kernels, Product, make_product, make_schedule
from jmoe.pallas_kernels.base import BLOCK, Factors, Matrix, Schedule, Target, Term
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format, transposed
from jmoe.quant.operands import MaybeQuantized, Operand, dequantize, format_of

_INTERPRETED_CORES = 2  # So few that each thread block takes several tiles of a small problem.


@dataclasses.dataclass(frozen=True)
class PallasGemm(GroupedGemm):
    """Implements `GroupedGemm` around one architecture's kernels.

    A product of the backward pass whose operands are no FP8 factors is widened by XLA first. If the
    kernels lack its dtype too, it runs on `xla`.
    """

    kernels: Kernels
    needs_self_check: ClassVar[bool] = True  # The tests cannot run the kernels on their devices.

    @property
    @abc.abstractmethod
    def dtypes(self) -> tuple[str, ...]:
        """The floats that the kernels multiply."""

    @abc.abstractmethod
    def unsupported_hardware(self, spec: ExpertsSpec) -> str | None:
        """Why the device, or this jax, cannot run the kernels."""

    @abc.abstractmethod
    def tile_m(self, spec: ExpertsSpec) -> int:
        """The height of the row tiles."""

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
            if operands.is_fp8_factor(activations) and operands.is_fp8_factor(weights):
                return None
            return (
                "it multiplies quantized activations only as FP8 by FP8, with a scale for each "
                f"128 along K or for all of it, not '{activations}' by '{weights or 'floats'}'"
            )
        if weights is not None and not operands.can_widen(weights):
            return f"it widens FP8, MXFP8 and MXFP4 weights, not '{weights}'"
        if spec.dtype.name not in self.dtypes:
            return f"it multiplies {' or '.join(self.dtypes)}, not {spec.dtype.name}"
        return None

    def fallback_reason(self, spec: ExpertsSpec, gemm: BackwardGemm) -> str | None:
        if gemm == "wgrad":
            formats = wgrad_formats(spec.recipe)
            if _is_fp8_wgrad(formats):
                return None
            if any(formats):
                return (
                    "its kernel multiplies rounded gradients and activations only as FP8 by FP8, "
                    "with a scale for each 128 rows or for all of them"
                )
        else:
            gradients, weights = dgrad_formats(spec, gemm)
            along_n = [format and transposed(format) for format in weights]
            if all(map(operands.is_fp8_factor, [gradients, *along_n])):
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
    ) -> Any:
        requantize, term = operands.as_requantize(epilogue.format), _forward_term(x, weights)
        # A tile must span a scale's block. It may be narrower than a row, and narrower than 128
        # where two weights have a scale for each column.
        is_narrow = len(weights) > 1 and term.weights[0].block[0] == 1
        requantize = requantize if requantize and requantize.block and not is_narrow else None
        result = self.kernels.multiply(
            _product([term], perm, epilogue, by_token=True, requantize=requantize)
        )
        return jax.tree.map(operands.as_stored, result, is_leaf=lambda x: isinstance(x, Matrix))

    def gemm_combine(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        product = _product([_forward_term(rows, [weight])], perm, _narrowed(epilogue, dtype))
        return self.combine(self.kernels.multiply(product), perm)

    def fused_mlp(
        self, x: MaybeQuantized, first: Stage, second: Stage, perm: Permutation, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        requantize = operands.as_requantize(first.epilogue.format)
        if isinstance(x, QuantizedArray) and requantize is None:
            return None
        term = _forward_term(x, first.weights)
        up = _product([term], perm, first.epilogue, by_token=True, requantize=requantize)
        hidden = jnp.zeros((0, up.gemm.width), dtype)  # Stands in for the kernel's own.
        down = _forward_term(hidden, second.weights, as_fp8=requantize is not None)
        product = _product([down], perm, _narrowed(second.epilogue, dtype))
        if not self.kernels.can_chain(up, product):
            return None
        results, outputs = self.kernels.chain(up, product)
        return self.combine(outputs, perm), results

    def gather_dgrad(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        terms = self._backward_terms([dy], [weight], dtype)
        masked = _zero_in_padding(epilogue, perm)
        return self.kernels.multiply(_product(terms, perm, masked, by_token=True, transposed=True))

    def dgrad_combine(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        perm: Permutation,
        dtype: np.dtype,
    ) -> jax.Array:
        terms = self._backward_terms(rows, weights, dtype)
        total = Epilogue(lambda products, *_: products[0].astype(dtype))
        outputs = self.kernels.multiply(_product(terms, perm, total, transposed=True))
        return self.combine(outputs, perm)

    def wgrad(
        self,
        cotangent: WgradOperand,
        activation: WgradOperand,
        perm: Permutation,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        perm, moved = realigned(perm, BLOCK)
        schedule = _schedule(perm)

        def arrange(factor: WgradOperand) -> tuple[Matrix, jax.Array | None]:
            if factor.format is not None:
                rows = operands.factor_rows(factor, perm, dtype, moved)
                return operands.quantize_across(rows, factor.format, schedule), None
            if factor.by_token:
                return Matrix(dequantize(factor.values, dtype)), perm.tokens
            return Matrix(operands.factor_rows(factor, perm, dtype, moved)), None

        (left, left_tokens), (right, right_tokens) = arrange(cotangent), arrange(activation)
        factors = Factors(schedule, left, right, (left_tokens, right_tokens))
        return self.kernels.weight_gradient(factors, out_dtype)

    def bias_gradient(
        self, cotangent: WgradOperand, row_weights: jax.Array, perm: Permutation
    ) -> jax.Array:
        rows = operands.factor_rows(cotangent, perm, jnp.float32, None) * row_weights[:, None]
        rows = jnp.where((perm.experts < perm.num_experts)[:, None], rows, 0)
        sums = rows.reshape(-1, perm.tile_m, rows.shape[1]).sum(axis=1)
        # A scatter would add atomically, in an order that changes from run to run.
        is_own = _schedule(perm).tile_experts == jnp.arange(perm.num_experts)[:, None]
        return jnp.where(is_own[..., None], sums, 0).sum(axis=1)

    def combine(self, outputs: jax.Array, perm: Permutation) -> jax.Array:
        """Each token's float32 sum of its rows."""
        return take_or_zero(outputs, perm.rows).sum(axis=1, dtype=jnp.float32)

    def _backward_terms(
        self, rows: Sequence[MaybeQuantized], weights: Sequence[Operand], dtype: np.dtype
    ) -> list[Term]:
        pairs = list(zip(rows, weights, strict=True))
        if operands.multiply_as_fp8(rows, weights, turned=True):
            return [Term(operands.as_matrix(x), [operands.as_matrix(w)]) for x, w in pairs]
        return [
            Term(Matrix(dequantize(x, dtype)), [Matrix(dequantize(w, dtype))]) for x, w in pairs
        ]


def make_kernels(architecture: Literal["hopper", "tpu"], context: BackendContext) -> Kernels:
    """Returns one architecture's kernels for the context's device, or for its interpreter."""
    num_cores = _INTERPRETED_CORES if context.interpreter else context.device.num_cores
    return Kernels(architecture, Target(context.device.device_kind, num_cores), context.interpreter)


def decoding_tile_m(spec: ExpertsSpec, heights: tuple[int, ...]) -> int | None:
    """A height that holds all tokens, so that each active expert has one tile and is read once."""
    return next((rows for rows in heights if spec.num_tokens <= rows), None)


def _is_fp8_wgrad(formats: Sequence[Format | None]) -> bool:
    return all(format and operands.is_fp8_factor(transposed(format)) for format in formats)


def _forward_term(x: MaybeQuantized, weights: Sequence[Operand], *, as_fp8: bool = False) -> Term:
    left = operands.as_matrix(x)
    if format_of(weights[0]) is None:
        return Term(left, [Matrix(dequantize(w, left.values.dtype)) for w in weights])
    is_widened = left.scales is None and not as_fp8
    return Term(left, [operands.as_matrix(w, keep_exponents=is_widened) for w in weights])


def _schedule(perm: Permutation) -> Schedule:
    return make_schedule(perm.sizes, perm.num_rows, perm.tile_m)


def _product(
    terms: list[Term],
    perm: Permutation,
    epilogue: Epilogue,
    *,
    by_token: bool = False,
    **options: Any,
) -> Product:
    if by_token:
        terms = [
            Term(dataclasses.replace(x, scales=take(x.scales, perm.tokens)), weights)
            for x, weights in terms
        ]
    return make_product(
        terms,
        _schedule(perm),
        tile_rows=perm.tile_m,
        epilogue=epilogue.function,
        per_row=epilogue.per_row,
        per_expert=epilogue.per_expert,
        tokens=perm.tokens if by_token else None,
        **options,
    )


def _narrowed(epilogue: Epilogue, dtype: np.dtype) -> Epilogue:
    return dataclasses.replace(epilogue, function=lambda *a: epilogue.function(*a).astype(dtype))


def _zero_in_padding(epilogue: Epilogue, perm: Permutation) -> Epilogue:
    """A weight gradient sums whole tiles of these results."""

    def function(products: list[jax.Array], per_row: Any, per_expert: Any) -> Any:
        is_row, others = per_row

        def mask(x: Any) -> Any:
            return jnp.where(is_row > 0, x, 0) if isinstance(x, jax.Array) else x

        return jax.tree.map(mask, epilogue.function(products, others, per_expert))

    is_row = perm.experts < perm.num_experts
    return dataclasses.replace(epilogue, function=function, per_row=(is_row, epilogue.per_row))
