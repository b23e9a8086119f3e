"""The grouped products as Pallas kernels, for any architecture. XLA sums each token's rows."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.grouped.base import Epilogue, Factor, Problem, Stage
from jmoe.backends.grouped.permute import Layout, realigned, take, take_or_zero
from jmoe.backends.pallas import operands
from jmoe.backends.xla.gemm import Xla
from jmoe.pallas_kernels.api import Kernels, Product, make_product, make_schedule
from jmoe.pallas_kernels.base import BLOCK, Factors, Matrix, Schedule, Term
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import transposed
from jmoe.quant.operands import MaybeQuantized, Operand, format_of, widen


@dataclasses.dataclass(frozen=True)
class Pallas(abc.ABC):
    """Implements `Backend` around one architecture's kernels.

    A product of the backward pass whose operands are no FP8 factors is widened by XLA first. If the
    kernels lack its dtype too, it runs on `xla`.
    """

    kernels: Kernels
    reads_views: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def dtypes(self) -> tuple[str, ...]:
        """The floats that the kernels multiply."""

    @abc.abstractmethod
    def hardware_refusal(self, problem: Problem) -> str | None:
        """Why the device, or this jax, cannot run the kernels."""

    @abc.abstractmethod
    def alignment(self, problem: Problem) -> int:
        """The height of the row tiles."""

    def refusal(self, problem: Problem) -> str | None:
        if reason := self.hardware_refusal(problem):
            return reason
        if problem.partitioned:
            return "the compiler cannot split a kernel over the mesh (pass parallel=)"
        if problem.activation == "custom":
            return "its kernel cannot fuse a custom activation"
        if len(problem.weight_formats) > 1:
            return "it needs all of an expert's matrices in one format"
        (weights,), activations = problem.weight_formats, problem.activation_format
        if activations is not None:
            if operands.is_fp8_factor(activations) and operands.is_fp8_factor(weights):
                return None
            return (
                "it multiplies quantized activations only as FP8 by FP8, with a scale for each "
                f"128 along K or for all of it, not '{activations}' by '{weights or 'floats'}'"
            )
        if weights is not None and not operands.can_widen(weights):
            return f"it widens FP8, MXFP8 and MXFP4 weights, not '{weights}'"
        if problem.dtype.name not in self.dtypes:
            return f"it multiplies {' or '.join(self.dtypes)}, not {problem.dtype.name}"
        return None

    def to_rows(
        self, x: MaybeQuantized, weights: Sequence[Operand], layout: Layout, epilogue: Epilogue
    ) -> Any:
        requantize, term = operands.as_requantize(epilogue.format), _forward_term(x, weights)
        # A tile must span a scale's block. It may be narrower than a row, and narrower than 128
        # where two weights have a scale for each column.
        is_narrow = len(weights) > 1 and term.weights[0].block[0] == 1
        requantize = requantize if requantize and requantize.block and not is_narrow else None
        result = self.kernels.multiply(
            _product([term], layout, epilogue, by_token=True, requantize=requantize)
        )
        return jax.tree.map(operands.as_stored, result, is_leaf=lambda x: isinstance(x, Matrix))

    def to_tokens(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        layout: Layout,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        product = _product([_forward_term(rows, [weight])], layout, _narrowed(epilogue, dtype))
        return self.combine(self.kernels.multiply(product), layout)

    def through(
        self, x: MaybeQuantized, first: Stage, second: Stage, layout: Layout, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        requantize = operands.as_requantize(first.epilogue.format)
        if isinstance(x, QuantizedArray) and requantize is None:
            return None
        term = _forward_term(x, first.weights)
        up = _product([term], layout, first.epilogue, by_token=True, requantize=requantize)
        hidden = jnp.zeros((0, up.gemm.width), dtype)  # Stands in for the kernel's own.
        down = _forward_term(hidden, second.weights, as_fp8=requantize is not None)
        product = _product([down], layout, _narrowed(second.epilogue, dtype))
        if not self.kernels.can_chain(up, product):
            return None
        results, outputs = self.kernels.chain(up, product)
        return self.combine(outputs, layout), results

    def rows_gradient(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        layout: Layout,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        if (terms := self._backward_terms([dy], [weight], dtype)) is None:
            return Xla().rows_gradient(dy, weight, layout, epilogue, dtype)
        masked = _zero_in_padding(epilogue, layout)
        return self.kernels.multiply(
            _product(terms, layout, masked, by_token=True, transposed=True)
        )

    def tokens_gradient(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        layout: Layout,
        dtype: np.dtype,
    ) -> jax.Array:
        if (terms := self._backward_terms(rows, weights, dtype)) is None:
            return Xla().tokens_gradient(rows, weights, layout, dtype)
        total = Epilogue(lambda products, *_: products[0].astype(dtype))
        outputs = self.kernels.multiply(_product(terms, layout, total, transposed=True))
        return self.combine(outputs, layout)

    def weights_gradient(
        self,
        cotangent: Factor,
        activation: Factor,
        layout: Layout,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        formats = cotangent.format, activation.format
        as_fp8 = all(format and operands.is_fp8_factor(transposed(format)) for format in formats)
        if not as_fp8 and (any(formats) or dtype.name not in self.dtypes):
            return Xla().weights_gradient(cotangent, activation, layout, dtype, out_dtype)
        layout, moved = realigned(layout, BLOCK)
        schedule = _schedule(layout)

        def arrange(factor: Factor) -> tuple[Matrix, jax.Array | None]:
            if factor.format is not None:
                rows = operands.factor_rows(factor, layout, dtype, moved)
                return operands.quantize_across(rows, factor.format, schedule), None
            if factor.by_token:
                return Matrix(widen(factor.values, dtype)), layout.tokens
            return Matrix(operands.factor_rows(factor, layout, dtype, moved)), None

        (left, left_tokens), (right, right_tokens) = arrange(cotangent), arrange(activation)
        factors = Factors(schedule, left, right, (left_tokens, right_tokens))
        return self.kernels.weight_gradient(factors, out_dtype)

    def bias_gradient(self, cotangent: Factor, weights: jax.Array, layout: Layout) -> jax.Array:
        rows = operands.factor_rows(cotangent, layout, jnp.float32, None) * weights[:, None]
        rows = jnp.where((layout.experts < layout.num_experts)[:, None], rows, 0)
        sums = rows.reshape(-1, layout.alignment, rows.shape[1]).sum(axis=1)
        # A scatter would add atomically, in an order that changes from run to run.
        is_own = _schedule(layout).tile_experts == jnp.arange(layout.num_experts)[:, None]
        return jnp.where(is_own[..., None], sums, 0).sum(axis=1)

    def combine(self, outputs: jax.Array, layout: Layout) -> jax.Array:
        """Each token's float32 sum of its rows."""
        return take_or_zero(outputs, layout.rows).sum(axis=1, dtype=jnp.float32)

    def _backward_terms(
        self, rows: Sequence[MaybeQuantized], weights: Sequence[Operand], dtype: np.dtype
    ) -> list[Term] | None:
        pairs = list(zip(rows, weights, strict=True))
        if operands.multiply_as_fp8(rows, weights, turned=True):
            return [Term(operands.as_matrix(x), [operands.as_matrix(w)]) for x, w in pairs]
        if dtype.name not in self.dtypes:
            return None
        return [Term(Matrix(widen(x, dtype)), [Matrix(widen(w, dtype))]) for x, w in pairs]


