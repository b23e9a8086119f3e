"""The three calls into the kernels, each beside the same product in plain XLA."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.cpu.operands import Described, describe, or_empty, prefixed
from jmoe.backends.grouped.base import BiasAndWeight, Epilogue, WgradOperand
from jmoe.backends.grouped.permute import Permutation
from jmoe.backends.xla import gemm as xla
from jmoe.quant.operands import MaybeQuantized, Operand


@dataclasses.dataclass(frozen=True)
class Kernels:
    """What every call is told.

    Attributes:
      instruction_set: One of the library's, or `""` for the fastest of the CPU that runs the call.
      dtype: The dtype that the operands may be rounded to.
    """

    instruction_set: str
    dtype: np.dtype

    def call(
        self,
        handler: str,
        results: list[jax.ShapeDtypeStruct],
        perm: Permutation,
        operands: Sequence[Described],
        *others: jax.Array,
        in_place: bool = False,
        **attributes: Any,
    ) -> list[jax.Array]:
        """Calls a handler of `cpu_kernels/ffi.cc`, whose result may replace the last argument."""
        # A dispatcher that breaks its limit counts more rows than there are, and gets NaN later.
        sizes = jnp.clip(perm.num_rows - perm.starts, 0, perm.sizes)
        buffers = [sizes.astype(jnp.int32), perm.tokens.astype(jnp.int32)]
        buffers += [buffer for operand in operands for buffer in operand.buffers] + list(others)
        aliases = {len(buffers) - 1: 0} if in_place else {}
        for index, operand in enumerate(operands):
            attributes |= prefixed(index, operand.attributes)
        return list(
            jax.ffi.ffi_call(handler, results, input_output_aliases=aliases)(
                *buffers,
                num_operands=np.int64(len(operands)),
                instruction_set=self.instruction_set,
                precision=self.dtype.name,
                element=results[0].dtype.name,
                **attributes,
            )
        )


@dataclasses.dataclass(frozen=True)
class ToRows:
    """`x[token] @ w[expert]` for each of some weights, contracting their `weight_axis`."""

    kernels: Kernels
    weight_axis: int
    out_dtype: np.dtype

    def results(
        self, perm: Permutation, x: MaybeQuantized, weights: Sequence[Operand]
    ) -> list[jax.ShapeDtypeStruct]:
        shapes = ((perm.num_rows, w.shape[2 - self.weight_axis]) for w in weights)
        return [jax.ShapeDtypeStruct(shape, self.out_dtype) for shape in shapes]

    def native(
        self, perm: Permutation, x: MaybeQuantized, weights: Sequence[Operand]
    ) -> list[jax.Array]:
        operands = [describe(operand, self.kernels.dtype) for operand in (x, *weights)]
        results = self.results(perm, x, weights)
        return self.kernels.call(
            "jmoe_to_rows", results, perm, operands, is_transposed=self.weight_axis == 1
        )

    def portable(
        self, perm: Permutation, x: MaybeQuantized, weights: Sequence[Operand]
    ) -> list[jax.Array]:
        cast = Epilogue(lambda tiles, *_: [tile.astype(self.out_dtype) for tile in tiles])
        return xla.gather_gemm(x, weights, perm, cast, self.kernels.dtype, self.weight_axis)


class Terms(NamedTuple):
    """The operands of `ToTokens`: pairs of rows and weights, an epilogue's, and earlier sums."""

    rows: Sequence[MaybeQuantized]
    weights: Sequence[Operand]
    row_weights: jax.Array | None = None
    bias: jax.Array | None = None
    earlier: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class ToTokens:
    """Each token's float32 sum of `row_weight * (sum(row @ w[expert]) + bias[expert])`."""

    kernels: Kernels
    weight_axis: int

    def results(self, perm: Permutation, terms: Terms) -> list[jax.ShapeDtypeStruct]:
        width = terms.weights[0].shape[2 - self.weight_axis]
        return [jax.ShapeDtypeStruct((perm.num_tokens, width), jnp.float32)]

    def native(self, perm: Permutation, terms: Terms) -> list[jax.Array]:
        return self.kernels.call(
            "jmoe_to_tokens",
            self.results(perm, terms),
            perm,
            [describe(operand, self.kernels.dtype) for operand in (*terms.rows, *terms.weights)],
            or_empty(terms.row_weights),
            or_empty(terms.bias),
            or_empty(terms.earlier),
            in_place=terms.earlier is not None,
            is_transposed=self.weight_axis == 1,
        )

    def portable(self, perm: Permutation, terms: Terms) -> list[jax.Array]:
        finish = BiasAndWeight(weighs=terms.row_weights is not None)
        epilogue = Epilogue(
            lambda tiles, *rest: finish([sum(tiles[1:], tiles[0])], *rest),
            terms.row_weights,
            terms.bias,
        )
        dtype = self.kernels.dtype
        total = xla.gemm_combine(terms.rows, terms.weights, perm, epilogue, dtype, self.weight_axis)
        return [total if terms.earlier is None else terms.earlier + total]


@dataclasses.dataclass(frozen=True)
class WeightsGradient:
    """Each expert's `cotangent.T @ activation`."""

    kernels: Kernels
    out_dtype: np.dtype

    def results(
        self, perm: Permutation, cotangent: WgradOperand, activation: WgradOperand
    ) -> list[jax.ShapeDtypeStruct]:
        shape = perm.num_experts, cotangent.values.shape[1], activation.values.shape[1]
        return [jax.ShapeDtypeStruct(shape, self.out_dtype)]

    def native(
        self, perm: Permutation, cotangent: WgradOperand, activation: WgradOperand
    ) -> list[jax.Array]:
        return self.kernels.call(
            "jmoe_weights_gradient",
            self.results(perm, cotangent, activation),
            perm,
            [describe(f.values, self.kernels.dtype, f.format) for f in (cotangent, activation)],
            cotangent_by_token=cotangent.by_token,
            activation_by_token=activation.by_token,
        )

    def portable(
        self, perm: Permutation, cotangent: WgradOperand, activation: WgradOperand
    ) -> list[jax.Array]:
        dtype = self.kernels.dtype
        return [xla.XlaGemm().wgrad(cotangent, activation, perm, dtype, self.out_dtype)]
