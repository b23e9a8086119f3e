"""Moves arrays between PyTorch, NumPy and JAX, in every dtype that a checkpoint has.

torch is never imported here. A caller who holds a tensor has imported it already.
"""

import sys
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

TorchTensor: TypeAlias = Any  # A `torch.Tensor`.
AnyArray: TypeAlias = Any  # A NumPy array, a JAX array or a `torch.Tensor`.


def is_torch(array: object) -> bool:
    """Returns whether `array` is a torch tensor."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def torch_to_numpy(tensor: TorchTensor) -> np.ndarray:
    """Returns a NumPy view of a contiguous CPU tensor, or a copy of any other tensor."""
    # `Tensor.numpy` refuses bfloat16 and FP8, so the values cross as bytes.
    data = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(jnp.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def torch_to_jax(tensor: TorchTensor) -> jax.Array:
    """Returns a JAX array, which shares the tensor's memory if JAX runs on that kind of device."""
    tensor = tensor.detach().contiguous()
    if (tensor.device.type, jax.default_backend()) in (("cpu", "cpu"), ("cuda", "gpu")):
        return jnp.from_dlpack(tensor)
    return jnp.asarray(torch_to_numpy(tensor))


def as_jit_argument(tensor: TorchTensor) -> jax.Array | np.ndarray:
    """Converts a tensor for a jitted function. On a CPU, a NumPy view is quicker than DLPack."""
    return torch_to_numpy(tensor) if tensor.device.type == "cpu" else torch_to_jax(tensor)


def as_torch(array: jax.Array | np.ndarray, device: Any) -> TorchTensor:
    """Returns a tensor on a torch `device`. It shares the memory of a JAX array that is there."""
    torch = sys.modules["torch"]
    if isinstance(array, jax.Array) and jax.default_backend() != "tpu":
        # Waiting also ensures that JAX has finished reading tensors that torch may now change.
        return torch.from_dlpack(array.block_until_ready()).to(device)
    data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)


def replicated(array: AnyArray, index: int | None = None) -> AnyArray:
    """Returns `array`, or `array[index]`, in a sharding that can be reshaped freely.

    A JAX array on a mesh with Explicit axes is replicated, since such axes forbid most reshapes.
    Any other array keeps its sharding.
    """
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else getattr(array, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes):
        return array if index is None else array[index]
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    if index is None:
        return (jax.sharding.reshard if is_traced else jax.device_put)(array, everywhere)
    # Under jit, JAX refuses a slice of a sharded axis, but not a gather.
    return array.at[np.array([index])].get(out_sharding=everywhere)[0]


def as_same_kind(array: jax.Array | np.ndarray, original: AnyArray) -> AnyArray:
    """Converts `array` to the library that `original` belongs to: NumPy, JAX or torch."""
    if isinstance(array, jax.core.Tracer):
        return array
    if is_torch(original):
        return as_torch(array, original.device)
    return jnp.asarray(array) if isinstance(original, jax.Array) else np.asarray(array)
