"""Trying the kernels on the real device before `auto` trusts them."""

import concurrent.futures
import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.grouped.base import Backend, Epilogue, Factor, Problem, Stage
from jmoe.backends.grouped.permute import Layout, sort_by_expert, take_or_zero
from jmoe.backends.xla.gemm import Xla
from jmoe.quant.formats import is_per_tensor, transposed
from jmoe.quant.operands import MaybeQuantized, deferred, widen
from jmoe.quant.rounding import encode_rows

# An empty group, one of a single row, and one of several tiles, with enough K to reuse each stage
# of a pipeline.
_GROUP_SIZES, _DEPTH, _WIDTH = (300, 0, 1, 83), 1280, 256
_LARGEST_ERROR = 2e-2


def failure(name: str, backend: Backend, problem: Problem) -> str | None:
    """Why a backend is not to be trusted with this kind of problem, or `None`.

    The check runs once in a process for each dtype, set of formats and height of tiles, and warns
    if it fails. A problem that is compiled for a device which is not here is not checked.
    """
    kind = dataclasses.replace(problem, activation=None, num_tokens=0, expected_size=0)
    return _failure(name, backend, kind, backend.alignment(problem))


@functools.cache
def _failure(name: str, backend: Backend, problem: Problem, alignment: int) -> str | None:
    devices = [d for d in jax.local_devices() if d.device_kind == problem.device_kind]
    if not devices:
        return None
    try:
        # A new thread is outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            error = pool.submit(_error, backend, problem, alignment, devices[0]).result()
        if error <= _LARGEST_ERROR:
            return None
        reason = f"on this device it differs from xla by {error:.1%}"
    except Exception as cause:  # Compilers and drivers raise every type.
        reason = f"on this device it fails with {type(cause).__name__}: {str(cause)[:200]}"
    warnings.warn(f"jmoe will not use backend {name!r}: {reason}", RuntimeWarning, stacklevel=1)
    return reason


def _error(backend: Backend, problem: Problem, alignment: int, device: jax.Device) -> float:
    """The largest relative L2 difference between the backend's products and those of `xla`."""
    rng, num_experts = np.random.default_rng(0), len(_GROUP_SIZES)
    ids = rng.permutation(np.repeat(np.arange(num_experts), _GROUP_SIZES)).reshape(-1, 2)
    shapes = (len(ids), _DEPTH), (len(ids), _WIDTH), (2, num_experts, _WIDTH, _DEPTH)
    arrays = [rng.standard_normal(shape).astype(problem.dtype) for shape in shapes]

    @functools.partial(jax.jit, static_argnums=0)
    def run(backend: Backend, ids: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        layout = sort_by_expert(ids, num_experts, alignment=alignment, expected_size=128)
        return _products(backend, problem, layout, *arrays)

    arguments = jax.device_put((ids, arrays), device)
    actual, expected = (
        [np.asarray(y, np.float64) for y in run(each, *arguments)] for each in (backend, Xla())
    )
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _products(
    backend: Backend, problem: Problem, layout: Layout, x: jax.Array, dy: jax.Array, w: jax.Array
) -> list[jax.Array]:
    """One result of every kernel of a training step."""
    dtype, format = problem.dtype, problem.activation_format
    weights = [deferred(matrix, next(iter(problem.weight_formats))) for matrix in w]

    def rounded(rows: Any) -> MaybeQuantized:
        return rows if format is None or hasattr(rows, "format") else encode_rows(rows, format)

    by_row = format if format and not is_per_tensor(format) else None
    difference = Epilogue(lambda tiles, *_: (tiles[0] - tiles[1]).astype(dtype), format=by_row)
    plain = Epilogue(lambda tiles, *_: tiles[0].astype(dtype))
    hidden = rounded(backend.to_rows(rounded(x), weights, layout, difference))

    down = Stage([deferred(w[0].mT, next(iter(problem.weight_formats)))], plain)
    fused = backend.through(rounded(x), Stage(weights, difference), down, layout, dtype)
    y = backend.to_tokens(hidden, down.weights[0], layout, plain, dtype)

    pulled_back = backend.rows_gradient(rounded(dy), weights[0], layout, plain, dtype)
    dy_rows, across = take_or_zero(dy, layout.tokens), format and transposed(format)
    factors = Factor(dy_rows, False, across), Factor(x, True, across)
    return [
        widen(hidden, jnp.float32)[layout.rows],
        y,
        y if fused is None else fused[0],
        pulled_back[layout.rows],
        backend.tokens_gradient([rounded(dy_rows)] * 2, weights, layout, dtype),
        backend.weights_gradient(*factors, layout, dtype, dtype),
    ]
