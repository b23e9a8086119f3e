"""Layers with adapters that are not zero, and an oracle for them that knows nothing of LoRA."""

import zlib

import jax
import numpy as np
from flax import nnx
from helpers import normal

import jmoe


def with_adapter(layer, rank=3, alpha=6.0):
    """Gives a layer an adapter that is the same on any mesh, and changes the output by much."""
    layer.add_lora(rank, alpha, rngs=nnx.Rngs(1))

    def draw(path, x):
        seed = zlib.crc32(jax.tree_util.keystr(path).encode())
        return normal(*x.shape, seed=seed, scale=0.5 * max(x.shape[-2:]) ** -0.5)

    factors = jax.tree.map_with_path(draw, jmoe.by_expert(layer, nnx.state(layer, nnx.LoRAParam)))
    nnx.update(layer, jmoe.by_slot(layer, factors) if layer.parallel else jax.device_put(factors))
    return layer


def merged_in_numpy(part, scale=2.0):
    """Returns `W + scale * B @ A` for each float matrix of `layer.experts` or `layer.shared`."""
    found = {}
    for name, owner in (("gate", "gate_up"), ("up", "gate_up"), ("down", "down")):
        if getattr(part, name) is not None:
            w, a, b = (
                np.asarray(getattr(part, each)[...], np.float64)
                for each in (name, f"{owner}_lora_a", f"{name}_lora_b")
            )
            found[name] = np.float32(w + scale * b @ a)
    return found
