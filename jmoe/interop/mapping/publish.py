"""Turns a layer's float arrays into tensors with the names and the layout of a published model."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jmoe.interop.families.namings import published_shape
from jmoe.interop.family import Naming
from jmoe.interop.mapping.slices import TensorSlice, make_slice
from jmoe.interop.pytorch.arrays import AnyArray


def published_tensors(
    arrays: Mapping[str, AnyArray], naming: Naming, prefix: str
) -> Iterator[tuple[str, AnyArray]]:
    """Yields the named tensors that hold a layer's `arrays`, which are keyed by path.

    Each tensor is made only when it is asked for. An expert's tensors follow each other, so that a
    reader who needs gate and up together holds back only one matrix.
    """
    slices = {path: make_slice(naming, path, a.shape, prefix) for path, a in arrays.items()}
    paths_by_name: dict[str, list[str]] = {}
    for path in sorted(arrays, key=lambda path: slices[path].half or 0):
        paths_by_name.setdefault(slices[path].name, []).append(path)
    per_expert = {name: paths for name, paths in paths_by_name.items() if "{expert}" in name}

    for name, paths in paths_by_name.items():
        if name not in per_expert:
            tensor = _joined(slices[paths[0]], [_gathered(arrays[path]) for path in paths])
            is_single = paths[0].startswith("shared.") and len(tensor) == 1
            yield name, tensor.reshape(published_shape(name, tensor.shape[is_single:]))
    for expert in range(max((len(arrays[paths[0]]) for paths in per_expert.values()), default=0)):
        for name, paths in per_expert.items():
            parts = [_gathered(arrays[path], expert) for path in paths]
            yield name.replace("{expert}", str(expert)), _joined(slices[paths[0]], parts)[0]


@jax.transfer_guard("allow")
def _joined(where: TensorSlice, parts: list[AnyArray]) -> AnyArray:
    """Returns the tensor in which `TensorSlice.select` finds `parts`: one array, or gate and up."""
    tensor = parts[0]
    if len(parts) > 1:
        stack = np.stack if all(isinstance(part, np.ndarray) for part in parts) else jnp.stack
        pairs = stack(parts, axis=2 if where.interleaved else 1)
        tensor = pairs.reshape(len(tensor), -1, *tensor.shape[2:])
    return tensor.swapaxes(-1, -2) if where.transposed else tensor


@jax.transfer_guard("allow")
def _gathered(array: AnyArray, expert: int | None = None) -> AnyArray:
    """Returns an array, or one expert of it as `[1, ...]`, whole on every device of its mesh."""
    if isinstance(array, np.ndarray):
        return array if expert is None else array[expert : expert + 1]
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else array.sharding
    if not isinstance(sharding, NamedSharding) or (is_traced and not any(sharding.spec)):
        return array if expert is None else array[np.array([expert])]
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    if expert is not None:
        # Unlike a slice, a gather compiles once for all experts, and moves only this one.
        explicit = everywhere if sharding.mesh.explicit_axes else None
        array = array.at[np.array([expert])].get(out_sharding=explicit)
    return (jax.sharding.reshard if is_traced else jax.device_put)(array, everywhere)
