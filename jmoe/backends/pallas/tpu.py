"""The `tpu` backend: what it needs, and how many rows its tiles have."""

import dataclasses
import re

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.base import Backend, BackendContext, ExpertsSpec
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.grouped.permute import Permutation, take_or_zero
from jmoe.backends.pallas.gemm import PallasGemm, decoding_tile_m, make_kernels

_GATHERED_BYTES = 2**23  # Doubled at most, by rounding the tokens up to a power of two.


@dataclasses.dataclass(frozen=True)
class TpuGemm(PallasGemm):
    """TPU v5e and later."""

    dtypes = ("bfloat16", "float32")
    device_kinds = r"^TPU ?v?([5-9]|\d\d)"

    def unsupported_hardware(self, spec: ExpertsSpec) -> str | None:
        if not (self.kernels.interpreter or re.search(self.device_kinds, spec.device.device_kind)):
            return f"it needs a TPU v5 or later, and the device is {spec.device.device_kind!r}"
        return "TPU kernels have no float16" if spec.dtype == jnp.float16 else None

    def tile_m(self, spec: ExpertsSpec) -> int:
        # Up to 256 rows, a tile's time goes to loading its weights into the MXU. So tiles are tall
        # enough for most experts to need one. The lowest are one vector register.
        lowest = (32, 64) if spec.recipe.activations else (16, 32, 64)
        heights = (rows for rows in (32, 64, 128) if 3 * spec.rows_per_expert <= 2 * rows)
        return decoding_tile_m(spec, lowest) or next(heights, 256)

    def combine(self, outputs: jax.Array, perm: Permutation) -> jax.Array:
        # XLA:TPU stores what it gathers before it sums, so all at once would take T x k x H.
        def one_token(rows: jax.Array) -> jax.Array:
            return take_or_zero(outputs, rows).sum(axis=0, dtype=jnp.float32).astype(outputs.dtype)

        token_bytes = perm.rows.shape[1] * outputs.shape[1] * outputs.dtype.itemsize
        tokens = min(2 ** (_GATHERED_BYTES // token_bytes).bit_length(), perm.num_tokens)
        return lax.map(one_token, perm.rows, batch_size=tokens).astype(jnp.float32)


def create(context: BackendContext) -> Backend:
    """Creates the `tpu` backend."""
    return GroupedMlp(TpuGemm(make_kernels("tpu", context)))
