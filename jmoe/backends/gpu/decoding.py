"""Dense tiles, for decoding: each expert that has a token multiplies all of up to 64 tokens.

The tensor cores multiply whole tiles whatever they hold, and the time goes to reading the weights.
So the extra rows cost nothing, and no token is sorted or gathered. The down GEMM keeps the rows of
the tokens that chose each expert, and sums them over the experts itself.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped.base import Epilogue
from jmoe.backends.grouped.permute import Permutation, SortedRouting
from jmoe.pallas_kernels.api import Kernels, PyTree
from jmoe.pallas_kernels.base import Arrays
from jmoe.pallas_kernels.glue import DenseRows
from jmoe.routing.protocol import Routing

TILE_M = 64  # The most tokens of a dense tile, and its fewest rows.
_BAND = 64  # The experts that the kernel for dense tiles reads at once.


def is_dense(spec: ExpertsSpec) -> bool:
    """Returns whether a call runs on dense tiles.

    A token that names an expert twice has one row there, with the sum of its weights. That would be
    wrong for weights on the expert's input. An adapter's GEMMs need sorted rows.
    """
    adds_weights = "weigh_inputs" not in spec.features or spec.k == 1
    is_plain = not spec.training and "lora" not in spec.features
    return spec.num_tokens <= TILE_M and is_plain and adds_weights


def dense_rows(kernels: Kernels, spec: ExpertsSpec, routing: Routing, tile_m: int) -> SortedRouting:
    """Gives a dense tile of `tile_m` rows to each expert that `routing [T, k]` names."""
    (num_tokens, k), num_experts = routing.expert_ids.shape, spec.num_experts
    num_tiles = min(num_experts, num_tokens * k, spec.max_rows or num_experts)
    tables = _tables(routing, num_experts, tile_m)
    schedule, rows = kernels.dense_tiles(num_experts, num_tiles, tables)
    # The GEMMs need only the schedule and `rows`. XLA drops whatever else is not used.
    tokens, has_expert = jnp.arange(num_tiles * tile_m) % tile_m, rows.experts < num_experts
    is_occupied = jnp.arange(num_tiles) < schedule.first_tiles[0]
    is_earlier = is_occupied & (schedule.tile_experts < jnp.arange(num_experts)[:, None])
    starts = tile_m * is_earlier.sum(axis=1, dtype=jnp.int32)
    own_rows = starts[routing.expert_ids] + jnp.arange(num_tokens)[:, None]
    perm = Permutation(
        rows=jnp.where(routing.expert_ids >= 0, own_rows, len(tokens)),
        assignments=k * jnp.where(has_expert, tokens, num_tokens),
        experts=rows.experts,
        starts=starts,
        sizes=jnp.sum(rows.experts == jnp.arange(num_experts)[:, None], axis=1, dtype=jnp.int32),
        tile_m=tile_m,
        rows_per_expert=spec.rows_per_expert,
        schedule=schedule,
        is_dense=True,
    )
    return SortedRouting(perm, rows.weights)


def only_chosen(epilogue: Epilogue, perm: Permutation) -> Epilogue:
    """Makes an epilogue return zeros for the tokens that did not choose the tile's expert."""

    def function(tiles: Arrays, per_row: PyTree, per_expert: PyTree) -> Array:
        experts, own_per_row = per_row
        result = epilogue.function(tiles, own_per_row, per_expert)
        return jnp.where(experts < perm.num_experts, result, 0)

    return dataclasses.replace(
        epilogue, function=function, per_row=(perm.experts, epilogue.per_row)
    )


def _tables(routing: Routing, num_experts: int, tile_m: int) -> DenseRows[Array]:
    """Returns the rows that each expert's tile would have. With no reduction, it is one launch."""
    widths = (0, tile_m - len(routing.expert_ids)), (0, 0)
    ids = jnp.pad(routing.expert_ids, widths, constant_values=-1)
    weights = jnp.pad(routing.weights, widths)
    experts = jnp.arange(num_experts + -num_experts % _BAND, dtype=jnp.int32)[:, None]
    is_chosen, total = jnp.zeros((len(experts), tile_m), bool), jnp.float32(0)
    for j in range(ids.shape[1]):
        is_chosen |= ids[:, j] == experts
        total += jnp.where(ids[:, j] == experts, weights[:, j], 0)
    return DenseRows(jnp.where(is_chosen, experts, num_experts), total)
