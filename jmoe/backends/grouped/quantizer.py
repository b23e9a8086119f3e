"""A recipe applied to grouped products: what is rounded, and along which axis."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal

from jmoe.backends.grouped.base import Backend, Factor
from jmoe.backends.grouped.permute import Layout, sort_by_expert, take
from jmoe.quant import formats
from jmoe.quant.array import FROZEN_CODES, QuantizedArray
from jmoe.quant.blocks import largest_magnitude
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized, Operand, View, deferred
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import encode_rows


@dataclasses.dataclass(frozen=True)
class Products:
    """The static choices behind one call's grouped products.

    Attributes:
      backend: What runs them.
      recipe: The formats of their operands.
      dtype: The dtype of the rows between them.
      alignment, expected_size: As in `Layout`.
      axes: The `shard_map` axes that the call is spread over.
      replica_axes: Those of them that the experts are replicated over.
      num_slots: How many experts all ranks hold together.
    """

    backend: Backend
    recipe: Recipe
    dtype: np.dtype
    alignment: int
    expected_size: int
    axes: tuple[str, ...]
    replica_axes: tuple[str, ...]
    num_slots: int

    def layout(
        self, expert_ids: jax.Array, num_experts: int, most_filled: int | None = None
    ) -> Layout:
        """Sorts the slots as the backend needs them."""
        return sort_by_expert(
            expert_ids,
            num_experts,
            alignment=self.alignment,
            expected_size=self.expected_size,
            most_filled=most_filled,
        )

    def quantize_tokens(
        self,
        x: jax.Array,
        format: Format | None,
        routed: jax.Array,
        static: jax.Array | None = None,
    ) -> MaybeQuantized:
        """Quantizes `[T, K]`. A per-tensor scale covers the `routed [T]` tokens of all ranks."""
        if static is not None:
            static = lax.pmax(static.max(keepdims=True), self.axes)
        return _quantize(x, format, jnp.where(routed, 0, 1), 1, static, self.axes)

    def quantize_rows(
        self,
        x: jax.Array,
        format: Format | None,
        layout: Layout,
        static: jax.Array | None = None,
        owners: jax.Array | None = None,
    ) -> MaybeQuantized:
        """Quantizes `[M, K]`. A per-tensor scale covers one expert's rows, on all its replicas.

        `owners` is the expert in each of this rank's slots, under a placement.
        """
        if owners is not None and static is None:
            experts = owners.at[layout.experts].get(mode="fill", fill_value=self.num_slots)
            return _quantize(x, format, experts, self.num_slots, None, self.axes)
        return _quantize(x, format, layout.experts, layout.num_experts, static, self.replica_axes)

    def forward_weight(self, w: MaybeQuantized | View) -> Operand:
        """A weight for a product that contracts its last axis."""
        if isinstance(w, View):
            if self.backend.reads_views and self.recipe.weights is None:
                return w
            w = w.copy()
        return deferred(w, self.recipe.weights)

    def backward_weight(self, w: MaybeQuantized) -> Operand:
        """A weight for a product that contracts its middle axis."""
        return deferred(w, self._across(self.recipe.weights) or self.recipe.weights)

    def weight_gradient(
        self,
        w: MaybeQuantized,
        cotangent: MaybeQuantized,
        activation: MaybeQuantized,
        layout: Layout,
        *,
        cotangent_by_token: bool,
    ) -> jax.Array | None:
        """The gradient of `w`, or `None` for codes. One factor is by token, the other by row."""
        if isinstance(w, QuantizedArray):
            return None
        return self.backend.weights_gradient(
            Factor(cotangent, cotangent_by_token, self._across(self.recipe.gradients)),
            Factor(activation, not cotangent_by_token, self._across(self.recipe.activations)),
            layout,
            self.dtype,
            w.dtype,
        )

    def _across(self, format: Format | None) -> Format | None:
        """The format turned to the other axis, if the backward pass is quantized at all."""
        return formats.transposed(format) if format and self.recipe.gradients else None


def _quantize(
    x: jax.Array,
    format: Format | None,
    groups: jax.Array,
    num_groups: int,
    static: jax.Array | None,
    axes: tuple[str, ...],
) -> MaybeQuantized:
    if format is None:
        return x
    if static is not None:
        return encode_rows(x, format, static=take(static.astype(jnp.float32), groups))
    if not formats.is_per_tensor(format):
        return encode_rows(x, format)
    # A row that is not finite stays out of the shared scale, and gets a NaN scale of its own.
    amax = largest_magnitude(x, 1)
    finite = jnp.isfinite(amax)
    shared = jnp.zeros(num_groups, jnp.float32)
    shared = lax.pmax(shared.at[groups].max(jnp.where(finite, amax, 0), mode="drop"), axes)
    return encode_rows(x, format, amax=jnp.where(finite, take(shared, groups), jnp.nan))


def primal_values(arguments: Any) -> Any:
    """Unwraps the arguments of a VJP's forward rule, and refuses to differentiate codes."""

    def is_codes(x: Any) -> bool:
        return isinstance(x, QuantizedArray)

    def is_primal(x: Any) -> bool:
        return isinstance(x, CustomVJPPrimal)

    for codes in filter(is_codes, jax.tree.leaves(arguments, is_codes)):
        if any(part.perturbed for part in jax.tree.leaves(codes, is_primal)):
            raise TypeError(FROZEN_CODES)
    return jax.tree.map(lambda primal: primal.value, arguments, is_leaf=is_primal)
