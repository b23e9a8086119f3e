"""Keeps the replicas of an expert equal in training, by giving them all the same gradient."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jmoe.parallel.expert_parallel import ExpertParallel, axis_names
from jmoe.parallel.slots import sum_replicas
from jmoe.quant.array import QuantizedArray
from jmoe.sharding.specs import weight_specs
from jmoe.utils import meshes
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import BIASES, LORA_FACTORS, MATRICES, ExpertWeights

_Fields = dict[str, jax.Array]  # Fields of `ExpertWeights`, by name.


def tie_replicas(
    parallel: ExpertParallel, mesh: AbstractMesh, weights: ExpertWeights, slot_experts: jax.Array
) -> ExpertWeights:
    """Returns `weights` unchanged, with a VJP that sums the gradients of each expert's replicas.

    The sum is the last step of the backward pass, so all replicas get the same bits.

    Args:
      parallel: How the layer uses its mesh.
      mesh: The mesh of the call. Manual axes mean that it is inside the caller's own `shard_map`.
      weights: The routed experts, with a row for each slot. Quantized matrices get no gradient.
      slot_experts: int32 `[num_slots]`, the expert in each slot.
    """
    # Apart, because a custom VJP that is differentiated asks for the gradients of all its results.
    for names in (MATRICES + BIASES, LORA_FACTORS):
        found = {name: getattr(weights, name, None) for name in names}
        floats = {name: w for name, w in found.items() if not isinstance(w, QuantizedArray | None)}
        weights = _tie(parallel, mesh, weights, floats, slot_experts) if floats else weights
    return weights


def _tie(
    parallel: ExpertParallel,
    mesh: AbstractMesh,
    weights: ExpertWeights,
    floats: dict[str, Any],
    slot_experts: jax.Array,
) -> ExpertWeights:
    """Does what `tie_replicas` does, for some fields of `weights`."""

    def summed(gradients: _Fields, slot_experts: jax.Array) -> _Fields:
        return sum_replicas(gradients, slot_experts, axis_names(parallel.expert_axis))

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
    def backward(slot_experts: jax.Array, gradients: _Fields) -> tuple[_Fields, None]:
        return summed(gradients, slot_experts), None

    tied = jax.custom_vjp(lambda floats, slot_experts: floats)
    tied.defvjp(lambda floats, slot_experts: (floats, slot_experts), backward)
    return dataclasses.replace(weights, **tied(floats, slot_experts))
