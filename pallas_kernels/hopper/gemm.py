"""The grouped GEMM on Hopper.

A thread block owns one tile of 128 rows. One warpgroup feeds a multi-stage pipeline by TMA, and two
multiply 64 rows each by wgmma. Each step of 128 along K starts a fresh accumulator, which is scaled
and added to a float32 total in registers: the tensor cores' own FP8 accumulation is imprecise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.gemm import BLOCK, Gemm, Operands

_WARPGROUP_ROWS = 64
_COMPUTE_WARPGROUPS = 2
_SHARED_MEMORY = 226 * 2**10  # 227 KiB a block, less room for the barriers.
_MOST_STAGES = 6
_LOADER_REGISTERS = 40


def kernel(gemm: Gemm, operands: Operands, interpret: Any) -> Sequence[jax.Array]:
    """Implements `gemm.Kernel`, for tiles of 128 rows."""
    assert gemm.tile_rows == _COMPUTE_WARPGROUPS * _WARPGROUP_ROWS
    num_rows, width = gemm.outputs[0].shape
    columns = _tile_columns(operands)
    if (scales := operands.x.scales) is not None:
        # A step reads one K block's scales for consecutive rows.
        operands = operands._replace(x=operands.x._replace(scales=scales.T))
    leaves, tree = jax.tree.flatten(operands)

    def jmoe_grouped_gemm(*refs: Any) -> None:
        inputs, rest = jax.tree.unflatten(tree, refs[: len(leaves)]), refs[len(leaves) :]
        outputs, staging = rest[: len(gemm.outputs)], rest[len(gemm.outputs) :]
        # The condition is the same for all three warpgroups, so none waits for one that left.
        pl.when(lax.axis_index("row_tile") < inputs.num_tiles[0])(
            lambda: _multiply_tile(gemm, inputs, outputs, staging)
        )

    staging_shape = (_COMPUTE_WARPGROUPS, _WARPGROUP_ROWS, columns)
    return plgpu.kernel(
        jmoe_grouped_gemm,
        out_type=gemm.outputs,
        scratch_types=[
            plgpu.SMEM(staging_shape, out.dtype, transforms=_swizzled(out.dtype))
            for out in gemm.outputs
        ],
        grid=(num_rows // gemm.tile_rows, width // columns),
        grid_names=("row_tile", "column_tile"),
        num_threads=_COMPUTE_WARPGROUPS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(*leaves)


def _tile_columns(operands: Operands) -> int:
    """All weights together get 128 columns: accumulators and totals then fill 128 registers."""
    return BLOCK // len(operands.weights)


def _swizzled(dtype: Any) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)


def _num_stages(gemm: Gemm, inputs: Operands) -> int:
    staging = sum(gemm.tile_rows * _tile_columns(inputs) * o.dtype.itemsize for o in gemm.outputs)
    stage = (gemm.tile_rows + BLOCK) * BLOCK * inputs.x.values.dtype.itemsize
    return min((_SHARED_MEMORY - staging) // stage, _MOST_STAGES)


class _Place:
    """Where a compute warpgroup's 64 rows lie."""

    def __init__(self, gemm: Gemm, inputs: Operands) -> None:
        self.row_tile, self.column_tile = lax.axis_index("row_tile"), lax.axis_index("column_tile")
        self.warpgroup = lax.axis_index("warpgroup")
        self.expert = inputs.tile_experts[self.row_tile]
        self.shape = (_WARPGROUP_ROWS, _tile_columns(inputs))
        offset = self.warpgroup * _WARPGROUP_ROWS
        self.rows_in_tile = pl.ds(offset, _WARPGROUP_ROWS)
        self.rows = pl.ds(self.row_tile * gemm.tile_rows + offset, _WARPGROUP_ROWS)
        self.columns = pl.ds(self.column_tile * self.shape[1], self.shape[1])
        self.column_block = lax.div(self.column_tile, BLOCK // self.shape[1])

    def load(self, vector: Any, axis: int) -> jax.Array:
        """A vector in global memory, along one axis of the accumulator's layout.

        Bypassing shared memory leaves only TMA and wgmma to touch the pipeline's buffers, so no
        fence is needed before they are refilled.
        """
        return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)

    def broadcast(self, vector: jax.Array, axis: int) -> jax.Array:
        """A loaded vector, repeated across the accumulator."""
        return lax.broadcast_in_dim(vector, self.shape, (axis,))


