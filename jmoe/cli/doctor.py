"""`jmoe doctor`: which backends run on this machine, and whether their results are right.

Each backend in the registry serves a batch and runs a training step on it. The output and every
gradient are compared with `jmoe.reference`.
"""

import collections
import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jmoe import reference
from jmoe.backends import registry
from jmoe.ops.fused_moe import fused_moe
from jmoe.reference.tolerances import relative_error, tolerance
from jmoe.routing.protocol import Routing
from jmoe.weights import ExpertWeights, matrices

_NUM_TOKENS, _NUM_EXPERTS, _HIDDEN_SIZE, _INTERMEDIATE_SIZE = 300, 4, 1024, 256
_RECIPES = None, "fp8_block"

Experts = Callable[[jax.Array, Routing, ExpertWeights], jax.Array]
Arguments = tuple[jax.Array, Routing, ExpertWeights]
Results = dict[str, jax.Array]


def doctor() -> int:
    """Prints what each backend does here, and returns 1 if one that should run fails."""
    versions = (f"{name} {_version(name)}" for name in ("jmoe", "jax", "jaxlib", "flax"))
    print(f"Python {platform.python_version()}, {', '.join(versions)}")
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    print("Devices:", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    arguments, status = _arguments(), 0

    @functools.cache
    def expected(recipe: str | None) -> Results:
        return _train(functools.partial(reference.fused_moe, recipe=recipe), arguments)

    for backend in registry.BACKENDS:
        for recipe in _RECIPES:
            is_sound, finding = _examine(backend, recipe, arguments, expected)
            print(f"{backend:<7} {recipe or 'bfloat16':<10} {finding}", flush=True)
            status |= not is_sound
    return status


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _arguments() -> Arguments:
    """Draws bfloat16 tokens and SwiGLU experts, and two experts for each token."""
    rng = np.random.default_rng(0)
    t, e, h, i = _NUM_TOKENS, _NUM_EXPERTS, _HIDDEN_SIZE, _INTERMEDIATE_SIZE

    def normal(*shape: int, scale: float = 1.0) -> jax.Array:
        return jnp.asarray((scale * rng.standard_normal(shape)).astype(jnp.bfloat16))

    routing = Routing(
        jnp.asarray(np.argsort(rng.random((t, e)))[:, :2].astype(np.int32)),
        jnp.asarray(rng.uniform(0.1, 1, (t, 2)).astype(np.float32)),
    )
    gate, up = (normal(e, i, h, scale=h**-0.5) for _ in range(2))
    weights = ExpertWeights(gate=gate, up=up, down=normal(e, h, i, scale=i**-0.5))
    return normal(t, h), routing, weights


def _train(experts: Experts, arguments: Arguments) -> Results:
    """Returns the output of a training step, and its gradients for a fixed cotangent."""

    @jax.jit
    def step(x: jax.Array, routing: Routing, weights: ExpertWeights) -> Results:
        def call(x: jax.Array, routing_weights: jax.Array, weights: ExpertWeights) -> jax.Array:
            return experts(x, dataclasses.replace(routing, weights=routing_weights), weights)

        y, pull_back = jax.vjp(call, x, routing.weights, weights)
        dx, d_routing_weights, d_weights = pull_back(x[::-1].astype(y.dtype))
        gradients = {"x": dx, "the routing weights": d_routing_weights, **matrices(d_weights)}
        return {"output": y} | {f"gradient of {name}": value for name, value in gradients.items()}

    results: Results = jax.device_get(step(*arguments))
    return results


def _examine(
    backend: str,
    recipe: str | None,
    arguments: Arguments,
    expected: Callable[[str | None], Results],
) -> tuple[bool, str]:
    """Returns whether a backend either refuses or is right, and a line on what was found."""
    experts, note = functools.partial(fused_moe, recipe=recipe, backend=backend), ""
    found: list[tuple[str, jax.Array]] = []
    try:
        found.append(("output", jax.device_get(experts(*arguments))))
        found.extend(_train(experts, arguments).items())
    except registry.RefusedError as refusal:
        if not found:
            return True, f"cannot run here: {refusal.reason}"
        note = f"; cannot train: {refusal.reason}"
    except Exception as cause:  # Compilers and drivers raise every type.
        return False, f"FAILED with {type(cause).__name__}: {cause}"

    bounds, wanted = tolerance(jnp.bfloat16, recipe), expected(recipe)
    errors = [
        (relative_error(value, wanted[name]), bounds[name != "output"], name)
        for name, value in found
    ]
    # The first result that is out of bounds, or else the one that is nearest to its bound.
    failed = [each for each in errors if not each[0] <= each[1]]
    error, bound, name = failed[0] if failed else max(errors, key=lambda each: each[0] / each[1])
    finding = f"error {error:.1e} against the reference, bound {bound:.0e}, in the {name}"
    return not failed, f"{'FAILED' if failed else 'ok'}: {finding}{note}"
