"""Compares a backend with `xla` on the real device, before `backend="auto"` trusts it.

The test suite cannot run the GPU and TPU kernels on their devices, and a user's compiler or driver
may differ from ours. So the first call of each kind runs a small training step through `Backend`.
"""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.base import AmaxAxes, Backend, ExpertsSpec
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.xla.gemm import XlaGemm
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized
from jmoe.quant.rounding import encode, static_scale
from jmoe.routing.protocol import Routing
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import MATRICES, ExpertWeights, float_fields

# The hidden size is large enough to reuse each stage of a kernel's pipeline.
_HIDDEN_SIZE, _INTERMEDIATE_SIZE, _NUM_EXPERTS = 1280, 256, 4
_TOKEN_COUNTS = 192, 128, 64, 32, 16
# Relative L2 errors. With quantized activations, a last bit in one GEMM flips codes in the next.
_LARGEST_ERROR, _LARGEST_QUANTIZED_ERROR = 2e-2, 5e-2

# The result of each trial in this process: why the backend failed, or None.
_findings: dict[Hashable, str | None] = {}


def failure(name: str, backend: Backend, spec: ExpertsSpec) -> str | None:
    """Returns why a backend is not to be trusted with calls like `spec`, or `None`.

    The trial runs once in a process for each dtype, recipe, activation, set of features and tile
    height, and warns if it fails. A call that is compiled for a device which is not here passes.
    """
    trial = _trial_spec(backend, spec)
    kind = dataclasses.replace(trial, num_tokens=0, rows_per_expert=0)
    key = name, backend, kind, _tile_m(backend, trial)
    if key not in _findings:
        _findings[key] = reason = _run_trial(backend, trial)
        if reason is not None:
            message = f"jmoe will not use backend {name!r}: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _findings[key]


def _tile_m(backend: Backend, spec: ExpertsSpec) -> int | None:
    return backend.gemm.tile_m(spec) if backend.gemm else None


def _trial_spec(backend: Backend, spec: ExpertsSpec) -> ExpertsSpec:
    """Returns a small call on one device that runs the same kernels as `spec`."""
    trial = dataclasses.replace(
        spec,
        k=2,
        num_experts=_NUM_EXPERTS,
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_INTERMEDIATE_SIZE,
        max_rows=None,
        features=spec.features - {"mesh_amax"},
        amax_axes=AmaxAxes(),
        training=False,
        trainable=frozenset(),
    )
    if spec.activation is None:  # `grouped_matmul` is tried as an ungated MLP.
        formats = spec.stored_formats * 2
        trial = dataclasses.replace(trial, activation="relu2", stored_formats=formats)
    if backend.unsupported_reason(trial):  # The backend needs the call's own sizes.
        trial = dataclasses.replace(
            trial, hidden_size=spec.hidden_size, intermediate_size=spec.intermediate_size
        )
    for num_tokens in _TOKEN_COUNTS:
        resized = dataclasses.replace(trial, num_tokens=num_tokens)
        is_same = _tile_m(backend, resized) == _tile_m(backend, spec)
        if is_same and not backend.unsupported_reason(resized):
            return resized
    return trial


def _run_trial(backend: Backend, spec: ExpertsSpec) -> str | None:
    devices = [d for d in jax.local_devices() if d.device_kind == spec.device.device_kind]
    if not devices:
        return None
    try:
        # A new thread is outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            errors = pool.submit(_errors, backend, spec, devices[0]).result()
    except Exception as cause:  # Compilers and drivers raise every type.
        return f"on this device it fails with {type(cause).__name__}: {str(cause)[:200]}"
    is_quantized = spec.recipe.activations or spec.recipe.gradients
    bound = _LARGEST_QUANTIZED_ERROR if is_quantized else _LARGEST_ERROR
    for result, error in errors.items():
        if not error <= bound:
            return f"on this device it differs from xla by {error:.1%}, in the {result}"
    return None