def _multiply_tile(gemm: Gemm, inputs: Operands, outputs: Any, staging: Any) -> None:
    place = _Place(gemm, inputs)
    x, weights = inputs.x.values, [w.values.at[place.expert] for w in inputs.weights]

    def compute(run_pipeline: Callable[[Any], Any]) -> None:
        zeros = plgpu.layout_cast(jnp.zeros(place.shape, jnp.float32), plgpu.Layout.WGMMA)
        products = run_pipeline([zeros] * len(weights))
        per_row = [place.broadcast(place.load(v.at[place.rows], 0), 0) for v in inputs.per_row]
        per_expert = [
            place.broadcast(place.load(v.at[place.expert, place.columns], 1), 1)
            for v in inputs.per_expert
        ]
        _store(place, gemm.epilogue(products, per_row, per_expert), outputs, staging)

    def spec(rows: int, tile: jax.Array) -> Any:
        return plgpu.BlockSpec((rows, BLOCK), lambda k: (tile, k), transforms=_swizzled(x.dtype))

    plgpu.emit_pipeline_warp_specialized(
        functools.partial(_step, place, inputs),
        grid=(x.shape[1] // BLOCK,),
        in_specs=[spec(gemm.tile_rows, place.row_tile)]
        + [spec(place.shape[1], place.column_tile)] * len(weights),
        max_concurrent_steps=_num_stages(gemm, inputs),
        num_compute_wgs=_COMPUTE_WARPGROUPS,
        wg_axis="warpgroup",
        memory_registers=_LOADER_REGISTERS,
        compute_context=compute,
    )(x, *weights)


def _step(place: _Place, inputs: Any, index: tuple[jax.Array], x: Any, *rest: Any) -> Any:
    """Adds one K block's products to the totals."""
    (k,), (*weights, totals) = index, rest
    scales = None
    if inputs.x.scales is not None:
        # Asked for before the wgmma, which hides their latency.
        row_scales = place.load(inputs.x.scales.at[k, place.rows], 0)
        scales = [
            row_scales * w.scales[place.expert, place.column_block, k] for w in inputs.weights
        ]

    def multiply(*accumulators: Any) -> list[jax.Array]:
        for accumulator, w in zip(accumulators, weights, strict=True):
            plgpu.wgmma(accumulator, x.at[place.rows_in_tile], w.transpose((1, 0)))
        # Reading an accumulator waits for every wgmma. That must happen within the step, because
        # the pipeline hands these buffers back to TMA as soon as it returns.
        return [accumulator[...] for accumulator in accumulators]

    parts = pl.run_scoped(multiply, *[plgpu.ACC(place.shape, jnp.float32)] * len(weights))
    if scales is not None:
        parts = [part * place.broadcast(s, 0) for part, s in zip(parts, scales, strict=True)]
    return [total + part for total, part in zip(totals, parts, strict=True)]


def _store(place: _Place, tiles: list[jax.Array], outputs: Any, staging: Any) -> None:
    buffers = [buffer.at[place.warpgroup] for buffer in staging]
    for buffer, tile in zip(buffers, tiles, strict=True):
        buffer[...] = tile
    # TMA reads through the async proxy, which sees plain stores only after this fence.
    plgpu.commit_smem()
    for buffer, output in zip(buffers, outputs, strict=True):
        plgpu.copy_smem_to_gmem(buffer, output.at[place.rows, place.columns])
    plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.
