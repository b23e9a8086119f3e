"""LoRA's low-rank products, as grouped GEMMs over the rows that the experts have sorted already.

A matrix W with an adapter computes `W x + B (s A x)`. Only `s A x`, the *projection* `[M, r]`, is
kept for the backward pass. A recipe rounds no operand of these GEMMs, but they read the tokens and
the output's cotangent as those were rounded for the dispatch.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped import forward
from jmoe.backends.grouped.base import BiasAndWeight, Epilogue, GroupedGemm, WgradOperand
from jmoe.backends.grouped.forward import Arrays, input_biases, input_names
from jmoe.backends.grouped.permute import Permutation, SortedRouting, take
from jmoe.backends.xla.gemm import XlaGemm, apply_epilogue
from jmoe.quant.operands import MaybeQuantized, dequantize
from jmoe.quant.recipes import Recipe
from jmoe.weights import AdaptedWeights


class Projections(NamedTuple):
    """`s A x` for each row, `[M, r]`, or `None` for matrices without an adapter."""

    gate_up: jax.Array | None
    down: jax.Array | None


def fallback_reason(gemm: GroupedGemm, spec: ExpertsSpec) -> str | None:
    """Returns why `gemm` cannot multiply the factors, which are floats, or `None` if it can."""
    floats = (None,) * len(spec.stored_formats)
    return gemm.unsupported_reason(
        dataclasses.replace(spec, recipe=Recipe(), stored_formats=floats)
    )


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The adapter's share of both passes of one call.

    Attributes:
      gemm: The GEMMs of the experts' own matrices.
      spec: The static description of the call.
      routing: The sorted rows.
      weights: The experts with their factors.
    """

    gemm: GroupedGemm
    spec: ExpertsSpec
    routing: SortedRouting
    weights: AdaptedWeights

    def gate_up(self, x: MaybeQuantized) -> tuple[jax.Array, Arrays, Projections]:
        """Returns the two results of `forward.gate_up` with the adapter, and the projections."""
        spec, weights, perm = self.spec, self.weights, self.routing.perm
        operands, activation = forward.gate_up_stage(self.gemm, spec, self.routing, weights)
        with jax.named_scope("gate_up"):
            results = self.gemm.gather_gemm(x, operands, perm, self._scaled(1), spec.dtype)
        with jax.named_scope("lora"):
            u = self._project(x, weights.gate_up_lora_a, perm, weights.gate_up_lora_scale)
            tiles = [result.astype(jnp.float32) for result in results]
            for index, name in enumerate(input_names(weights)):
                if (b := getattr(weights, f"{name}_lora_b")) is not None and u is not None:
                    tiles[index] += self._multiply(u, b, self._by_row)
            biases = take(input_biases(weights), perm.experts)
            hidden, saved = apply_epilogue(activation.function, tiles, activation.per_row, biases)
            v = self._project(hidden, weights.down_lora_a, self._by_row, weights.down_lora_scale)
        return hidden, saved, Projections(u, v)

    @jax.named_scope("lora")
    def add_output(self, y: jax.Array, projections: Projections) -> jax.Array:
        """Adds the share of down's adapter to the output `[T, H]`."""
        if projections.down is None or (b := self.weights.down_lora_b) is None:
            return y
        weigh = BiasAndWeight(weighs="weigh_inputs" not in self.spec.features)
        epilogue, perm = Epilogue(weigh, self.routing.row_weights), self.routing.perm
        return y + self._kernels.gemm_combine(projections.down, b, perm, epilogue, self.spec.dtype)

    @jax.named_scope("lora")
    def hidden_gradient(self, dy: MaybeQuantized) -> tuple[jax.Array, jax.Array] | None:
        """Pulls `dy [T, H]` back through down's adapter, without the routing weights.

        Returns:
          The cotangents of `A h`, `[M, r]`, and of the hidden activation h, `[M, I]`. Or `None`, if
          down has no adapter.
        """
        a, b = self.weights.down_lora_a, self.weights.down_lora_b
        if a is None or b is None:
            return None
        dv = self._pull_back(dy, b, self.routing.perm, self.weights.down_lora_scale)
        return dv, self._pull_back(dv, a, self._by_row, 1)

    @jax.named_scope("lora")
    def down_gradients(
        self, dy: MaybeQuantized, dv: jax.Array, v: jax.Array, weighted_hidden: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns the gradients of down's factors. `v` is its projection, and `dv` as above."""
        if "weigh_inputs" not in self.spec.features:
            v = (self.routing.row_weights[:, None] * v).astype(v.dtype)
        return self._gradient("down_lora_a", self._rows(dv), self._rows(weighted_hidden)) | (
            self._gradient("down_lora_b", self._tokens(dy), self._rows(self._zero_in_padding(v)))
        )

    @jax.named_scope("lora")
    def gate_up_gradients(
        self, x: MaybeQuantized, u: jax.Array, d_gate_up: Arrays
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Returns the gradients of gate's and up's factors, and the cotangent of `A x`, `[M, r]`.

        `u` is their projection, and `d_gate_up` the cotangents `[M, I]` of their results.
        """
        found: dict[str, jax.Array] = {}
        terms, projection = [], self._rows(self._zero_in_padding(u))
        for matrix, d_result in zip(input_names(self.weights), d_gate_up, strict=True):
            if (b := getattr(self.weights, name := f"{matrix}_lora_b")) is not None:
                found |= self._gradient(name, self._rows(d_result), projection)
                scale = self.weights.gate_up_lora_scale
                terms.append(self._pull_back(d_result, b, self._by_row, scale))
        du = sum(terms[1:], terms[0])
        return found | self._gradient("gate_up_lora_a", self._rows(du), self._tokens(x)), du

    @jax.named_scope("lora")
    def input_gradient(self, du: jax.Array) -> jax.Array:
        """Returns the adapter's share of the tokens' gradient, `[T, H]`."""
        assert self.weights.gate_up_lora_a is not None
        factors = [self.weights.gate_up_lora_a]
        return self._kernels.dgrad_combine([du], factors, self.routing.perm, self.spec.dtype)

    @property
    def _kernels(self) -> GroupedGemm:
        return self.gemm if fallback_reason(self.gemm, self.spec) is None else XlaGemm()

    @property
    def _by_row(self) -> Permutation:
        """The same rows, each as its own token. A GEMM that gathers tokens then reads rows."""
        perm = self.routing.perm
        own = jnp.arange(perm.num_rows, dtype=jnp.int32)
        own = jnp.where(perm.experts < perm.num_experts, own, perm.num_rows)
        return dataclasses.replace(perm, rows=own[:, None], assignments=own)

    def _scaled(self, scale: float) -> Epilogue:
        def function(tiles: Arrays, *_: Any) -> Arrays:
            return [(x if scale == 1 else scale * x).astype(self.spec.dtype) for x in tiles]

        return Epilogue(function)

    def _multiply(
        self, x: MaybeQuantized, factor: jax.Array, perm: Permutation, scale: float = 1
    ) -> jax.Array:
        """Returns `scale * x[token] @ factor[expert].T` for each row."""
        dtype, epilogue = self.spec.dtype, self._scaled(scale)
        return self._kernels.gather_gemm(dequantize(x, dtype), [factor], perm, epilogue, dtype)[0]

    def _project(
        self, x: MaybeQuantized, a: jax.Array | None, perm: Permutation, scale: float
    ) -> jax.Array | None:
        return None if a is None else self._multiply(x, a, perm, scale)

    def _pull_back(
        self, dy: MaybeQuantized, factor: jax.Array, perm: Permutation, scale: float
    ) -> jax.Array:
        """Returns `scale * dy[token] @ factor[expert]` for each row, and zeros in the padding."""
        dtype, epilogue = self.spec.dtype, self._scaled(scale)
        return self._kernels.gather_dgrad(dequantize(dy, dtype), factor, perm, epilogue, dtype)[0]

    def _zero_in_padding(self, rows: jax.Array) -> jax.Array:
        perm = self.routing.perm
        return jnp.where((perm.experts < perm.num_experts)[:, None], rows, 0)

    def _rows(self, values: jax.Array) -> WgradOperand:
        return WgradOperand(values, by_token=False, format=None)

    def _tokens(self, values: MaybeQuantized) -> WgradOperand:
        return WgradOperand(dequantize(values, self.spec.dtype), by_token=True, format=None)

    def _gradient(
        self, name: str, cotangent: WgradOperand, activation: WgradOperand
    ) -> dict[str, jax.Array]:
        """Returns the gradient of the factor `name` under that name, or nothing if it is frozen."""
        if name not in self.spec.trainable:
            return {}
        dtypes = self.spec.dtype, getattr(self.weights, name).dtype
        return {name: self._kernels.wgrad(cotangent, activation, self.routing.perm, *dtypes)}
