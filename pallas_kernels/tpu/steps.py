"""What happens to one tile in VMEM: its products, its epilogue and its stores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jmoe.pallas_kernels import codes
from jmoe.pallas_kernels.base import Arrays, Matrix, Output, Requantize, Store, SumRows
from jmoe.pallas_kernels.tpu import dots, gather
from jmoe.pallas_kernels.tpu.blocks import Inputs, Tiling
from jmoe.pallas_kernels.tpu.chips import Chip


def load_rows(x: Any, scratch: Any) -> Matrix:
    """A left operand's tile, from its references."""
    is_gathered = isinstance(x.values, gather.Slabs)
    values = gather.fetch(1, x.values, *scratch) if is_gathered else x.values[...]
    return Matrix(values, None if x.scales is None else x.scales[...].T, x.block)


def compute(tiling: Tiling, rows: list[Matrix], inputs: Inputs, chip: Chip) -> Arrays:
    """The epilogue's tiles, from each term's left operand."""
    gemm = tiling.gemm
    terms = [
        dots.products(
            x,
            jax.tree.map(lambda ref: ref[...], weights),
            chip,
            transposed=gemm.transposed,
            whole=left is not None and isinstance(left.values, gather.Slabs),
        )
        for x, (left, weights) in zip(rows, inputs.terms, strict=True)
    ]
    products = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
    per_row = [
        ref[...].T if array.ndim == 1 else ref[...].astype(jnp.float32)
        for ref, array in zip(inputs.per_row, tiling.operands.per_row, strict=True)
    ]
    per_row, per_expert = (
        [jnp.broadcast_to(x, products[0].shape) for x in arrays]
        for arrays in (per_row, [ref[...] for ref in inputs.per_expert])
    )
    return gemm.epilogue(products, per_row, per_expert)


def store(tiling: Tiling, output: Output, tile: jax.Array, matrix: Any, vectors: Any) -> None:
    """Writes one of them through the references of `Tiling.output`."""
    if isinstance(output, Store):
        matrix[...] = tile
        return
    if tiling.gemm.width % tiling.columns:  # The last tile's columns past N hold anything.
        column = lax.broadcasted_iota(jnp.int32, tile.shape, 1) + pl.program_id(0) * tiling.columns
        tile = jnp.where(column < tiling.gemm.width, tile.astype(jnp.float32), 0)
    if isinstance(output, SumRows):
        vectors[...] = jnp.sum(tile, axis=1, keepdims=True).T
        return
    quantized: Any = requantize(tile, output)
    matrix[...], vectors[...] = quantized.values, quantized.scales.T


def requantize(tile: jax.Array, output: Requantize) -> Matrix:
    """A tile as e4m3 codes."""
    size = output.block or tile.shape[1]
    blocks = [tile[:, i : i + size].astype(jnp.float32) for i in range(0, tile.shape[1], size)]
    scales = [codes.scale_for(jnp.abs(x).max(axis=1, keepdims=True), output) for x in blocks]
    ratios = jnp.concatenate([x * (1 / s) for x, s in zip(blocks, scales, strict=True)], axis=1)
    return Matrix(codes.as_e4m3(ratios), jnp.concatenate(scales, axis=1), (1, output.block))
