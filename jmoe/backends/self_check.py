"""Trying a kernel on the real device before `auto` trusts it."""

import concurrent.futures
import dataclasses
import functools
import warnings

import jax
import numpy as np

from jmoe.backends.layout import sort_by_expert
from jmoe.backends.protocol import Backend, Epilogue, Problem
from jmoe.backends.xla import Xla
from jmoe.quant.operands import Stored, deferred
from jmoe.quant.rounding import encode_rows

# An empty group, one of a single row, and one of several tiles, with enough K to reuse each stage
# of a pipeline.
_GROUP_SIZES, _DEPTH, _WIDTH = (300, 0, 1, 83), 1024, 256
_LARGEST_ERROR = 1e-2


def failure(name: str, backend: Backend, problem: Problem) -> str | None:
    """Why a backend is not to be trusted with this kind of problem, or `None`.

    The check runs once in a process for each dtype and set of formats, and warns if it fails. A
    problem that is compiled for a device which is not here is not checked.
    """
    return _failure(name, backend, dataclasses.replace(problem, activation=None, expected_size=128))


@functools.cache
def _failure(name: str, backend: Backend, problem: Problem) -> str | None:
    devices = [d for d in jax.local_devices() if d.device_kind == problem.device_kind]
    if not devices:
        return None
    try:
        # A new thread is outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            error = pool.submit(_error, backend, problem, devices[0]).result()
        if error <= _LARGEST_ERROR:
            return None
        reason = f"on this device it differs from xla by {error:.1%}"
    except Exception as cause:  # Compilers and drivers raise every type.
        reason = f"on this device it fails with {type(cause).__name__}: {str(cause)[:200]}"
    warnings.warn(f"jmoe will not use backend {name!r}: {reason}", RuntimeWarning, stacklevel=1)
    return reason


def _error(backend: Backend, problem: Problem, device: jax.Device) -> float:
    """The largest relative L2 difference between the backend's products and those of `xla`."""
    rng, dtype, num_experts = np.random.default_rng(0), problem.dtype, len(_GROUP_SIZES)
    ids = rng.permutation(np.repeat(np.arange(num_experts), _GROUP_SIZES)).reshape(-1, 2)
    shapes = (len(ids), _DEPTH), (2, num_experts, _WIDTH, _DEPTH)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in shapes)

    def rounded(rows: jax.Array) -> Stored:
        format = problem.activation_format
        return rows if format is None else encode_rows(rows, format)

    def products(backend: Backend, ids: jax.Array, x: jax.Array, w: jax.Array) -> list[jax.Array]:
        layout = sort_by_expert(
            ids, num_experts, alignment=backend.alignment(problem), expected_size=128
        )
        weights = [deferred(matrix, next(iter(problem.weight_formats))) for matrix in w]
        difference = Epilogue(lambda tiles, *_: (tiles[0] - tiles[1]).astype(dtype))
        rows = backend.to_rows(rounded(x), weights, layout, difference)
        plain, by_row = Epilogue(lambda tiles, *_: tiles[0]), rounded(x[layout.tokens])
        return [rows[layout.rows], backend.to_tokens(by_row, weights[0], layout, plain, dtype)]

    run, arguments = jax.jit(products, static_argnums=0), jax.device_put((ids, x, w), device)
    actual, expected = (
        [np.asarray(y, np.float64) for y in run(each, *arguments)] for each in (backend, Xla())
    )
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
