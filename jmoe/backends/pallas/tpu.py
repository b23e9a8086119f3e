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

# The bytes that `combine` gathers at once. Rounding its tokens up to a power of two may double it.
_GATHERED_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class TpuGemm(PallasGemm):
    """The grouped GEMMs on TPU v5e and later."""

    dtypes = ("bfloat16", "float32")
    device_kinds = r"^TPU ?v?([5-9]|\d\d)"

    def unsupported_hardware(self, spec: ExpertsSpec) -> str | None:
        if not (self.kernels.interpreter or re.search(self.device_kinds, spec.device.device_kind)):
            return f"it needs a TPU v5 or later, and the device is {spec.device.device_kind!r}"
        return "TPU kernels have no float16" if spec.dtype == jnp.float16 else None

    def tile_m(self, spec: ExpertsSpec) -> int:
        # Up to 256 rows, a tile's time goes to loading its weights into the MXU. So a tile has room
        # for 1.5 times an expert's even share, and most experts need only one. The shortest tile is
        # one vector register, which holds 16 rows of bfloat16 or 32 of FP8.
        for_decoding = (32, 64) if spec.recipe.activations else (16, 32, 64)
        roomy = (tile_m for tile_m in (32, 64, 128) if 3 * spec.rows_per_expert <= 2 * tile_m)
        return decoding_tile_m(spec, for_decoding) or next(roomy, 256)

    def combine(self, outputs: jax.Array, perm: Permutation) -> jax.Array:
        """Sums each token's rows of `outputs [M, N]`, for one batch of tokens at a time.

        On TPU, XLA stores what it gathers before it sums. All tokens at once would take T x k x N.
        """

        def one_token(rows: jax.Array) -> jax.Array:
            return take_or_zero(outputs, rows).sum(axis=0, dtype=jnp.float32).astype(outputs.dtype)

        token_bytes = perm.rows.shape[1] * outputs.shape[1] * outputs.dtype.itemsize
        tokens = min(2 ** (_GATHERED_BYTES // token_bytes).bit_length(), perm.num_tokens)
        return lax.map(one_token, perm.rows, batch_size=tokens).astype(jnp.float32)


def create(context: BackendContext) -> Backend:
    """Creates the `tpu` backend."""
    return GroupedMlp(TpuGemm(make_kernels("tpu", context)))