@standard_promotion()
def _errors(backend: Backend, spec: ExpertsSpec, device: jax.Device) -> dict[str, float]:
    """Returns the relative L2 difference from `xla` of the output and of each gradient."""
    with jax.default_device(device):
        arguments = _arguments(spec)
        training = dataclasses.replace(spec, training=True, trainable=float_fields(arguments[2]))
        can_train = backend.has_backward and not backend.unsupported_reason(training)
        spec = training if can_train else spec
        step = jax.jit(_step, static_argnums=(0, 1))
        xla_spec = dataclasses.replace(spec, rows_per_expert=spec.num_tokens)
        expected = jax.device_get(step(GroupedMlp(XlaGemm()), xla_spec, *arguments))
        actual = jax.device_get(step(backend, spec, *arguments))

    def error(name: str) -> float:
        a, b = (np.asarray(results[name], np.float64) for results in (actual, expected))
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))

    return {name: error(name) for name in sorted(expected, key=lambda name: "output" not in name)}


def _step(
    backend: Backend,
    spec: ExpertsSpec,
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    dy: jax.Array,
) -> dict[str, jax.Array]:
    """Serves the tokens and, if `spec.training`, trains on them. Returns each result by name."""
    serving = dataclasses.replace(spec, training=False, trainable=frozenset())
    results = {"output": backend.forward(serving, x, routing, weights, None)[0]}
    # The trial's experts are small, so they may fit a fused kernel that the call's do not.
    unfused = GroupedMlp(backend.gemm, may_fuse=False) if backend.gemm else backend
    results["unfused output"] = unfused.forward(serving, x, routing, weights, None)[0]
    if not spec.training:
        return results
    results["output in training"], residuals = backend.forward(spec, x, routing, weights, None)
    assert residuals is not None
    dx, d_routing_weights, d_weights = backend.backward(spec, residuals, weights, None, dy)
    gradients = {"x": dx, "the routing weights": d_routing_weights, **d_weights}
    return results | {f"gradient of {name}": value for name, value in gradients.items()}


def _arguments(spec: ExpertsSpec) -> tuple[jax.Array, Routing, ExpertWeights, jax.Array]:
    """Draws the tokens, the routing, the weights and the cotangent of a trial."""
    rng = np.random.default_rng(0)
    t, e, h, i = spec.num_tokens, spec.num_experts, spec.hidden_size, spec.intermediate_size

    def normal(*shape: int, scale: float = 1.0) -> jax.Array:
        return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(spec.dtype))

    def matrix(name: str, format: Format | None) -> MaybeQuantized:
        w = normal(e, h, i, scale=i**-0.5) if name == "down" else normal(e, i, h, scale=h**-0.5)
        return w if format is None else jax.jit(functools.partial(encode, format=format))(w)

    # Expert 0 has most rows, in several tiles. Expert 1 has none, and expert 2 has one. One
    # assignment is empty.
    ids = np.zeros(2 * t, np.int32)
    ids[-(t // 2) :], ids[0], ids[1:-1][:1] = 3, 2, -1
    routing = Routing(
        jnp.asarray(rng.permutation(ids).reshape(t, 2)),
        jnp.asarray(rng.uniform(0.1, 1, (t, 2)).astype(np.float32)),
        weigh_inputs="weigh_inputs" in spec.features,
    )
    names = MATRICES[-len(spec.stored_formats) :]
    fields = {n: matrix(n, format) for n, format in zip(names, spec.stored_formats, strict=True)}
    optional: dict[str, jax.Array] = {}
    if "bias" in spec.features:
        optional |= {f"{name}_bias": normal(e, fields[name].shape[1]) for name in names}
    if "static_scales" in spec.features and spec.recipe.activations:
        scale = jnp.full(e, static_scale(jnp.float32(16), spec.recipe.activations))
        optional |= {"input_scale": scale, "hidden_scale": scale}
    weights = ExpertWeights(
        gate=fields.get("gate"), up=fields["up"], down=fields["down"], **optional
    )
    return normal(t, h), routing, weights, normal(t, h)
