"""Compares a backend with `xla` on the real device, before `backend="auto"` trusts it.

The test suite cannot run the GPU and TPU kernels on their devices, and a user's compiler or driver
may differ from ours. So the first call of each kind runs a trial: a training step with that call's
sizes, formats, epilogues and tiles, but with only a few experts and tokens.
"""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice

from jmoe.backends.base import AmaxAxes, Backend, ExpertsSpec, TopKKernel
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.xla.gemm import XlaGemm
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized
from jmoe.quant.rounding import encode, static_scale
from jmoe.routing.protocol import Routing
from jmoe.routing.top_k import TopK
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import MATRICES, AdaptedWeights, ExpertWeights, float_fields

_NUM_EXPERTS = 4
_NUM_TOKENS = 192
_LORA_RANK = 16
_SECONDS = 600  # The time limit of a trial, most of which goes to compiling.
# Relative L2 errors. With quantized activations, a last bit in one GEMM flips codes in the next.
_LARGEST_ERROR, _LARGEST_QUANTIZED_ERROR, _LARGEST_ROUTING_ERROR = 2e-2, 5e-2, 1e-5

Errors = dict[str, float]  # The relative L2 difference from `xla` of each result, by name.

# The result of each trial in this process: why the backend failed, or None.
_findings: dict[Hashable, str | None] = {}


def failure(name: str, backend: Backend, spec: ExpertsSpec) -> str | None:
    """Returns why a backend is not to be trusted with calls like `spec`, or `None`.

    A trial runs once in a process for each set of kernels, and warns if it fails. That failure then
    holds for any number of tokens, and one in serving for training too. A call that is compiled for
    a device which is not here passes.
    """
    spec = dataclasses.replace(spec, num_experts=spec.num_experts // spec.num_layers, num_layers=1)
    trial, subject = _trial_spec(backend, spec), f"backend {name!r}"
    kind = dataclasses.replace(trial, num_tokens=0, rows_per_expert=0)
    for failed in kind, dataclasses.replace(kind, training=False):
        if reason := _findings.get((subject, failed)):
            return reason
    if isinstance(backend, GroupedMlp):
        backend = dataclasses.replace(backend, kernels=backend.gemm.for_trial(spec))
    is_quantized = spec.recipe.activations or spec.recipe.gradients
    bound = _LARGEST_QUANTIZED_ERROR if is_quantized else _LARGEST_ERROR
    key = backend, kind, trial.num_tokens, _tile_m(backend, trial)
    errors = functools.partial(_errors, backend, trial)
    _findings[subject, kind] = reason = _finding(subject, key, spec.device, errors, bound)
    return reason


def top_k_failure(
    kernel: TopKKernel, method: TopK, num_tokens: int, num_experts: int, device: AbstractDevice
) -> str | None:
    """Returns, as `failure` does, why a kernel must not stand in for a routing method."""
    shape = 256 if num_tokens > 64 else 64, num_experts
    errors = functools.partial(_routing_errors, kernel, method, shape)
    key = kernel, method, shape
    return _finding("its kernel for routing", key, device, errors, _LARGEST_ROUTING_ERROR)


def has_warned_of(reason: str) -> bool:
    """Returns whether a backend's reason to refuse is a failed trial, which has been warned of."""
    return reason in _findings.values()


def _finding(
    subject: str, key: Hashable, device: AbstractDevice, errors: Callable[[], Errors], bound: float
) -> str | None:
    if (subject, key) not in _findings:
        _findings[subject, key] = reason = _run_trial(device, errors, bound)
        if reason is not None:
            warnings.warn(f"jmoe will not use {subject}: {reason}", RuntimeWarning, stacklevel=1)
    return _findings[subject, key]


def _tile_m(backend: Backend, spec: ExpertsSpec) -> int | None:
    return backend.gemm.tile_m(spec) if backend.gemm else None


def _trial_spec(backend: Backend, spec: ExpertsSpec) -> ExpertsSpec:
    """Returns a small call on one device that runs the same kernels as `spec`."""
    trial = dataclasses.replace(
        spec,
        k=1 if spec.k == 1 else 2,
        num_experts=_NUM_EXPERTS,
        max_rows=None,
        features=spec.features - {"mesh_amax"},
        amax_axes=AmaxAxes(),
        trainable=frozenset(),
    )
    if spec.activation is None:  # `grouped_matmul` is tried as an ungated MLP.
        stored = {name: 2 * getattr(spec, name) for name in ("stored_formats", "stored_dtypes")}
        trial = dataclasses.replace(trial, activation="relu2", **stored)
    if spec.num_tokens > 64:
        return dataclasses.replace(trial, num_tokens=_NUM_TOKENS)
    # The kernels for decoding depend on the tokens' groups of 8, and on whether the last is full.
    missing = -spec.num_tokens % 8
    return dataclasses.replace(trial, num_tokens=max(spec.num_tokens + missing - bool(missing), 7))


def _run_trial(kind: AbstractDevice, errors: Callable[[], Errors], bound: float) -> str | None:
    devices = [d for d in jax.local_devices() if d.device_kind == kind.device_kind]
    if not devices:
        return None
    future: Future[Errors] = Future()

    def run() -> None:
        try:
            with jax.default_device(devices[0]), standard_promotion(), jax.transfer_guard("allow"):
                future.set_result(errors())
        except Exception as cause:  # Compilers and drivers raise every type.
            future.set_exception(cause)

    # A new thread is outside the caller's trace and mesh. As a daemon, it cannot block the exit.
    threading.Thread(target=run, daemon=True).start()
    try:
        cause = future.exception(_SECONDS)
    except TimeoutError:
        return f"on this device its trial has not ended after {_SECONDS} s, and may hold the device"
    if cause is not None:
        return f"on this device it fails with {type(cause).__name__}: {str(cause)[:200]}"
    for result, error in future.result().items():
        if not error <= bound:
            return f"on this device it differs from xla by {error:.1%}, in the {result}"
    return None


def _errors(backend: Backend, spec: ExpertsSpec) -> Errors:
    """Compares the output and, if `spec.training`, each gradient. The kernels run twice."""
    arguments = jax.jit(_arguments, static_argnums=0)(spec)
    if spec.training:
        spec = dataclasses.replace(spec, trainable=float_fields(arguments[2]))
    step = jax.jit(_step, static_argnums=(0, 1))
    xla_spec = dataclasses.replace(spec, rows_per_expert=spec.num_tokens)
    expected = step(GroupedMlp(XlaGemm()), xla_spec, *arguments)
    actual, again = (step(backend, spec, *arguments) for _ in range(2))
    names = sorted(expected, key=lambda name: "output" not in name)
    errors = {name: _error(actual[name], expected[name]) for name in names}
    return errors | {
        f"{name} of a second run": _error(again[name], expected[name]) for name in names
    }


def _routing_errors(kernel: TopKKernel, method: TopK, shape: tuple[int, int]) -> Errors:
    """Compares the ids and weights for logits with ties. One wrong id is far above the bound."""
    logits = np.random.default_rng(0).standard_normal(shape, np.float32).round(1)
    expected = jax.jit(method)(logits)
    ids, weights = jax.jit(lambda x: kernel(*method._for_kernel(x, None)))(logits)
    wrong = float(np.mean(np.asarray(ids) != np.asarray(expected.expert_ids)))
    return {"choice of experts": wrong, "routing weights": _error(weights, expected.weights)}


@jax.jit
def _difference(actual: jax.Array, expected: jax.Array) -> jax.Array:
    a, b = (x.astype(jnp.float32).ravel() for x in (actual, expected))
    return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)


