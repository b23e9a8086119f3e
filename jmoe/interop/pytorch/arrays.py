"""Moving arrays between PyTorch, NumPy and JAX, in every dtype that a checkpoint has."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def is_torch(array: Any) -> bool:
    """Whether something is a torch tensor, without importing torch to find out."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def torch_to_numpy(tensor: Any) -> np.ndarray:
    """A view of a tensor, or of its copy on the host. `Tensor.numpy` refuses bfloat16 and FP8."""
    data = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(jnp.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def torch_to_jax(tensor: Any) -> jax.Array:
    """Shares a tensor's memory if JAX runs on its kind of device, and otherwise copies it."""
    tensor = tensor.detach().contiguous()
    if (tensor.device.type, jax.default_backend()) in (("cpu", "cpu"), ("cuda", "gpu")):
        return jnp.from_dlpack(tensor)
    return jnp.asarray(torch_to_numpy(tensor))


def as_argument(tensor: Any) -> jax.Array | np.ndarray:
    """As `torch_to_jax`, for `jax.jit`. On a CPU, that takes a NumPy view faster than DLPack."""
    return torch_to_numpy(tensor) if tensor.device.type == "cpu" else torch_to_jax(tensor)


def as_torch(array: jax.Array | np.ndarray, device: Any) -> Any:
    """A tensor on `device`, which shares the memory of a JAX array that is already there."""
    torch = sys.modules["torch"]
    if isinstance(array, jax.Array) and jax.default_backend() != "tpu":
        # Waiting also ends JAX's reading of tensors that torch is about to change.
        return torch.from_dlpack(array.block_until_ready()).to(device)
    data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)


def gathered(array: Any, index: int | None = None) -> Any:
    """An array or one row of it, unsharded along Explicit mesh axes, which forbid reshaping it."""
    placement = getattr(array, "sharding", None)
    if not (isinstance(placement, NamedSharding) and placement.mesh.explicit_axes):
        return array if index is None else array[index]
    everywhere = NamedSharding(placement.mesh, PartitionSpec())
    if index is None:
        return jax.device_put(array, everywhere)
    return array.at[index].get(out_sharding=everywhere)


def like(array: jax.Array | np.ndarray, original: Any) -> Any:
    """An array as the same kind as another: NumPy, JAX or torch."""
    if is_torch(original):
        return as_torch(array, original.device)
    return jnp.asarray(array) if isinstance(original, jax.Array) else np.asarray(array)
