"""How a layer prints: its settings that are not defaults, then one line for each array."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx import reprlib

from jmoe.config import EXTRA_PATHS
from jmoe.nn.extras import Norms
from jmoe.nn.parts import Codes, Experts, Router
from jmoe.norms import PLACES
from jmoe.utils.display import array_type
from jmoe.weights import LORA_FACTORS, LORA_SCALES, ExpertWeights

# The order is fixed here, because a JAX transformation leaves the attributes sorted by name.
_ORDER = (
    *("config", "recipe", "shared_recipe", "backend", "parallel", "dtype", "deterministic"),
    *("router", "experts", "shared", "shared_gate", "latent_in", "latent_out", "norms"),
    *("output_bias", "slot_experts", "rngs"),
)
_PARTS: dict[type, tuple[str, ...]] = {
    Router: (
        *("weight", "bias", "selection_bias"),
        *(path.partition(".")[2] for path in EXTRA_PATHS if path.startswith("router.")),
    ),
    Norms: PLACES,
    Experts: (
        *(field.name for field in dataclasses.fields(ExpertWeights)),
        *LORA_FACTORS,
        *LORA_SCALES,
    ),
}
_DEFAULTS = {"backend": "auto", "deterministic": False}


def condense(items: Iterator[Any], layer: nnx.Module) -> Iterator[Any]:
    """Shortens the lines that Flax would print for a layer.

    Args:
      items: What `nnx.Module.__nnx_repr__` yields: a heading, then one item for each attribute.
      layer: The layer that is being printed.

    Yields:
      The heading, short lines for the attributes of `MoE`, and a subclass's attributes unchanged.
    """
    yield next(items)
    # Lines are yielded only while `items` is running. Once it ends, Flax no longer notices a cycle
    # through an attribute that a subclass has added.
    for index, item in enumerate(items):
        if index == 0:
            yield from (line for name in _ORDER for line in _lines(name, getattr(layer, name)))
        if item.key not in _ORDER:
            yield item


def _lines(name: str, value: Any) -> Iterator[reprlib.Attr]:
    """Yields the lines of one attribute: none for a default, and several for a submodule."""
    if value is None or (name in _DEFAULTS and value == _DEFAULTS[name]):
        return
    if type(value) in _PARTS:
        for part in _PARTS[type(value)]:
            yield from _lines(f"{name}.{part}", getattr(value, part, None))
    elif isinstance(value, nnx.Variable | Codes):
        yield reprlib.Attr(name, _describe(value), use_raw_value=True)
    elif name in ("recipe", "shared_recipe"):
        yield reprlib.Attr(name, str(value))
    elif name == "dtype":
        yield reprlib.Attr(name, jnp.dtype(value).name, use_raw_value=True)
    elif name == "rngs":
        yield reprlib.Attr(name, "RngStream(...)", use_raw_value=True)
    else:
        yield reprlib.Attr(name, value)


def _describe(variable: nnx.Variable | Codes) -> str:
    """Returns an array's type and sharding, such as `float32[8, 20, 48] over P('expert')`."""
    array = (variable.values if isinstance(variable, Codes) else variable).get_value()
    # After `jax.tree.map`, a variable can hold anything, such as a sharding or an axis number.
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        return repr(array)
    text = array_type(array)
    if isinstance(variable, Codes):
        text = f"codes{[*array.shape[:-1], variable.num_columns]} in {variable.format}"
    spec = getattr(getattr(array, "sharding", None), "spec", None) or ()
    return f"{text} over {spec}" if any(spec) else text
