"""Keeping the replicas of an expert equal in training."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.parallel.slots import sum_replicas
from jmoe.quant.array import QuantizedArray
from jmoe.sharding.specs import weight_specs
from jmoe.utils import meshes
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import BIASES, MATRICES, ExpertWeights


def tie_replicas(
    parallel: ExpertParallel, mesh: AbstractMesh, weights: ExpertWeights, slot_experts: jax.Array
) -> ExpertWeights:
    """An identity, through which each replica's gradient becomes the sum of them all.

    That sum is the last step of the backward pass, so replicas get the same bits.
    """
    floats = {
        name: w
        for name in MATRICES + BIASES
        if not isinstance(w := getattr(weights, name), QuantizedArray | None)
    }

    def summed(gradients: Any, table: jax.Array) -> Any:
        return sum_replicas(gradients, table, parallel.expert_axis)

    if not mesh.manual_axes:
        all_specs = weight_specs(parallel, weights)
        specs = {name: getattr(all_specs, name) for name in floats}
        summed = jax.shard_map(
            summed,
            mesh=meshes.auto_mesh(parallel.mesh),
            in_specs=(specs, PartitionSpec()),
            out_specs=specs,
            check_vma=False,
        )

    @standard_promotion()
    def backward(table: jax.Array, gradients: Any) -> tuple[Any, None]:
        return summed(gradients, table), None

    tied = jax.custom_vjp(lambda floats, table: floats)
    tied.defvjp(lambda floats, table: (floats, table), backward)
    return dataclasses.replace(weights, **tied(floats, slot_experts))
