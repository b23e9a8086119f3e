"""`ExpertWeights`, with or without an adapter, the checks on it, and quantizing it."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmoe.activations import Activation, is_gated
from jmoe.quant.array import QuantizedArray
from jmoe.quant.fused import fused_set, quantize_fused
from jmoe.quant.operands import MaybeQuantized
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import check_static_scale
from jmoe.utils.checks import check_array, check_float_dtype, check_floats, known_values
from jmoe.utils.display import brief_repr
from jmoe.utils.tracing import standard_promotion

MATRICES = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")
STATIC_SCALES = ("input_scale", "hidden_scale")
LORA_FACTORS = ("gate_up_lora_a", "gate_lora_b", "up_lora_b", "down_lora_a", "down_lora_b")
LORA_SCALES = ("gate_up_lora_scale", "down_lora_scale")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """The weights of E experts, as a pytree. An expert computes `down @ act(gate @ x, up @ x)`.

    H is the hidden size and I the intermediate size. Matrices are `[expert, out, in]`, as in
    PyTorch, and each is floats or a `QuantizedArray`.

    Attributes:
      gate: `[E, I, H]`, or `None` for ungated experts.
      up: `[E, I, H]`.
      down: `[E, H, I]`.
      gate_bias: `[E, I]`, optional.
      up_bias: `[E, I]`, optional.
      down_bias: `[E, H]`, optional.
      input_scale: `[E]`, optional: the static scale of the input, under a recipe whose activations
        are per tensor or NVFP4. A token is quantized once for all experts, with the largest.
      hidden_scale: `[E]`, optional: the static scale of each expert's hidden activation.

    Example:
      >>> import jax.numpy as jnp
      >>> import jmoe
      >>> e, i, h = 4, 16, 8
      >>> weights = jmoe.ExpertWeights(
      ...     gate=jnp.ones((e, i, h)), up=jnp.ones((e, i, h)), down=jnp.ones((e, h, i))
      ... )
      >>> weights.down.shape
      (4, 8, 16)
    """

    gate: jax.Array | QuantizedArray | None = None
    up: jax.Array | QuantizedArray
    down: jax.Array | QuantizedArray
    gate_bias: jax.Array | None = None
    up_bias: jax.Array | None = None
    down_bias: jax.Array | None = None
    input_scale: jax.Array | None = None
    hidden_scale: jax.Array | None = None

    __repr__ = brief_repr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class AdaptedWeights(ExpertWeights):
    """Experts with a LoRA adapter of rank r, under which a matrix W acts as `W + scale * B @ A`.

    Gate and up share their A, as in PEFT. A matrix whose B is `None` has no adapter.

    Attributes:
      gate_up_lora_a: `[E, r, H]`.
      gate_lora_b, up_lora_b: `[E, I, r]`.
      down_lora_a: `[E, r, I]`.
      down_lora_b: `[E, H, r]`.
      gate_up_lora_scale, down_lora_scale: Usually `alpha / r`.
    """

    gate_up_lora_a: jax.Array | None = None
    gate_lora_b: jax.Array | None = None
    up_lora_b: jax.Array | None = None
    down_lora_a: jax.Array | None = None
    down_lora_b: jax.Array | None = None
    gate_up_lora_scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    down_lora_scale: float = dataclasses.field(default=1.0, metadata={"static": True})


def lora_of(weights: ExpertWeights, matrix: str) -> tuple[jax.Array, jax.Array, float] | None:
    """Returns A, B and the scale of one of the `MATRICES`, or `None` if it has no adapter."""
    if (b := getattr(weights, f"{matrix}_lora_b", None)) is None:
        return None
    owner = "down" if matrix == "down" else "gate_up"
    return getattr(weights, f"{owner}_lora_a"), b, getattr(weights, f"{owner}_lora_scale")


class WeightCodes(NamedTuple):
    """The codes of float matrices, by name, which a GEMM then need not make for itself.

    Attributes:
      forward: What the forward GEMMs read.
      dgrad: What the GEMMs of the inputs' gradients read, where that is something else.
    """

    forward: dict[str, Any]
    dgrad: dict[str, Any]


def matrices(weights: ExpertWeights) -> dict[str, MaybeQuantized]:
    """Returns the matrices that are present, by name."""
    return {name: w for name in MATRICES if (w := getattr(weights, name)) is not None}


def fused_matrices(weights: ExpertWeights) -> list[dict[str, MaybeQuantized]]:
    """Returns the matrices that are present, by name, in one dict for each fused set."""
    sets: dict[tuple[str, ...], dict[str, MaybeQuantized]] = {}
    for name, w in matrices(weights).items():
        sets.setdefault(fused_set(name), {})[name] = w
    return list(sets.values())


def float_fields(weights: ExpertWeights) -> frozenset[str]:
    """Returns the names of the fields that can have a gradient: floats that are no scales."""
    present = {name: getattr(weights, name, None) for name in MATRICES + BIASES + LORA_FACTORS}
    return frozenset(n for n, w in present.items() if not isinstance(w, QuantizedArray | None))


def check_stored_format(name: str, w: MaybeQuantized, recipe: Recipe) -> None:
    """Requires a quantized matrix to be in the recipe's format, since it is never requantized."""
    if isinstance(w, QuantizedArray) and recipe.weights not in (None, w.format):
        raise ValueError(
            f"{name} holds codes in format '{w.format}', but recipe '{recipe}' asks for "
            f"'{recipe.weights}'; use a recipe with the stored format, or dequantize first"
        )