def _error(actual: jax.Array, expected: jax.Array) -> float:
    return float(_difference(actual, expected))


def _step(
    backend: Backend,
    spec: ExpertsSpec,
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    dy: jax.Array,
) -> dict[str, jax.Array]:
    """Serves the tokens or, if `spec.training`, trains on them. Returns each result by name."""
    for_forward, for_backward = backend.weights_for_passes(spec, weights, None)
    y, residuals = backend.forward(spec, x, routing, for_forward, None)
    if residuals is None:
        return {"output": y}
    dx, d_routing_weights, d_weights = backend.backward(spec, residuals, for_backward, None, dy)
    gradients = {"x": dx, "the routing weights": d_routing_weights, **d_weights}
    return {"output in training": y} | {f"gradient of {name}": d for name, d in gradients.items()}


def _arguments(spec: ExpertsSpec) -> tuple[jax.Array, Routing, ExpertWeights, jax.Array]:
    """Draws the tokens, the routing, the weights and the cotangent of a trial."""
    rng, keys = np.random.default_rng(0), iter(jax.random.split(jax.random.key(0), 16))
    t, e, h, i = spec.num_tokens, spec.num_experts, spec.hidden_size, spec.intermediate_size

    def normal(*shape: int, scale: float = 1.0) -> jax.Array:
        return (scale * jax.random.normal(next(keys), shape, jnp.float32)).astype(spec.dtype)

    def matrix(name: str, format: Format | None, dtype: Any) -> MaybeQuantized:
        w = normal(e, h, i, scale=i**-0.5) if name == "down" else normal(e, i, h, scale=h**-0.5)
        return w.astype(dtype) if format is None else encode(w, format)

    # Expert 0 has most rows, in several tiles. Expert 1 has none, and expert 2 has one. One
    # assignment is empty.
    ids = np.zeros(spec.k * t, np.int32)
    ids[-(t // 4) :], ids[0], ids[1] = 3, 2, -1
    routing = Routing(
        jnp.asarray(rng.permutation(ids).reshape(t, spec.k)),
        jnp.asarray(rng.uniform(0.1, 1, (t, spec.k)).astype(np.float32)),
        weigh_inputs="weigh_inputs" in spec.features,
    )
    names = MATRICES[-len(spec.stored_formats) :]
    stored = zip(names, spec.stored_formats, spec.stored_dtypes, strict=True)
    fields = {name: matrix(name, format, dtype) for name, format, dtype in stored}
    optional: dict[str, Any] = {}
    if "bias" in spec.features:
        optional |= {f"{name}_bias": normal(e, fields[name].shape[1]) for name in names}
    if "static_scales" in spec.features and spec.recipe.activations:
        scale = jnp.full(e, static_scale(jnp.float32(16), spec.recipe.activations))
        optional |= {"input_scale": scale, "hidden_scale": scale}
    if "lora" in spec.features:
        r = _LORA_RANK
        optional |= {
            f"{name}_lora_b": normal(e, fields[name].shape[1], r, scale=0.2) for name in names
        }
        optional["gate_up_lora_a"] = normal(e, r, h, scale=h**-0.5)
        optional["down_lora_a"] = normal(e, r, i, scale=i**-0.5)
    weights = (AdaptedWeights if "lora" in spec.features else ExpertWeights)(
        gate=fields.get("gate"), up=fields["up"], down=fields["down"], **optional
    )
    return normal(t, h), routing, weights, normal(t, h)
