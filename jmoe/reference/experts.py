"""The reference for the experts, which runs them one after another."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.activations import GLU, Activation
from jmoe.quant import QuantizedArray, Recipe
from jmoe.quant.fused import fused_set
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.reference.linear import Linear, as_floats, matmul, round_both_ways, round_to
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import known_values
from jmoe.weights import MATRICES, ExpertWeights, compute_dtype, lora_of, matrices

_Expert = dict[str, jax.Array]  # Float arrays by the names of the fields of `ExpertWeights`.


@jax.transfer_guard("allow")
def fused_moe(
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    *,
    activation: Activation = "swiglu",
    recipe: RecipeLike = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes what `jmoe.fused_moe` computes, plainly and in float32.

    If the ids are traced, every expert is run on `T * k` rows, since any expert might get them all.

    Args:
      x: The tokens, `[..., H]`.
      routing: Each token's expert ids and weights, `[..., k]`.
      weights: The experts' weights.
      activation, recipe: As in `jmoe.fused_moe`.
      dtype: The dtype that intermediate values are rounded to. `None` promotes the dtypes of `x`
        and the float matrices.

    Returns:
      Each token's weighted sum of its experts' outputs, float32 `[..., H]`.

    Example:
      >>> up, down = np.float32([[[1]], [[1]]]), np.float32([[[10]], [[100]]])
      >>> weights = jmoe.ExpertWeights(up=up, down=down)  # Two experts, with H = I = 1.
      >>> routing = jmoe.Routing(np.array([[0, 1]]), np.float32([[0.5, 0.25]]))
      >>> jmoe.reference.fused_moe(np.float32([[2]]), routing, weights, activation="relu").tolist()
      [[60.0]]
    """
    dtype = compute_dtype(dtype, x, *matrices(weights).values())
    if routing.expert_ids.size == 0:
        return jnp.zeros(x.shape, jnp.float32)
    num_rows = _rows_needed(routing.expert_ids, weights.up.shape[0])
    return _fused_moe(activation, as_recipe(recipe), dtype, num_rows, x, routing, weights)


def _rows_needed(expert_ids: jax.Array, num_experts: int) -> int:
    """Returns the number of rows of the busiest expert, rounded up so that few sizes compile."""
    ids = known_values(expert_ids)
    if ids is None:
        return expert_ids.size
    return 64 * math.ceil(np.bincount(ids[(ids >= 0) & (ids < num_experts)]).max(initial=1) / 64)


