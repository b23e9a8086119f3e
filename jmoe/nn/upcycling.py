"""Upcycling: giving a layer the weights of a dense MLP, so that it starts with that MLP's output.

The MLP is cut along its intermediate size into G *pieces*, each as wide as an expert. Every G
consecutive experts are one *copy* of the MLP, and have the same row in the router. A token
therefore picks whole copies, whose pieces add up to the MLP.
"""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jmoe.activations import is_gated
from jmoe.config import MoEConfig
from jmoe.nn.layer import MoE
from jmoe.nn.layer_axes import stack_shape
from jmoe.nn.parts import Codes, value_of
from jmoe.routing import TopK
from jmoe.utils.checks import check_floats
from jmoe.weights import BIASES, MATRICES


@jax.transfer_guard("allow")
def upcycle(
    layer: MoE,
    *,
    gate: ArrayLike | None = None,
    up: ArrayLike,
    down: ArrayLike,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
) -> None:
    """Copies a dense MLP into a layer's experts, in place, so that the layer gives its output.

    The MLP's intermediate size D may be G times that of an expert. The MLP is then cut into G
    narrower experts before it is copied, and G must divide both `num_experts` and k. A shared
    expert's `down` becomes zero. The layer keeps its dtypes and its sharding. Call this function
    outside `jit`.

    Args:
      layer: A layer with float weights and the MLP's activation, whose routing is a `TopK` that
        normalizes its weights. For a stack of layers, each array has the stack's leading axis.
      gate, up: `[D, H]`, which is the transpose of an `nnx.Linear`'s kernel. An ungated MLP has no
        `gate`.
      down: `[H, D]`.
      gate_bias, up_bias, down_bias: `[D]`, `[D]` and `[H]`, for a layer with `expert_bias=True`. A
        bias that is left out is zero.

    Example:
      >>> up, down = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=6,
      ...     routing=jmoe.routing.TopK(k=2), activation="relu",
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> jmoe.upcycle(layer, up=up, down=down)  # Three copies, of two experts each.
      >>> np.allclose(layer(x)[0], jax.nn.relu(x @ up.T) @ down.T, atol=1e-4)
      True
    """
    _check_layer(layer)
    given = zip(MATRICES + BIASES, (gate, up, down, gate_bias, up_bias, down_bias), strict=True)
    dense = {name: array for name, array in given if array is not None}
    config, stack = layer.config, stack_shape(layer)
    pieces = cut(config, dense, stack)
    count, axis = pieces["up"].shape[len(stack)], len(stack)
    experts = np.broadcast_to(np.arange(config.num_experts), (*stack, config.num_experts))
    slots = experts if layer.slot_experts is None else np.asarray(value_of(layer.slot_experts))

    changes = [(getattr(layer.experts, name), each, slots % count) for name, each in pieces.items()]
    for variable in (layer.router.weight, layer.router.bias, layer.router.selection_bias):
        if variable is not None:
            changes.append((variable, np.asarray(variable.get_value()), experts // count * count))
    for name in ("down", "down_bias"):
        if (variable := getattr(layer.shared, name, None)) is not None:
            changes.append((variable, np.zeros(variable.shape), np.zeros((*stack, 1), int)))
    arrays = [_rows_like(each.get_value(), source, rows, axis) for each, source, rows in changes]
    layer._drop_codes()
    for (variable, _, _), array in zip(changes, arrays, strict=True):
        variable.set_value(array)


def cut(
    config: MoEConfig, dense: Mapping[str, ArrayLike], stack: tuple[int, ...] = ()
) -> dict[str, np.ndarray]:
    """Returns each array of the experts as `[*stack, G, ...]`: its value in each piece of the MLP.

    A token's weights add up to the routing's scale, and each piece gets a G-th of that. `down`
    makes up for both.
    """
    arrays = _checked(config, dense, stack)
    width = arrays["up"].shape[-2]
    routing, count = _check_config(config, width), width // config.intermediate_size
    pieces = {}
    for name, array in arrays.items():
        if name == "down_bias":
            parts = [_scaled(array, 1 / routing.scale)] * count
        elif name == "down":
            parts = np.split(_scaled(array, count / routing.scale), count, axis=-1)
        else:
            parts = np.split(array, count, axis=len(stack))
        pieces[name] = np.stack(parts, axis=len(stack))
    return pieces


def _scaled(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else array.astype(np.float32) * np.float32(factor)


def _check_layer(layer: MoE) -> None:
    if not isinstance(layer, MoE):
        raise TypeError(f"layer must be a jmoe.MoE, not {type(layer).__name__}")
    if any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in jax.tree.leaves(layer)):
        raise TypeError("the layer holds no values; upcycle it outside jit, vmap and eval_shape")
    if any(isinstance(node, Codes) for _, node in nnx.iter_graph(layer)):
        raise ValueError("the layer's experts are quantized; upcycle it first, and then quantize")


def _checked(
    config: MoEConfig, dense: Mapping[str, ArrayLike], stack: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Returns the MLP's arrays on the host, with zeros for the biases that only the layer has."""
    names = [name for name in MATRICES if name != "gate" or is_gated(config.activation)]
    if missing := [name for name in names if name not in dense]:
        raise ValueError(f"activation {config.activation!r} needs {missing[0]}=; pass it")
    names += [f"{name}_bias" for name in names if config.expert_bias]
    if extra := [name for name in dense if name not in names]:
        raise ValueError(
            f"the MLP has {extra[0]}, and the layer has no place for it; give the layer's config "
            + (
                "a gated activation"
                if "gate" not in names and "gate" in extra[0]
                else "expert_bias"
            )
        )
    arrays = {name: np.asarray(array) for name, array in dense.items()}
    hidden = config.hidden_size
    if arrays["up"].shape[:-2] != stack or arrays["up"].shape[len(stack) + 1 :] != (hidden,):
        raise ValueError(
            f"up has shape {list(arrays['up'].shape)}, and the layer needs {[*stack, 'D', hidden]}"
            "; pass matrices as [out, in], which for an nnx.Linear is its kernel transposed"
        )
    width = arrays["up"].shape[-2]
    for name in names:
        shape = (hidden, width) if name.startswith("down") else (width, hidden)
        full = (*stack, *shape[: 1 if name in BIASES else 2])
        if name not in arrays:
            arrays[name] = np.zeros(full, np.float32)
        check_floats(name, arrays[name], full)
    return arrays


def _check_config(config: MoEConfig, width: int) -> TopK:
    """Returns the routing method, if a layer can have the output of an MLP of this `width`."""
    routing = config.routing
    if not isinstance(routing, TopK) or not routing.normalize or routing.weigh_inputs:
        raise ValueError(
            f"under routing={routing!r}, copies of an MLP do not add up to it; use a TopK with "
            "normalize=True and weigh_inputs=False"
        )
    if config.num_zero_experts:
        raise ValueError(
            f"num_zero_experts={config.num_zero_experts} would skip the MLP for some tokens; use 0"
        )
    fields = "latent_size", "routing_scale", "num_shared_logits", "output_bias"
    changing = [f"{name}={value!r}" for name in fields if (value := getattr(config, name))]
    changing += [repr(norm) for norm in config.norms if norm.place != "router_input"]
    if changing:
        raise ValueError(
            f"with {changing[0]}, copies of an MLP do not give its output; leave that out"
        )
    count, rest = divmod(width, config.intermediate_size)
    if rest or not count:
        raise ValueError(
            f"intermediate_size={config.intermediate_size} does not divide the MLP's {width}; "
            "choose a divisor"
        )
    sizes = {"num_experts": config.num_experts, "k": routing.k}
    sizes["num_experts / num_groups"] = config.num_experts // routing.num_groups
    for name, size in sizes.items():
        if size % count:
            raise ValueError(
                f"{name}={size} must be a multiple of {count}, the number of experts that the MLP "
                "is cut into, so that a token gets all of them"
            )
    return routing


def _rows_like(old: jax.Array, source: np.ndarray, rows: np.ndarray, axis: int) -> jax.Array:
    """Returns the `rows` of `source` along `axis`, in the dtype and on the devices of `old`."""

    def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        index = index or (slice(None),) * old.ndim
        part = source[(*index[:axis], slice(None), *index[axis + 1 :])].astype(old.dtype)
        chosen = rows[index[: axis + 1]]
        layers = np.ix_(*map(np.arange, chosen.shape))[:-1]
        return part[(*layers, chosen)]

    if not getattr(old, "committed", False):
        return jax.device_put(read_shard(None))
    return jax.make_array_from_callback(old.shape, old.sharding, read_shard)
