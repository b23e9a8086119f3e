"""The modules that hold a layer's arrays. Their attribute names are the paths in a checkpoint."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.activations import is_gated
from jmoe.config import MoEConfig, num_choices
from jmoe.quant.array import QuantizedArray
from jmoe.weights import STATIC_SCALES, ExpertWeights


class SelectionBias(nnx.Variable):
    """The float32 bias of loss-free balancing. It is no `nnx.Param`, so optimizers leave it be."""


class FrozenWeight(nnx.Variable):
    """A `QuantizedArray` or a static scale. It is no `nnx.Param`, so it gets no gradient."""


def value_of(variable: nnx.Variable | None) -> Any:
    """The array in a variable that may be absent."""
    return None if variable is None else variable.get_value()


@dataclasses.dataclass(frozen=True)
class Maker:
    """Creates arrays where they are to live, so that no device ever holds all experts.

    Attributes:
      kernel_init, rngs, dtype: What new matrices are drawn with.
      mesh: The mesh to place them on, if any.
      axis: The mesh axis to shard their first axis over, or `None` to replicate them.
    """

    kernel_init: nnx.Initializer
    rngs: nnx.Rngs
    dtype: DTypeLike
    mesh: Mesh | None
    axis: str | None = None

    def matrices(self, count: int, out_size: int, in_size: int) -> jax.Array:
        """`[count, out, in]`. The initializer sees `[in, out]`, as it does in `nnx.Linear`."""
        draw = self._placed(_draw_matrices, static_argnums=(1, 2, 3, 4))
        return draw(self.rngs.params(), self.kernel_init, count, (in_size, out_size), self.dtype)

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> jax.Array:
        """Zeros, by default in the dtype of the parameters."""
        return self._placed(_zeros, static_argnums=(0, 1))(shape, dtype or self.dtype)

    def _placed(self, function: Callable[..., jax.Array], **options: Any) -> Callable[..., Any]:
        if self.mesh is not None:
            options["out_shardings"] = NamedSharding(self.mesh, PartitionSpec(self.axis))
        return jax.jit(function, **options)


def _draw_matrices(
    key: jax.Array, init: nnx.Initializer, count: int, shape: tuple[int, int], dtype: DTypeLike
) -> jax.Array:
    # Drawn in float32: bfloat16 has too few values to sample a distribution from.
    keys = jax.random.split(key, count)
    return jax.vmap(lambda key: init(key, shape, jnp.float32).T.astype(dtype))(keys)


def _zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(shape, dtype)


class Router(nnx.Module):
    """`weight [E, H]`, and the optional `bias [E]` and `selection_bias [E]`."""

    def __init__(self, config: MoEConfig, make: Maker) -> None:
        size = num_choices(config)
        self.weight = nnx.Param(make.matrices(1, size, config.hidden_size)[0])
        self.bias = nnx.Param(make.zeros(size)) if config.router_bias else None
        self.selection_bias = (
            SelectionBias(make.zeros(size, dtype=jnp.float32)) if config.selection_bias else None
        )


class Experts(nnx.Module):
    """One variable, or `None`, for each field of `ExpertWeights`."""

    def __init__(self, config: MoEConfig, count: int, width: int, make: Maker) -> None:
        hidden = config.hidden_size
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        if not is_gated(config.activation):
            del shapes["gate"]
        arrays = {name: make.matrices(count, *shape) for name, shape in shapes.items()}
        if config.expert_bias:
            arrays |= {f"{name}_bias": make.zeros(count, out) for name, (out, _) in shapes.items()}
        write_weights(self, ExpertWeights(**arrays))


def read_weights(experts: Experts) -> ExpertWeights:
    """The arrays in a module's variables."""
    names = (field.name for field in dataclasses.fields(ExpertWeights))
    return ExpertWeights(**{name: value_of(getattr(experts, name)) for name in names})


def write_weights(experts: Experts, weights: ExpertWeights) -> None:
    """Puts arrays into a module, each in the type of variable that suits it."""
    for name, value in vars(weights).items():
        current = getattr(experts, name, None)
        is_frozen = isinstance(value, QuantizedArray) or name in STATIC_SCALES
        if value is None:
            setattr(experts, name, nnx.data(None))
        elif value is not value_of(current):
            setattr(experts, name, FrozenWeight(value) if is_frozen else nnx.Param(value))
