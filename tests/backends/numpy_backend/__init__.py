"""A backend that is written from outside, against the contract alone: NumPy behind a callback.

It shows that the contract is data only. It reads a `GLU`'s fields, and never calls into JAX from
the host. It serves and trains with float or quantized weights, and does not quantize activations.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.activations import GLU
from jmoe.backends.base import Backend, Gradients, Residuals
from jmoe.quant.operands import dequantize, quantize_fused_lazily
from jmoe.weights import BIASES, fused_matrices


def create(context):
    return NumpyBackend()


@dataclasses.dataclass(frozen=True)
class NumpyBackend(Backend):
    features = frozenset({"bias", "weigh_inputs"})

    def unsupported_reason(self, spec):
        if spec.recipe.activations or spec.recipe.gradients:
            return "it quantizes only weights"
        is_silu = type(spec.activation) is GLU and spec.activation.function == "silu"
        if not (is_silu or spec.activation in ("relu2", None)):
            return "it has only silu gates and relu2"
        return None

    def forward(self, spec, x, routing, weights, slot_experts):
        (num_tokens, k), shape = routing.expert_ids.shape, weights.up.shape
        assert shape == (spec.num_experts, spec.intermediate_size, spec.hidden_size)
        assert (k, x.dtype) == (spec.k, spec.dtype)
        assert num_tokens <= spec.num_tokens
        arguments = x, routing.expert_ids, routing.weights, _as_floats(spec, weights)
        y = _on_host(_forward, spec, jax.ShapeDtypeStruct(x.shape, jnp.float32), *arguments)
        return y, Residuals(x, routing) if spec.training else None

    def backward(self, spec, residuals, weights, slot_experts, dy):
        x, routing = residuals
        types = Gradients(
            jax.ShapeDtypeStruct(x.shape, jnp.float32),
            jax.ShapeDtypeStruct(routing.weights.shape, jnp.float32),
            {name: jax.eval_shape(lambda w: w, getattr(weights, name)) for name in spec.trainable},
        )
        arguments = x, routing.expert_ids, routing.weights, _as_floats(spec, weights), dy
        return _on_host(_backward, spec, types, *arguments)


def _as_floats(spec, weights):
    """Returns the arrays by name, with the matrices rounded as the recipe says."""
    rounded = {
        name: dequantize(w, spec.dtype)
        for fused in fused_matrices(weights)
        for name, w in zip(
            fused, quantize_fused_lazily(list(fused.values()), spec.recipe.weights), strict=True
        )
    }
    return rounded | {name: b for name in BIASES if (b := getattr(weights, name)) is not None}


def _on_host(function, spec, types, x, ids, *others):
    @functools.wraps(function)
    def in_float64(x, ids, *others):
        x, *others = jax.tree.map(lambda a: np.asarray(a).astype(np.float64), (x, *others))
        results = function(spec, x, np.asarray(ids), *others)
        return jax.tree.map(lambda a, like: a.astype(like.dtype), results, types)

    return jax.pure_callback(in_float64, types, x, ids, *others, vmap_method="sequential")


def _activate(activation, up, gate=None):
    """Applies the activation. It takes complex numbers too, for `_slope`."""
    if activation == "relu2":
        return np.where(up.real > 0, up * up, 0)
    limit = activation.limit or np.inf

    def capped(x):
        return np.where(x.real > limit, limit, x)

    gate = capped(gate) if activation.clamp == "before" else gate
    gate = gate / (1 + np.exp(-activation.alpha * gate))
    gate = capped(gate) if activation.clamp == "after" else gate
    return gate * (-capped(-capped(up)) + activation.up_offset)


def _slope(activation, inputs, name):
    """Differentiates the activation with respect to one input, by a complex step."""
    return _activate(activation, **inputs | {name: inputs[name] + 1e-30j}).imag * 1e30


def _experts(spec, x, ids, routing_weights, weights):
    """Yields each expert's id, assignments and weights, and the stages of its forward pass."""
    assert ((ids >= -1) & (ids < spec.num_experts)).all()
    for e in np.unique(ids[ids >= 0]):
        chosen, w = np.nonzero(ids == e), {name: array[e] for name, array in weights.items()}
        weight = routing_weights[chosen][:, None]
        before, after = (weight, 1) if "weigh_inputs" in spec.features else (1, weight)
        rows = before * x[chosen[0]]
        # Like every backend, it rounds these to the dtype, which decides the side of a clamp.
        inputs = {
            n: (rows @ w[n].T).astype(spec.dtype).astype(float) + w.get(f"{n}_bias", 0)
            for n in ("gate", "up")
            if n in w
        }
        hidden = _activate(spec.activation, **inputs)
        output = hidden @ w["down"].T + w.get("down_bias", 0)
        yield e, chosen, w, (before, after), (rows, inputs, hidden, output)


def _forward(spec, x, ids, routing_weights, weights):
    y = np.zeros(x.shape)
    for _, chosen, _, (_, after), stages in _experts(spec, x, ids, routing_weights, weights):
        np.add.at(y, chosen[0], after * stages[-1])
    return y


def _backward(spec, x, ids, routing_weights, weights, dy):
    dx, d_routing_weights = np.zeros(x.shape), np.zeros(ids.shape)
    dw = {name: np.zeros(weights[name].shape) for name in spec.trainable}
    for e, chosen, w, (before, after), stages in _experts(spec, x, ids, routing_weights, weights):
        (rows, inputs, hidden, output), tokens = stages, chosen[0]
        d_output = after * dy[tokens]
        d_hidden = d_output @ w["down"]
        d_inputs = {name: d_hidden * _slope(spec.activation, inputs, name) for name in inputs}
        d_rows = sum(d @ w[name] for name, d in d_inputs.items())
        np.add.at(dx, tokens, before * d_rows)
        terms = d_rows * x[tokens] if "weigh_inputs" in spec.features else dy[tokens] * output
        d_routing_weights[chosen] = terms.sum(axis=1)
        for name, d in (d_inputs | {"down": d_output}).items():
            found = {name: d.T @ (hidden if name == "down" else rows), f"{name}_bias": d.sum(0)}
            for field in found.keys() & dw.keys():
                dw[field][e] = found[field]
    return Gradients(dx, d_routing_weights, dw)
