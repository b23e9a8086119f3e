"""Moves arrays to and from PyTorch, and runs a layer or a transformers module for comparison."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import normal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def to_torch(x):
    if x.dtype == jnp.bfloat16:
        return torch.tensor(np.asarray(x, np.float32)).bfloat16()
    return torch.tensor(np.asarray(x))


def raw_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def module_arrays(module, read):
    """Returns `read(parameter)` for a module with fused experts, by the paths that jmoe has."""
    router = module.router if hasattr(module, "router") else module.gate
    gate, up = read(module.experts.gate_up_proj).chunk(2, dim=1)
    arrays = {
        "router.weight": read(router.weight),
        "experts.gate": gate,
        "experts.up": up,
        "experts.down": read(module.experts.down_proj),
    }
    return {name: tensor.detach().float().numpy() for name, tensor in arrays.items()}


def torch_results(module, x, *arguments, arrays=module_arrays):
    """Returns a module's output and gradients for a fixed cotangent, by name."""
    module.zero_grad()
    tokens = to_torch(x).requires_grad_()
    y = module(tokens, *arguments)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    y.backward(to_torch(normal(*x.shape, seed=7)))
    return {"output": y.detach().numpy(), "x": tokens.grad.numpy()} | arrays(
        module, lambda p: p.grad
    )


def jax_results(layer, x, **keywords):
    """Returns what `torch_results` does, for a jmoe layer."""

    def loss(layer, x):
        y, _ = layer(x, **keywords)
        return jnp.sum(y * normal(*x.shape, seed=7)), y

    (gradients, dx), y = jax.device_get(
        nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, x)
    )
    named = {".".join(path): v.get_value() for path, v in nnx.to_flat_state(gradients)}
    return {"output": y, "x": dx} | named