def _forward_term(x: MaybeQuantized, weights: Sequence[Operand], *, as_fp8: bool = False) -> Term:
    left = operands.as_matrix(x)
    if format_of(weights[0]) is None:
        return Term(left, [Matrix(widen(w, left.values.dtype)) for w in weights])
    is_widened = left.scales is None and not as_fp8
    return Term(left, [operands.as_matrix(w, keep_exponents=is_widened) for w in weights])


def _schedule(layout: Layout) -> Schedule:
    return make_schedule(layout.sizes, layout.num_rows, layout.alignment)


def _product(
    terms: list[Term], layout: Layout, epilogue: Epilogue, *, by_token: bool = False, **options: Any
) -> Product:
    if by_token:
        terms = [
            Term(dataclasses.replace(x, scales=take(x.scales, layout.tokens)), weights)
            for x, weights in terms
        ]
    return make_product(
        terms,
        _schedule(layout),
        tile_rows=layout.alignment,
        epilogue=epilogue.function,
        per_row=epilogue.per_row,
        per_expert=epilogue.per_expert,
        tokens=layout.tokens if by_token else None,
        **options,
    )


def _narrowed(epilogue: Epilogue, dtype: np.dtype) -> Epilogue:
    return dataclasses.replace(epilogue, function=lambda *a: epilogue.function(*a).astype(dtype))


def _zero_in_padding(epilogue: Epilogue, layout: Layout) -> Epilogue:
    """A weight gradient sums whole tiles of these results."""

    def function(products: list[jax.Array], per_row: Any, per_expert: Any) -> Any:
        is_row, others = per_row

        def mask(x: Any) -> Any:
            return jnp.where(is_row > 0, x, 0) if isinstance(x, jax.Array) else x

        return jax.tree.map(mask, epilogue.function(products, others, per_expert))

    is_row = layout.experts < layout.num_experts
    return dataclasses.replace(epilogue, function=function, per_row=(is_row, epilogue.per_row))
