"""The Hopper and TPU backends: what each needs, and how tall its tiles are."""

import dataclasses
import re

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.grouped.base import Problem
from jmoe.backends.grouped.permute import Layout, take_or_zero
from jmoe.backends.pallas.gemm import Pallas
from jmoe.pallas_kernels.interpret import HOPPER_MINIMUM_JAX

_GATHERED_BYTES = 2**23  # Doubled at most, by rounding the tokens up to a power of two.


@dataclasses.dataclass(frozen=True)
class Hopper(Pallas):
    """NVIDIA's sm_90a."""

    dtypes = ("bfloat16", "float16")
    device_kinds = r"\bG?H(100|200|800|20)\b"

    def hardware_refusal(self, problem: Problem) -> str | None:
        if not (self.kernels.interpreter or re.search(self.device_kinds, problem.device_kind)):
            return f"it needs a Hopper GPU, and the device is {problem.device_kind!r}"
        if jax.version.__version_info__ < HOPPER_MINIMUM_JAX:
            needed = ".".join(map(str, HOPPER_MINIMUM_JAX))
            return f"it needs jax {needed} or later, and this is jax {jax.__version__}"
        return None

    def alignment(self, problem: Problem) -> int:
        return _decoding_height(problem, (16, 32, 64)) or (
            64 if problem.expected_size <= 48 else 128
        )


@dataclasses.dataclass(frozen=True)
class Tpu(Pallas):
    """TPU v5e and later."""

    dtypes = ("bfloat16", "float32")
    device_kinds = r"^TPU ?v?([5-9]|\d\d)"

    def hardware_refusal(self, problem: Problem) -> str | None:
        if not (self.kernels.interpreter or re.search(self.device_kinds, problem.device_kind)):
            return f"it needs a TPU v5 or later, and the device is {problem.device_kind!r}"
        return "TPU kernels have no float16" if problem.dtype == jnp.float16 else None

    def alignment(self, problem: Problem) -> int:
        # Up to 256 rows, a tile's time goes to loading its weights into the MXU. So tiles are tall
        # enough for most experts to need one. The lowest are one vector register.
        lowest = (32, 64) if problem.activation_format else (16, 32, 64)
        heights = (rows for rows in (32, 64, 128) if 3 * problem.expected_size <= 2 * rows)
        return _decoding_height(problem, lowest) or next(heights, 256)

    def combine(self, outputs: jax.Array, layout: Layout) -> jax.Array:
        # XLA:TPU stores what it gathers before it sums, so all at once would take T x k x H.
        def one_token(rows: jax.Array) -> jax.Array:
            return take_or_zero(outputs, rows).sum(axis=0, dtype=jnp.float32).astype(outputs.dtype)

        token_bytes = layout.rows.shape[1] * outputs.shape[1] * outputs.dtype.itemsize
        tokens = min(2 ** (_GATHERED_BYTES // token_bytes).bit_length(), layout.num_tokens)
        return lax.map(one_token, layout.rows, batch_size=tokens).astype(jnp.float32)


def _decoding_height(problem: Problem, heights: tuple[int, ...]) -> int | None:
    """A height that holds all tokens, so that each active expert has one tile and is read once."""
    return next((rows for rows in heights if problem.num_tokens <= rows), None)