def _rows_of(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `x[indices]`, with a row of zeros for each index past the end."""
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _fused_moe(
    activation: Activation,
    recipe: Recipe,
    dtype: np.dtype,
    num_rows: int,
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
) -> jax.Array:
    """Scans over the experts, each with its rows padded with zeros to `num_rows`."""
    num_experts, k = weights.up.shape[0], routing.expert_ids.shape[-1]
    ids, routing_weights = routing.expert_ids.reshape(-1), routing.weights.reshape(-1, 1)
    routed = ((ids >= 0) & (ids < num_experts)).reshape(-1, k).any(axis=1, keepdims=True)
    tokens = round_to(jnp.where(routed, x.reshape(-1, x.shape[-1]), 0).astype(jnp.float32), dtype)
    static = None if weights.input_scale is None else weights.input_scale.max()
    # A token is quantized once for all of its experts, and so is the cotangent of its output.
    tokens = round_both_ways(recipe.activations, None, tokens, static)
    masters = [n for n, w in matrices(weights).items() if not isinstance(w, QuantizedArray)]

    def gemm(name: str, expert: _Expert, rows: jax.Array, factor: jax.Array) -> jax.Array:
        """Returns `factor * (rows @ expert[name].T)`, rounded as the recipe prescribes."""
        is_frozen, is_down = isinstance(getattr(weights, name), QuantizedArray), name == "down"
        linear = Linear(
            recipe, dtype, is_frozen, rounds_input=is_down, rounds_cotangent=not is_down
        )
        static = expert.get("hidden_scale") if is_down else None
        partner = next((expert[n] for n in fused_set(name) if n != name and n in masters), None)
        return linear(rows, expert[name], factor, static, partner)

    def adapter(name: str, expert: _Expert, rows: jax.Array) -> jax.Array | float:
        """Returns `scale * rows @ A.T @ B.T`, which no recipe rounds, or 0 without an adapter."""
        if (lora := lora_of(weights, name)) is None:
            return 0.0
        a, b = (round_to(expert[f"{name}_{factor}"], dtype) for factor in "ab")
        return matmul(round_to(lora[2] * matmul(rows, a.T), dtype), b.T)

    def first_gemm(name: str, expert: _Expert, rows: jax.Array, ones: jax.Array) -> jax.Array:
        result = round_to(gemm(name, expert, rows, ones), dtype)
        if lora_of(weights, name) is None:
            return result
        return round_to(result + round_to(jnp.asarray(adapter(name, expert, rows)), dtype), dtype)

    def add_expert(y: jax.Array, step: tuple[jax.Array, _Expert]) -> tuple[jax.Array, None]:
        """Adds one expert's weighted outputs to the rows of its tokens in `y [T, H]`."""
        index, expert = step
        (assignments,) = jnp.nonzero(ids == index, size=num_rows, fill_value=len(ids))
        rows = _rows_of(tokens, assignments // k)
        weight = _rows_of(routing_weights, assignments).astype(jnp.float32)
        ones = jnp.ones_like(weight)
        input_weight, output_weight = (weight, ones) if routing.weigh_inputs else (ones, weight)
        gate_up = [
            input_weight * first_gemm(name, expert, rows, ones) + expert[f"{name}_bias"]
            for name in ("gate", "up")
            if name in expert
        ]
        hidden = jnp.where((assignments < len(ids))[:, None], _activate(activation, *gate_up), 0)
        hidden = round_to(hidden, dtype)
        output = gemm("down", expert, hidden, output_weight)
        output += output_weight * (expert["down_bias"] + adapter("down", expert, hidden))
        return y.at[assignments // k].add(output, mode="drop"), None

    experts: _Expert = {name: as_floats(w) for name, w in matrices(weights).items()}
    for name in MATRICES:
        bias = getattr(weights, f"{name}_bias")
        experts[f"{name}_bias"] = jnp.zeros(num_experts) if bias is None else as_floats(bias)
        if lora := lora_of(weights, name):
            experts[f"{name}_a"], experts[f"{name}_b"] = map(as_floats, lora[:2])
    if weights.hidden_scale is not None:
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
    """Applies an activation to `(gate, up)` or `(up)`, by formulas of its own if it is built in."""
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
    return gate * (
        jnp.where(jnp.abs(up) <= limit, up, jnp.copysign(limit, up)) + activation.up_offset
    )


@jax.transfer_guard("allow")
def grouped_matmul(
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    group_sizes: jax.Array,
    *,
    recipe: RecipeLike = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes what `jmoe.grouped_matmul` computes, plainly and in float32.

    Args:
      x: The rows, `[M, K]`. Rows past the last group give zeros.
      w: One matrix for each group, `[E, N, K]`.
      group_sizes: Integers `[E]`, the number of consecutive rows in each group.
      recipe, dtype: As in `jmoe.reference.fused_moe`.

    Returns:
      float32 `[M, N]`, in which the rows of group e are `rows @ w[e].T`.

    Example:
      >>> x, w = np.float32([[1], [2], [3]]), np.float32([[[10]], [[100]]])
      >>> jmoe.reference.grouped_matmul(x, w, np.array([2, 1])).tolist()
      [[10.0], [20.0], [300.0]]
    """
    recipe, dtype = as_recipe(recipe), compute_dtype(dtype, x, w)
    if len(x) == 0:
        return jnp.zeros((0, w.shape[1]), jnp.float32)
    linear = Linear(
        recipe, dtype, isinstance(w, QuantizedArray), rounds_input=False, rounds_cotangent=True
    )
    positions, sizes = jnp.arange(len(x)), jnp.asarray(group_sizes)
    rows = round_to(jnp.where(positions[:, None] < sizes.sum(), x, 0).astype(jnp.float32), dtype)
    rows = round_both_ways(recipe.activations, None, rows, None)

    def add_group(y: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        matrix, start, size = group
        indices = jnp.where(positions < size, start + positions, len(x))
        output = linear(_rows_of(rows, indices), matrix, jnp.ones((len(x), 1), jnp.float32))
        return y.at[indices].add(output, mode="drop"), None

    zeros = jnp.zeros((len(x), w.shape[1]), jnp.float32)
    return lax.scan(add_group, zeros, (as_floats(w), jnp.cumsum(sizes) - sizes, sizes))[0]
