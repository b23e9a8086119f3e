"""The experts, one after another."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.activations import GLU, Activation
from jmoe.quant import QuantizedArray, Recipe
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.reference.linear import Linear, as_floats, round_both_ways, round_to
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import known_values
from jmoe.weights import MATRICES, ExpertWeights, compute_dtype, matrices


def fused_moe(
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    *,
    activation: Activation = "swiglu",
    recipe: RecipeLike = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """What `jmoe.fused_moe` computes for the same arguments, as float32.

    With traced ids, it makes room for every slot in every expert.
    """
    dtype = compute_dtype(dtype, x, *matrices(weights).values())
    if routing.expert_ids.size == 0:
        return jnp.zeros(x.shape, jnp.float32)
    room = _room(routing.expert_ids, weights.up.shape[0])
    return _fused_moe(activation, as_recipe(recipe), dtype, room, x, routing, weights)


def _room(expert_ids: jax.Array, num_experts: int) -> int:
    """The rows that the busiest expert needs, rounded up so that few sizes are compiled."""
    ids = known_values(expert_ids)
    if ids is None:
        return expert_ids.size
    return 64 * math.ceil(np.bincount(ids[(ids >= 0) & (ids < num_experts)]).max(initial=1) / 64)


def _rows_of(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _fused_moe(
    activation: Activation,
    recipe: Recipe,
    dtype: np.dtype,
    room: int,
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
) -> jax.Array:
    num_experts, k = weights.up.shape[0], routing.expert_ids.shape[-1]
    ids, slot_weights = routing.expert_ids.reshape(-1), routing.weights.reshape(-1, 1)
    routed = ((ids >= 0) & (ids < num_experts)).reshape(-1, k).any(axis=1, keepdims=True)
    tokens = round_to(jnp.where(routed, x.reshape(-1, x.shape[-1]), 0).astype(jnp.float32), dtype)
    static = None if weights.input_scale is None else weights.input_scale.max()
    tokens = round_both_ways(recipe.activations, None, tokens, static)

    def product(name: str, expert: Any, rows: jax.Array, factor: jax.Array) -> jax.Array:
        is_frozen, is_down = isinstance(getattr(weights, name), QuantizedArray), name == "down"
        linear = Linear(
            recipe, dtype, is_frozen, rounds_input=is_down, rounds_cotangent=not is_down
        )
        return linear(rows, expert[name], factor, expert["hidden_scale"] if is_down else None)

    def add_expert(y: jax.Array, step: Any) -> tuple[jax.Array, None]:
        index, expert = step
        (slots,) = jnp.nonzero(ids == index, size=room, fill_value=len(ids))
        rows, weight = _rows_of(tokens, slots // k), _rows_of(slot_weights, slots).astype("float32")
        ones = jnp.ones_like(weight)
        before, after = (weight, ones) if routing.weigh_inputs else (ones, weight)
        arguments = [
            before * round_to(product(name, expert, rows, ones), dtype) + expert[f"{name}_bias"]
            for name in ("gate", "up")
            if name in expert
        ]
        hidden = jnp.where((slots < len(ids))[:, None], _activate(activation, *arguments), 0)
        output = (
            product("down", expert, round_to(hidden, dtype), after) + after * expert["down_bias"]
        )
        return y.at[slots // k].add(output, mode="drop"), None

    experts: dict[str, Any] = {name: as_floats(w) for name, w in matrices(weights).items()}
    for name in MATRICES:
        bias = getattr(weights, f"{name}_bias")
        experts[f"{name}_bias"] = jnp.zeros(num_experts) if bias is None else as_floats(bias)
    experts["hidden_scale"] = weights.hidden_scale
    y, _ = lax.scan(add_expert, jnp.zeros_like(tokens), (jnp.arange(num_experts), experts))
    return jnp.where(routed, round_both_ways(None, recipe.gradients, y, None), 0).reshape(x.shape)


_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": lambda x: x * (1 + lax.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}
_GATED = {
    "swiglu": GLU("silu"),
    "geglu": GLU("gelu"),
    "geglu_tanh": GLU("gelu_tanh"),
    "gpt_oss": GLU("silu", limit=7, alpha=1.702, up_offset=1),
}


def _activate(activation: Activation, *arguments: jax.Array) -> jax.Array:
    if isinstance(activation, str):
        activation = _GATED.get(activation) or _FUNCTIONS[activation]
    if type(activation) is not GLU:  # A subclass of GLU is a custom activation too.
        return activation(*arguments)
    (gate, up), limit = arguments, activation.limit or math.inf
    if activation.clamp == "before":
        gate = jnp.where(gate <= limit, gate, limit)
    gate = _FUNCTIONS[activation.function](activation.alpha * gate) / activation.alpha
    if activation.clamp == "after":
        gate = jnp.where(gate <= limit, gate, limit)
    return gate * (jnp.where(jnp.abs(up) <= limit, up, jnp.sign(up) * limit) + activation.up_offset)


def grouped_matmul(
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    group_sizes: jax.Array,
    *,
    recipe: RecipeLike = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """What `jmoe.grouped_matmul` computes for the same arguments, as float32."""
    recipe, dtype = as_recipe(recipe), compute_dtype(dtype, x, w)
    if len(x) == 0:
        return jnp.zeros((0, w.shape[1]), jnp.float32)
    linear = Linear(
        recipe, dtype, isinstance(w, QuantizedArray), rounds_input=False, rounds_cotangent=True
    )
    positions, sizes = jnp.arange(len(x)), jnp.asarray(group_sizes)
    rows = round_to(jnp.where(positions[:, None] < sizes.sum(), x, 0).astype(jnp.float32), dtype)
    rows = round_both_ways(recipe.activations, None, rows, None)

    def add_group(y: jax.Array, group: Any) -> tuple[jax.Array, None]:
        matrix, start, size = group
        indices = jnp.where(positions < size, start + positions, len(x))
        output = linear(_rows_of(rows, indices), matrix, jnp.ones((len(x), 1), jnp.float32))
        return y.at[indices].add(output, mode="drop"), None

    zeros = jnp.zeros((len(x), w.shape[1]), jnp.float32)
    return lax.scan(add_group, zeros, (as_floats(w), jnp.cumsum(sizes) - sizes, sizes))[0]
