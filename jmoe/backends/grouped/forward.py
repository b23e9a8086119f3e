"""The forward pass of `GroupedMlp`: one GEMM for gate and up, and one for down.

The first GEMM gathers each row's token, and applies the activation in its epilogue. The second
applies the bias and the routing weight in its epilogue, and sums each token's rows.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jmoe.activations import as_function
from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped.base import BiasAndWeight, Epilogue, GroupedGemm, Stage
from jmoe.backends.grouped.permute import Permutation, SortedRouting
from jmoe.backends.grouped.quantizer import Quantizer
from jmoe.quant.formats import is_per_tensor
from jmoe.quant.operands import (
    MaybeQuantized,
    Operand,
    View,
    quantize_fused_lazily,
    quantize_lazily,
)
from jmoe.weights import ExpertWeights, matrices

Arrays = list[jax.Array]
Biases = Sequence[jax.Array | None]


def fused_mlp(
    gemm: GroupedGemm,
    spec: ExpertsSpec,
    x: MaybeQuantized,
    routing: SortedRouting,
    weights: ExpertWeights,
) -> tuple[jax.Array, Arrays] | None:
    """Runs `gate_up` and `down` as one step, or returns `None` if `gemm` cannot fuse them.

    Returns:
      The result of `down`, and the second result of `gate_up`.
    """
    stages = gate_up_stage(gemm, spec, routing, weights), _down_stage(gemm, spec, routing, weights)
    with jax.named_scope("mlp"):
        fused = gemm.fused_mlp(x, *stages, routing.perm, spec.dtype)
    if fused is None:
        return None
    y, (_, saved) = fused
    return y, saved


@jax.named_scope("gate_up")
def gate_up(
    gemm: GroupedGemm,
    spec: ExpertsSpec,
    x: MaybeQuantized,
    routing: SortedRouting,
    weights: ExpertWeights,
) -> tuple[MaybeQuantized, Arrays]:
    """Multiplies each row's token by its expert's gate and up, and applies the activation.

    Returns:
      The hidden activation `[M, I]`, which `gemm` may already have quantized. And, in training,
      the results of the gate and up GEMMs before their biases, each `[M, I]`.
    """
    operands, epilogue = gate_up_stage(gemm, spec, routing, weights)
    hidden, saved = gemm.gather_gemm(x, operands, routing.perm, epilogue, spec.dtype)
    return hidden, saved


@jax.named_scope("down")
def down(
    gemm: GroupedGemm,
    spec: ExpertsSpec,
    hidden: MaybeQuantized,
    routing: SortedRouting,
    weights: ExpertWeights,
    slot_experts: jax.Array | None,
) -> jax.Array:
    """Multiplies `hidden [M, I]` by down, and returns each token's weighted sum `[T, H]`."""
    (operand,), epilogue = _down_stage(gemm, spec, routing, weights)
    hidden = quantize_hidden(spec, hidden, routing.perm, weights, slot_experts)
    return gemm.gemm_combine(hidden, operand, routing.perm, epilogue, spec.dtype)


def quantize_hidden(
    spec: ExpertsSpec,
    hidden: MaybeQuantized,
    perm: Permutation,
    weights: ExpertWeights,
    slot_experts: jax.Array | None,
) -> MaybeQuantized:
    """Rounds the hidden activation `[M, I]` as the down projection reads it."""
    format, static_scales = spec.recipe.activations, weights.hidden_scale
    return Quantizer(spec.amax_axes).rows(hidden, format, perm, static_scales, slot_experts)


def forward_weight(gemm: GroupedGemm, spec: ExpertsSpec, w: MaybeQuantized | View) -> Operand:
    """Prepares a matrix `[E, N, K]` for a forward GEMM, which contracts K."""
    if isinstance(w, View):
        if gemm.reads_views and spec.recipe.weights is None:
            return w
        w = w.copy()
    return quantize_lazily(w, spec.recipe.weights)


def input_names(weights: ExpertWeights) -> list[str]:
    """Returns the names of the matrices that multiply the tokens: gate, if there is one, and up."""
    return [name for name in matrices(weights) if name != "down"]


def input_biases(weights: ExpertWeights) -> Biases:
    """Returns the bias `[E, I]`, or `None`, of each of `input_names`."""
    return [getattr(weights, f"{name}_bias") for name in input_names(weights)]


def preactivations(spec: ExpertsSpec, tiles: Arrays, weight: jax.Array, biases: Biases) -> Arrays:
    """Returns the activation's arguments, from float32 tiles of the gate and up GEMMs.

    A GEMM is linear, so a routing weight on its input can be applied to its result.
    """
    scaled = [weight * tile for tile in tiles] if "weigh_inputs" in spec.features else tiles
    return [tile if b is None else tile + b for tile, b in zip(scaled, biases, strict=True)]


def activate(spec: ExpertsSpec, *arguments: jax.Array) -> jax.Array:
    """Applies the activation, checks that it is elementwise, and returns float32."""
    assert spec.activation is not None
    function = as_function(spec.activation)
    hidden = function(*arguments)
    if getattr(hidden, "shape", None) != arguments[0].shape:
        raise ValueError(
            f"activation {function!r} must be elementwise, and return one array in "
            "the shape of its arguments"
        )
    return hidden.astype(jnp.float32)


def gate_up_stage(
    gemm: GroupedGemm, spec: ExpertsSpec, routing: SortedRouting, weights: ExpertWeights
) -> Stage:
    """Returns the operands of the first GEMM, and the epilogue that applies the activation."""

    def epilogue(tiles: Arrays, weight: jax.Array, biases: Biases) -> tuple[jax.Array, Arrays]:
        # The activation reads the tiles as they are saved, so that the backward pass finds each
        # value on the same side of every clamp.
        saved = [tile.astype(spec.dtype) for tile in tiles]
        tiles = [tile.astype(jnp.float32) for tile in saved]
        hidden = activate(spec, *preactivations(spec, tiles, weight, biases))
        return hidden.astype(spec.dtype), saved if spec.training else []

    format = spec.recipe.activations
    is_by_row = format and not is_per_tensor(format) and weights.hidden_scale is None
    inputs = [forward_weight(gemm, spec, getattr(weights, name)) for name in input_names(weights)]
    return Stage(
        quantize_fused_lazily(inputs, spec.recipe.weights),
        Epilogue(
            epilogue, routing.row_weights, input_biases(weights), format if is_by_row else None
        ),
    )


def _down_stage(
    gemm: GroupedGemm, spec: ExpertsSpec, routing: SortedRouting, weights: ExpertWeights
) -> Stage:
    function = BiasAndWeight(weighs="weigh_inputs" not in spec.features)
    epilogue = Epilogue(function, routing.row_weights, weights.down_bias)
    return Stage([forward_weight(gemm, spec, weights.down)], epilogue)