def check_matrix(
    name: str, w: MaybeQuantized, shape: tuple[int | str, ...], recipe: Recipe
) -> None:
    """Requires a matrix of `shape`, as floats or in the recipe's format. A string is any size."""
    if not isinstance(w, QuantizedArray):
        check_floats(name, w, shape)
    else:
        check_array(name, jax.ShapeDtypeStruct(w.shape, jnp.float32), shape)
        check_stored_format(name, w, recipe)
    if 0 in w.shape:
        raise ValueError(f"{name} has shape {list(w.shape)}; every size must be at least 1")


def check_weights(
    weights: ExpertWeights,
    hidden_size: int,
    activation: Activation,
    recipe: Recipe,
    slot_experts: jax.Array | None = None,
) -> None:
    """Requires weights that fit each other, the tokens, the activation and the recipe.

    A slot that `slot_experts` marks as dead may hold any values.
    """
    if not isinstance(weights, ExpertWeights):
        raise TypeError(
            f"weights must be a jmoe.ExpertWeights(gate=, up=, down=), not {type(weights).__name__}"
        )
    if is_gated(activation) and weights.gate is None:
        raise ValueError(
            f"activation {activation!r} is gated, but weights.gate is None; "
            "pass a gate, or an ungated activation such as 'relu2'"
        )
    if not is_gated(activation) and not (weights.gate is None and weights.gate_bias is None):
        raise ValueError(
            f"activation {activation!r} is ungated, but the weights have a gate; "
            "leave it out, or use a gated activation such as 'swiglu'"
        )
    check_matrix("weights.up", weights.up, ("E", "I", hidden_size), recipe)
    e, i, h = weights.up.shape
    for name, w in matrices(weights).items():
        check_matrix(f"weights.{name}", w, (e, h, i) if name == "down" else (e, i, h), recipe)
        if lora := lora_of(weights, name):
            check_floats(f"the LoRA A of {name}", lora[0], (e, "r", w.shape[2]))
            check_floats(f"the LoRA B of {name}", lora[1], (e, w.shape[1], lora[0].shape[1]))
    shapes = (e, i), (e, i), (e, h), (e,), (e,)
    for name, shape in zip(BIASES + STATIC_SCALES, shapes, strict=True):
        if (value := getattr(weights, name)) is not None:
            check_floats(f"weights.{name}", value, shape)
            if name in STATIC_SCALES:
                check_static_scale(
                    f"weights.{name}", _live(value, slot_experts), recipe.activations
                )


def _live(scales: jax.Array, slot_experts: jax.Array | None) -> jax.Array:
    """Returns the scales `[E]` of the slots that are not dead, or all if the values are traced."""
    experts = None if slot_experts is None else known_values(slot_experts)
    if experts is None or (values := known_values(scales)) is None or experts.shape != values.shape:
        return scales
    return cast(jax.Array, values[experts >= 0])  # Left as NumPy, so that it is never traced.


@standard_promotion()
def compute_dtype(dtype: DTypeLike | None, x: jax.Array, *weights: MaybeQuantized) -> np.dtype:
    """Returns `dtype` if given, else the promotion of `x` and the float matrices, as in Flax."""
    if dtype is None:
        floats = [w.dtype for w in (x, *weights) if not isinstance(w, QuantizedArray)]
        dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, floats))
    check_float_dtype("dtype", dtype)
    return jax.dtypes.canonicalize_dtype(dtype)


def change_recipe(weights: ExpertWeights, old: Recipe, new: Recipe) -> ExpertWeights:
    """Checks that weights suit a recipe, and drops static scales made for another format."""
    for name, w in matrices(weights).items():
        check_stored_format(name, w, new)
    if new.activations == old.activations:
        return weights
    no_scales: dict[str, Any] = dict.fromkeys(STATIC_SCALES)
    return dataclasses.replace(weights, **no_scales)


def quantize_weights(weights: ExpertWeights, recipe: Recipe) -> ExpertWeights:
    """Quantizes the matrices that are still floats to `recipe.weights`."""
    if (format := recipe.weights) is None:
        raise ValueError(
            f"recipe '{recipe}' has no format for weights; pass one that has, such as 'fp8_block'"
        )
    changes: dict[str, Any] = {}
    for fused in fused_matrices(weights):
        if floats := {n: w for n, w in fused.items() if not isinstance(w, QuantizedArray)}:
            changes |= zip(floats, quantize_fused(list(floats.values()), format), strict=True)
    return dataclasses.replace(weights, **changes)


def dequantize_weights(weights: ExpertWeights, dtype: DTypeLike) -> ExpertWeights:
    """Replaces the quantized matrices by floats of `dtype`."""
    quantized = {n: w for n, w in matrices(weights).items() if isinstance(w, QuantizedArray)}
    changes: dict[str, Any] = {name: w.dequantize(dtype) for name, w in quantized.items()}
    return dataclasses.replace(weights, **changes)
