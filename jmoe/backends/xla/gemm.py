"""The grouped products in plain XLA, for any device.

Each is a loop over the occupied row tiles, so its cost follows the rows that were routed and the
experts that were hit. Quantized operands are widened one tile at a time, and an expert with one or
two rows is read in place.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped.base import Epilogue, GroupedGemm, Stage, WgradOperand
from jmoe.backends.grouped.permute import Permutation, take
from jmoe.backends.xla import gemv as one_row
from jmoe.backends.xla.tile_loop import (
    Tile,
    bits,
    for_each_tile,
    for_each_tile_in_order,
    tile_heights,
)
from jmoe.pallas_kernels.api import RowSum
from jmoe.quant.array import QuantizedArray
from jmoe.quant.blocks import largest_magnitude
from jmoe.quant.operands import MaybeQuantized, Operand, dequantize, format_of
from jmoe.quant.rounding import round_trip
from jmoe.quant.scales import SCALE_KINDS
from jmoe.utils.meshes import zeros_beside


@dataclasses.dataclass(frozen=True)
class XlaGemm(GroupedGemm):
    """Implements `GroupedGemm`."""

    reads_views: ClassVar[bool] = False

    def unsupported_reason(self, spec: ExpertsSpec) -> str | None:
        return None

    def tile_m(self, spec: ExpertsSpec) -> int:
        return 1

    def gather_gemm(
        self,
        x: MaybeQuantized,
        weights: Sequence[Operand],
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        return gather_gemm(x, weights, perm, epilogue, exact_dtype(x, weights), weight_axis=1)

    def gemm_combine(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> jax.Array:
        return gemm_combine([rows], [weight], perm, epilogue, dtype, weight_axis=1)

    def fused_mlp(
        self, x: MaybeQuantized, first: Stage, second: Stage, perm: Permutation, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        format = first.epilogue.format
        if isinstance(x, QuantizedArray) and format is None:
            return None

        def compute(tile: Tile) -> Any:
            rows = take(x, tile.tokens)
            products = [_product(rows, w, tile, exact, 1) for w in first.weights]
            (hidden, *others), tree = jax.tree.flatten(_finish(first.epilogue, products, tile))
            hidden = round_trip(hidden[:, None], format, dtype)[:, 0] if format else hidden
            product = _product(hidden, second.weights[0], tile, dtype, 1)
            return _finish(second.epilogue, [product], tile), jax.tree.unflatten(
                tree, [None, *others]
            )

        def store(tile: Tile, results: Any, outputs: Any) -> Any:
            return _add_rows(tile, results[0], outputs[0]), _set_rows(tile, results[1], outputs[1])

        exact = exact_dtype(x, first.weights)
        y, kept = _row_types(compute, perm)
        total = zeros_beside(perm.sizes, (perm.num_tokens, y.shape[1]), jnp.float32)
        heights = _heights(perm, [*first.weights, *second.weights], 1)
        total, outputs = for_each_tile(perm, heights, compute, store, (total, _blank(kept, perm)))
        return total, _typed(outputs, kept)

    def gather_dgrad(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        return gather_gemm(dy, [weight], perm, epilogue, dtype, weight_axis=0)

    def dgrad_combine(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        perm: Permutation,
        dtype: np.dtype,
    ) -> jax.Array:
        total = Epilogue(lambda products, *_: sum(products))
        return gemm_combine(rows, weights, perm, total, dtype, weight_axis=0)

    def wgrad(
        self,
        cotangent: WgradOperand,
        activation: WgradOperand,
        perm: Permutation,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        factors = cotangent, activation
        shape = tuple(factor.values.shape[1] for factor in factors)
        block_rows = [factor.format.block[0] or 1 for factor in factors if factor.format]
        heights = tile_heights(perm, math.prod(shape), multiple=math.lcm(*block_rows))
        maxima = [_expert_maxima(factor, perm, heights) for factor in factors]

        def compute(tile: Tile) -> jax.Array:
            left, right = (
                _rounded_rows(factor, tile, tile.of_expert(amax), dtype)
                for factor, amax in zip(factors, maxima, strict=True)
            )
            return _dot(left, right, 0, 0)

        def store(tile: Tile, product: jax.Array, carry: Any) -> Any:
            gradients, total = carry
            total = jnp.where(tile.is_first, 0, total) + product
            update = bits(total.astype(out_dtype))
            return lax.dynamic_update_index_in_dim(gradients, update, tile.expert, 0), total

        gradients = bits(zeros_beside(perm.sizes, (perm.num_experts, *shape), out_dtype))
        total = zeros_beside(perm.sizes, shape, jnp.float32)
        gradients, _ = for_each_tile_in_order(perm, heights, compute, store, (gradients, total))
        return gradients.view(out_dtype)

    def bias_gradient(
        self, cotangent: WgradOperand, row_weights: jax.Array, perm: Permutation
    ) -> jax.Array:
        column, dtype = WgradOperand(row_weights[:, None], False, None), jnp.dtype(jnp.float32)
        return self.wgrad(cotangent, column, perm, dtype, dtype)[..., 0]


def exact_dtype(x: MaybeQuantized, weights: Sequence[Operand]) -> DTypeLike:
    """The narrowest dtype that holds the operands of the first product without rounding them.

    With quantized activations, its result is quantized again. There an error of one bfloat16 step
    flips enough codes to move the output by 2% from what FP8 tensor cores give.
    """
    if not isinstance(x, QuantizedArray):
        return x.dtype
    formats = [format_of(operand) for operand in (x, *weights)]
    exact = all(format and SCALE_KINDS[format.scale].power_of_two for format in formats)
    return jnp.bfloat16 if exact else jnp.float32


def _dot(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
    return lax.dot_general(
        a,
        b,
        (((a_axis,), (b_axis,)), ((), ())),
        precision=lax.Precision.HIGHEST if a.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def apply_epilogue(
    function: Callable[..., Any], products: list[jax.Array], per_row: Any, per_expert: Any
) -> Any:
    """Calls an epilogue's function on some rows. An array has a row for each, or one for all."""
    tiles = jax.tree.map(
        lambda x: x.reshape(len(x), -1).astype(jnp.float32), (products, per_row, per_expert)
    )
    return jax.tree.map(
        lambda x: x.tile.sum(axis=1) if isinstance(x, RowSum) else x, function(*tiles)
    )


