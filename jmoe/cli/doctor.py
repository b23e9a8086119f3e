"""`jmoe doctor`: which backends run on this machine, and whether they are right."""

import collections
import importlib.metadata
import platform

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe import reference
from jmoe.backends import registry
from jmoe.config import MoEConfig
from jmoe.nn.layer import MoE
from jmoe.reference.tolerances import relative_error, tolerance
from jmoe.routing import TopK

_CONFIG = MoEConfig(hidden_size=1024, intermediate_size=256, num_experts=4, routing=TopK(2))
_TOKENS = 300


def doctor() -> int:
    """Prints what each backend does here, and returns 1 if one that should run fails."""
    versions = (f"{name} {_version(name)}" for name in ("jmoe", "jax", "jaxlib", "flax"))
    print(f"Python {platform.python_version()}, {', '.join(versions)}")
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    print("Devices:", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    status = 0
    for backend in registry.NAMES:
        for recipe in (None, "fp8_block"):
            is_sound, finding = _examine(backend, recipe)
            print(f"{backend:<7} {recipe or 'bfloat16':<10} {finding}", flush=True)
            status |= not is_sound
    return status


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _examine(backend: str, recipe: str | None) -> tuple[bool, str]:
    """Whether a backend either refuses or is right, and what was found."""
    layer = MoE(_CONFIG, recipe=recipe, backend=backend, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = (
        np.random.default_rng(0)
        .standard_normal((_TOKENS, _CONFIG.hidden_size))
        .astype(jnp.bfloat16)
    )
    try:
        y = np.asarray(layer(jnp.asarray(x))[0])
    except registry.RefusedError as refusal:
        return True, f"cannot run here: {refusal.reason}"
    except Exception as cause:  # Compilers and drivers raise every type.
        return False, f"FAILED with {type(cause).__name__}: {cause}"
    error = relative_error(y, reference.moe(layer, jnp.asarray(x)))
    bound = tolerance(jnp.bfloat16, recipe).output
    verdict = "ok" if error <= bound else "FAILED"
    return error <= bound, f"{verdict}: error {error:.1e} against the reference, bound {bound:.0e}"
