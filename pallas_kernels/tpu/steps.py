"""One grid step of a GEMM, inside the kernel: load the lhs, compute the tile, and store it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas_kernels import codes
from jmoe.pallas_kernels.base import (
    Arrays,
    Matrix,
    Output,
    OutputArrays,
    Ref,
    Requantize,
    Store,
    SumRows,
)
from jmoe.pallas_kernels.tpu import dots, gather
from jmoe.pallas_kernels.tpu.call import M_AXIS, N_AXIS
from jmoe.pallas_kernels.tpu.chips import Chip
from jmoe.pallas_kernels.tpu.tiling import Inputs, Tiling


def load_lhs(tiling: Tiling, inputs: Inputs[Ref], scratch: Sequence[Ref]) -> list[Matrix[Array]]:
    """Returns each term's lhs `[tile_m, K]`. `scratch` is the gather's, if there is one."""
    loaded = []
    for (lhs, scales, _), term in zip(inputs.terms, tiling.operands.terms, strict=True):
        assert lhs is not None, "the second GEMM of a fused MLP has no lhs to load"
        values = gather.fetch(M_AXIS, lhs, *scratch) if isinstance(lhs, gather.Slabs) else lhs[...]
        loaded.append(Matrix(values, None if scales is None else scales[...].T, term.lhs.block))
    return loaded


def compute(tiling: Tiling, lhs: list[Matrix[Array]], inputs: Inputs[Ref], chip: Chip) -> Arrays:
    """Multiplies each term's `lhs` by its weights, and applies the epilogue to the sums.

    Returns:
      A tile `[tile_m, tile_n]` for each of the GEMM's outputs.
    """
    gemm = tiling.gemm
    by_term = [
        dots.matmuls(
            rows,
            jax.tree.map(lambda ref: ref[...], term.weights),
            chip,
            transposed=gemm.transposed,
            split_k=not isinstance(term.lhs, gather.Slabs),
        )
        for rows, term in zip(lhs, inputs.terms, strict=True)
    ]
    accumulators = [sum(parts[1:], parts[0]) for parts in zip(*by_term, strict=True)]
    per_row = [
        ref[...].T if array.ndim == 1 else ref[...].astype(jnp.float32)
        for ref, array in zip(inputs.per_row, tiling.operands.per_row, strict=True)
    ]
    per_expert = [ref[...] for ref in inputs.per_expert]
    shape = accumulators[0].shape
    return gemm.epilogue(
        accumulators,
        [jnp.broadcast_to(x, shape) for x in per_row],
        [jnp.broadcast_to(x, shape) for x in per_expert],
    )


def store(tiling: Tiling, output: Output, tile: Array, refs: OutputArrays[Ref]) -> None:
    """Writes the tile of one output to the windows that `Tiling.output` describes."""
    if isinstance(output, Store):
        refs["matrix"][...] = tile
        return
    if tiling.gemm.n % tiling.tile_n:
        # The last tile's columns past N hold garbage, which must not reach a sum or a scale.
        within = lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        column = within + pl.program_id(N_AXIS) * tiling.tile_n
        tile = jnp.where(column < tiling.gemm.n, tile.astype(jnp.float32), 0)
    if isinstance(output, SumRows):
        refs["vectors"][...] = jnp.sum(tile, axis=1, keepdims=True).T
        return
    assert isinstance(output, Requantize)
    values, scales = requantize(tile, output)
    refs["matrix"][...], refs["vectors"][...] = values, scales.T


def requantize(tile: Array, output: Requantize) -> tuple[Array, Array]:
    """Quantizes a tile, and returns its e4m3 codes and its float32 scales `[tile_m, blocks]`."""
    size = output.block or tile.shape[1]
    blocks = [tile[:, i : i + size].astype(jnp.float32) for i in range(0, tile.shape[1], size)]
    scales = [codes.scale_for(jnp.abs(x).max(axis=1, keepdims=True), output) for x in blocks]
    ratios = jnp.concatenate([x * (1 / s) for x, s in zip(blocks, scales, strict=True)], axis=1)
    return codes.as_e4m3(ratios), jnp.concatenate(scales, axis=1)
