"""The grouped GEMM on TPU.

A grid step multiplies one row tile by one column tile of its expert, over all of K, so there is no
accumulator to carry. Row tiles are the inner axis: an expert's weights stay in VMEM for all of its
tiles, and the grid ends at the last occupied one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.gemm import BLOCK, Gemm, Matrix, Operands

_VMEM_LIMIT = 56 * 2**20  # The smallest generations, v5p and tpu7x, have 64 MiB.
_VMEM_FOR_TILES = 40 * 2**20  # The rest is left for the compiler's temporaries.
_WIDEST = 1024


def kernel(gemm: Gemm, operands: Operands, interpret: Any) -> Sequence[jax.Array]:
    """Implements `gemm.Kernel`."""
    x, weights = operands.x, operands.weights
    _, width, depth = weights[0].values.shape
    rows, columns = gemm.tile_rows, _tile_columns(gemm, operands)

    def by_row(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((rows, size), lambda n, m, experts: (m, 0))

    def by_column(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, size, columns), lambda n, m, experts: (experts[m], 0, n))

    scaled = x.scales is not None
    weight_spec = pl.BlockSpec((None, columns, depth), lambda n, m, experts: (experts[m], n, 0))
    in_specs = (
        (by_row(depth), by_row(depth // BLOCK) if scaled else None),
        [(weight_spec, by_column(depth // BLOCK) if scaled else None)] * len(weights),
        [by_row(1)] * len(operands.per_row),
        [by_column(1)] * len(operands.per_expert),
    )
    out_spec = pl.BlockSpec((rows, columns), lambda n, m, experts: (m, n))
    return pl.pallas_call(
        functools.partial(_step, gemm),
        out_shape=[list(gemm.outputs)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(width // columns, jnp.maximum(operands.num_tiles[0], 1)),
            in_specs=in_specs,
            out_specs=[[out_spec] * len(gemm.outputs)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_LIMIT
        ),
        interpret=interpret or False,
        name="jmoe_grouped_gemm",
    )(
        operands.tile_experts,
        tuple(x),
        [(w.values, _scales_by_column(w)) for w in weights],
        [values[:, None] for values in operands.per_row],
        [values[:, None] for values in operands.per_expert],
    )[0]


def _scales_by_column(weight: Matrix) -> jax.Array | None:
    """`[E, K / 128, N]`, so that a block's scales are one row that broadcasts over a product."""
    return None if weight.scales is None else jnp.repeat(weight.scales.mT, BLOCK, axis=2)


def _tile_columns(gemm: Gemm, operands: Operands) -> int:
    """The widest tile that divides N and whose double buffers fit."""
    _, width, depth = operands.weights[0].values.shape
    row_bytes = depth * operands.x.values.dtype.itemsize
    results = len(operands.weights) + len(gemm.outputs)
    column_bytes = len(operands.weights) * row_bytes + results * gemm.tile_rows * 4
    room = _VMEM_FOR_TILES // 2 - gemm.tile_rows * row_bytes
    sizes = range(BLOCK, min(room // column_bytes, _WIDEST) + 1, BLOCK)
    return max((size for size in sizes if width % size == 0), default=BLOCK)


def _step(
    gemm: Gemm, _: Any, x: Any, weights: Any, per_row: Any, per_expert: Any, outputs: Any
) -> None:
    products = [_product(*x, *weight) for weight in weights]
    rows, experts = (
        [jnp.broadcast_to(ref[...], products[0].shape) for ref in refs]
        for refs in (per_row, per_expert)
    )
    for ref, tile in zip(outputs, gemm.epilogue(products, rows, experts), strict=True):
        ref[...] = tile


def _product(x: Any, x_scales: Any, w: Any, w_scales: Any) -> jax.Array:
    if x_scales is None:
        return _dot(x[...], w[...])
    total = jnp.zeros((x.shape[0], w.shape[0]), jnp.float32)
    for i in range(x.shape[1] // BLOCK):
        # bfloat16 holds every FP8 code exactly, and all generations multiply it natively.
        left, right = (ref[:, pl.ds(i * BLOCK, BLOCK)].astype(jnp.bfloat16) for ref in (x, w))
        total += _dot(left, right) * x_scales[:, i : i + 1] * w_scales[i : i + 1, :]
    return total


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.dot_general(
        x,
        w,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
