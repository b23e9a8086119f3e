"""Finds the data parallelism of a call that runs on a mesh without `parallel=`.

Left to the compiler, the assignments of all devices would be sorted together, and each tile of
token rows would be all-reduced. So each device runs its own tokens through all the experts.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jmoe.parallel.expert_parallel import ExpertParallel, axis_names, token_axes
from jmoe.utils import meshes, tracing


@dataclasses.dataclass(frozen=True, repr=False)
class _DataParallel(ExpertParallel):
    """A layout with only data axes. Its mesh may be abstract, since a trace knows no devices."""

    def __post_init__(self) -> None:
        pass


def infer(mesh: AbstractMesh, x: jax.Array, weights: Any) -> ExpertParallel | None:
    """Returns the layout for the tokens `x [..., H]`, or `None` to leave the call to the compiler.

    An Explicit axis is a data axis if it shards the tokens. No type says what an Auto axis shards,
    so each counts as a data axis if the tokens divide over it.
    """
    if mesh.manual_axes or not meshes.is_partitioned(mesh):
        return None
    automatic = [axis for axis in mesh.auto_axes if axis not in tracing.vmapped_mesh_axes()]
    data_axes: list[str] = []
    remaining = math.prod(x.shape[:-1])
    for axis in (*_explicit_axes(x, slice(-1)), *automatic):
        if (size := mesh.shape[axis]) > 1 and remaining % size == 0:
            data_axes.append(axis)
            remaining //= size
    # Weights that were sharded by hand, other than as FSDP does, are not meant to be gathered.
    by_hand = {axis for w in jax.tree.leaves(weights) for axis in _explicit_axes(w, slice(None))}
    if not data_axes or any(mesh.shape[axis] > 1 for axis in by_hand - set(data_axes)):
        return None
    abstract: Any = mesh
    return _DataParallel(abstract, None, data_axes=tuple(data_axes))


def over_same_tokens(parallel: ExpertParallel) -> ExpertParallel:
    """Returns the layout that shards the tokens as `parallel` does, and shards no weights."""
    axes = token_axes(parallel)
    return _DataParallel(parallel.mesh, None, data_axes=axes, max_tokens=parallel.max_tokens)


def _explicit_axes(x: jax.Array, dimensions: slice) -> list[str]:
    return [axis for axes in meshes.spec_of(x)[dimensions] for axis in axis_names(axes)]