def _finish(epilogue: Epilogue, products: list[jax.Array], tile: Tile) -> Any:
    per_row = take(epilogue.per_row, tile.rows)
    per_expert = jax.tree.map(lambda x: x[None], tile.of_expert(epilogue.per_expert))
    return apply_epilogue(epilogue.function, products, per_row, per_expert)


def _product(
    rows: MaybeQuantized, weights: Operand, tile: Tile, dtype: DTypeLike, weight_axis: int
) -> jax.Array:
    left, right = dequantize(rows, dtype), tile.of_expert(weights)
    if len(left) == 1 and weight_axis == 1 and one_row.accepts(weights):
        return one_row.multiply(left, right if format_of(right) else dequantize(right, dtype))
    return _dot(left, dequantize(right, dtype), 1, weight_axis)


def _heights(perm: Permutation, weights: Sequence[Operand], weight_axis: int) -> tuple[int, ...]:
    single_rows = weight_axis == 1 and all(map(one_row.accepts, weights))
    return tile_heights(perm, math.prod(weights[0].shape[1:]), single_rows=single_rows)


def _row_types(compute: Callable[[Tile], Any], perm: Permutation) -> Any:
    index = perm.assignments[:1]
    return jax.eval_shape(
        lambda: compute(Tile(index[0], index[0] == 0, index, index, index[:, None] == 0))
    )


def _blank(types: Any, perm: Permutation) -> Any:
    """Room for all rows of such results, as bits."""
    return jax.tree.map(
        lambda row: bits(zeros_beside(perm.sizes, (perm.num_rows, *row.shape[1:]), row.dtype)),
        types,
    )


def _typed(outputs: Any, types: Any) -> Any:
    return jax.tree.map(lambda output, row: output.view(row.dtype), outputs, types)


def _set_rows(tile: Tile, results: Any, outputs: Any) -> Any:
    return jax.tree.map(
        lambda output, new: output.at[tile.rows].set(bits(new), mode="drop"), outputs, results
    )


def _add_rows(tile: Tile, result: jax.Array, total: jax.Array) -> jax.Array:
    return total.at[tile.tokens].add(result, mode="drop")


def gather_gemm(
    x: MaybeQuantized,
    weights: Sequence[Operand],
    perm: Permutation,
    epilogue: Epilogue,
    dtype: DTypeLike,
    weight_axis: int,
) -> Any:
    """Each row's epilogue of its token's products, which contract a matrix's `weight_axis`."""

    def compute(tile: Tile) -> Any:
        rows = take(x, tile.tokens)
        products = [_product(rows, w, tile, dtype, weight_axis) for w in weights]
        return _finish(epilogue, products, tile)

    types, heights = _row_types(compute, perm), _heights(perm, weights, weight_axis)
    return _typed(for_each_tile(perm, heights, compute, _set_rows, _blank(types, perm)), types)


def gemm_combine(
    rows: Sequence[MaybeQuantized],
    weights: Sequence[Operand],
    perm: Permutation,
    epilogue: Epilogue,
    dtype: DTypeLike,
    weight_axis: int,
) -> jax.Array:
    """Each token's sum of the epilogues of its rows' products, with `weight_axis` as above."""

    def compute(tile: Tile) -> jax.Array:
        products = [
            _product(take(x, tile.rows), w, tile, dtype, weight_axis)
            for x, w in zip(rows, weights, strict=True)
        ]
        return _finish(epilogue, products, tile)

    width = weights[0].shape[2 - weight_axis]
    total = zeros_beside(perm.sizes, (perm.num_tokens, width), jnp.float32)
    return for_each_tile(perm, _heights(perm, weights, weight_axis), compute, _add_rows, total)


def _rows(factor: WgradOperand, tile: Tile) -> jax.Array:
    """A tile of a factor in float32, with zeros past the expert's last row."""
    values = take(factor.values, tile.tokens if factor.by_token else tile.rows)
    return jnp.where(tile.valid, dequantize(values, jnp.float32), 0)


def _rounded_rows(
    factor: WgradOperand, tile: Tile, amax: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    rows = _rows(factor, tile)
    return round_trip(rows, factor.format, dtype, amax) if factor.format else rows.astype(dtype)


def _expert_maxima(
    factor: WgradOperand, perm: Permutation, heights: tuple[int, ...]
) -> jax.Array | None:
    """The largest magnitudes `[E, 1, N or 1]` of blocks that span all of an expert's tiles."""
    if factor.format is None or factor.format.block[0] is not None:
        return None

    def compute(tile: Tile) -> jax.Array:
        return largest_magnitude(_rows(factor, tile), 0)

    def store(tile: Tile, amax: jax.Array, maxima: jax.Array) -> jax.Array:
        return maxima.at[tile.expert].set(jnp.maximum(maxima[tile.expert], amax))

    maxima = zeros_beside(perm.sizes, (perm.num_experts, factor.values.shape[1]), jnp.float32)
    maxima = for_each_tile_in_order(perm, heights, compute, store, maxima)
    if factor.format.block[1] is None:
        maxima = largest_magnitude(maxima, 1)[:, None]
    return maxima[:, None]
