"""Applying an epilogue, in XLA, to the results that the CPU kernels have stored."""

from typing import Any

import jax
from jax import lax

from jmoe.backends.grouped.base import Epilogue
from jmoe.backends.grouped.permute import Permutation, take
from jmoe.backends.xla import gemm as xla
from jmoe.backends.xla.tile_loop import bits
from jmoe.utils.meshes import zeros_varying_like

# The values in one window of a result. The float32 intermediates of so many stay in the caches.
WINDOW_VALUES = 2**18


def apply_at_once(epilogue: Epilogue, results: list[jax.Array], perm: Permutation) -> Any:
    """Applies an epilogue to all rows of the results `[M, N]`. XLA fuses a simple one whole."""
    per_expert = take(epilogue.per_expert, perm.experts)
    return xla.apply_epilogue(epilogue.function, results, epilogue.per_row, per_expert)


def apply_in_windows(epilogue: Epilogue, results: list[jax.Array], perm: Permutation) -> Any:
    """Does what `apply_at_once` does, for a few rows at a time.

    For an epilogue with several outputs, XLA stores each value that they share as float32. In the
    backward pass of a GLU, that would be four arrays `[M, I]`.
    """
    size = max(WINDOW_VALUES // results[0].shape[1], 1)
    if perm.num_rows <= 4 * size:
        return apply_at_once(epilogue, results, perm)
    types = jax.eval_shape(lambda: apply_at_once(epilogue, results, perm))
    inputs = results, epilogue.per_row, perm.experts

    def apply(index: jax.Array, outputs: Any) -> Any:
        # A slice is moved back to fit its array, so the last window may repeat some rows.
        def window(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(bits(x), index * size, size).view(x.dtype)

        def store(output: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(output, bits(part), index * size, 0)

        tiles, per_row, experts = jax.tree.map(window, inputs)
        per_expert = take(epilogue.per_expert, experts)
        parts = xla.apply_epilogue(epilogue.function, tiles, per_row, per_expert)
        return jax.tree.map(store, outputs, parts)

    outputs = jax.tree.map(lambda x: bits(zeros_varying_like(perm.sizes, x.shape, x.dtype)), types)
    outputs = lax.fori_loop(0, -(-perm.num_rows // size), apply, outputs)
    return jax.tree.map(lambda output, x: output.view(x.dtype), outputs, types)
