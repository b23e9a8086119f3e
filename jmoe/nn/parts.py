"""The modules that hold a layer's arrays. Their attribute names are the paths in a checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.activations import is_gated
from jmoe.config import MoEConfig, num_choices
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.quant.array import QuantizedArray
from jmoe.sharding.specs import spec_for
from jmoe.weights import STATIC_SCALES, ExpertWeights


class SelectionBias(nnx.Variable):
    """The float32 bias of loss-free balancing. It is no `nnx.Param`, so optimizers leave it be."""


class FrozenWeight(nnx.Variable):
    """Codes, their scales, or a static scale. It is no `nnx.Param`, so it gets no gradient."""


class SlotTable(nnx.Variable):
    """The expert in each slot. It is an array, so that a new placement needs no compilation."""


class Codes(nnx.Module):
    """A `QuantizedArray` with one variable for each array, as Flax's tools expect of a state."""

    def __init__(self, q: QuantizedArray) -> None:
        self.values, self.scales = FrozenWeight(q.values), FrozenWeight(q.scales)
        self.global_scale = None if q.global_scale is None else FrozenWeight(q.global_scale)
        self.format, self.num_columns = q.format, q.shape[-1]

    def get_value(self) -> QuantizedArray:
        """The array that this holds."""
        return QuantizedArray(
            value_of(self.values),
            value_of(self.scales),
            self.format,
            global_scale=value_of(self.global_scale),
            num_columns=self.num_columns,
        )


def value_of(variable: nnx.Variable | Codes | None) -> Any:
    """The array in a variable that may be absent."""
    return None if variable is None else variable.get_value()


@dataclasses.dataclass(frozen=True)
class Maker:
    """Creates arrays where they are to live, so that no device ever holds all experts.

    Attributes:
      kernel_init, rngs, dtype: What new matrices are drawn with.
      mesh: The mesh to place them on, if any.
      spec: How to shard them over it.
    """

    kernel_init: nnx.Initializer
    rngs: nnx.Rngs
    dtype: DTypeLike
    mesh: Mesh | None
    spec: PartitionSpec = dataclasses.field(default_factory=PartitionSpec)

    def matrices(self, out_size: int, in_size: int, experts: tuple[int, ...] = (0,)) -> jax.Array:
        """`[out, in]` for each expert. The initializer sees `[in, out]`, as in `nnx.Linear`."""
        shape = (in_size, out_size)
        return self._make(
            _draw_matrices, self.rngs.params(), self.kernel_init, experts, shape, self.dtype
        )

    def integers(self, values: tuple[int, ...]) -> jax.Array:
        """An int32 array."""
        return self._make(_integers, None, values)

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> jax.Array:
        """Zeros, by default in the dtype of the parameters."""
        return self._make(_zeros, None, shape, dtype or self.dtype)

    def _make(self, function: Callable[..., jax.Array], key: Any, *static: Any) -> jax.Array:
        if self.mesh is None:
            return _create(key, function, static, None)
        placement = NamedSharding(self.mesh, self.spec)
        # An eager call takes its devices from out_shardings, which an enclosing trace ignores.
        return jax.jit(_create, static_argnums=(1, 2, 3), out_shardings=placement)(
            key, function, static, placement
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _create(
    key: Any, function: Callable[..., jax.Array], static: Any, placement: NamedSharding | None
) -> jax.Array:
    array = function(key, *static)
    if placement is None:
        return array
    explicit = placement.mesh.explicit_axes
    if explicit and set(jax.tree.leaves(tuple(placement.spec))) <= set(explicit):
        return jax.sharding.reshard(array, placement)
    return jax.lax.with_sharding_constraint(array, placement)


def _draw_matrices(
    key: jax.Array,
    init: nnx.Initializer,
    experts: tuple[int, ...],
    shape: tuple[int, int],
    dtype: DTypeLike,
) -> jax.Array:
    def draw(key: jax.Array) -> jax.Array:
        # In float32: bfloat16 has too few values to sample a distribution from.
        matrix = init(key, shape, jnp.float32)
        if not hasattr(matrix, "T"):
            raise TypeError(
                f"kernel_init returned a {type(matrix).__name__}, not an array; "
                "shard a layer with parallel=, not with nnx.with_partitioning"
            )
        return matrix.T.astype(dtype)

    return jax.vmap(draw)(jax.random.split(key, max(experts) + 1)[jnp.array(experts)])


def _zeros(_: None, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(shape, dtype)


def _integers(_: None, values: tuple[int, ...]) -> jax.Array:
    return jnp.array(values, jnp.int32)


def fork_routing_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    """A layer's own source of noise for training."""
    if "routing" not in rngs and "default" not in rngs:
        raise ValueError(
            "this layer draws noise in training, and rngs has no stream for it; "
            "pass nnx.Rngs(seed) or nnx.Rngs(params=..., routing=...), or in Linen a 'routing' key"
        )
    return rngs["routing"].fork()


class Router(nnx.Module):
    """`weight [E, H]`, and the optional `bias [E]` and `selection_bias [E]`."""

    def __init__(self, config: MoEConfig, make: Maker) -> None:
        size = num_choices(config)
        self.weight = nnx.Param(make.matrices(size, config.hidden_size)[0])
        self.bias = nnx.Param(make.zeros(size)) if config.router_bias else None
        self.selection_bias = (
            SelectionBias(make.zeros(size, dtype=jnp.float32)) if config.selection_bias else None
        )


class Experts(nnx.Module):
    """One variable, or `None`, for each field of `ExpertWeights`. Its rows hold `experts`."""

    def __init__(
        self,
        config: MoEConfig,
        width: int,
        make: Maker,
        experts: tuple[int, ...] = (0,),
        parallel: ExpertParallel | None = None,
    ) -> None:
        def maker(name: str) -> Maker:
            return dataclasses.replace(make, spec=spec_for(parallel, name)) if parallel else make

        hidden = config.hidden_size
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        if not is_gated(config.activation):
            del shapes["gate"]
        arrays = {name: maker(name).matrices(*shape, experts) for name, shape in shapes.items()}
        if config.expert_bias:
            for name, (out_size, _) in shapes.items():
                arrays[f"{name}_bias"] = maker(f"{name}_bias").zeros(len(experts), out_size)
        write_weights(self, ExpertWeights(**arrays))


def read_weights(experts: Experts) -> ExpertWeights:
    """The arrays in a module's variables."""
    names = (field.name for field in dataclasses.fields(ExpertWeights))
    return ExpertWeights(**{name: value_of(getattr(experts, name)) for name in names})


def write_weights(experts: Experts, weights: ExpertWeights) -> None:
    """Puts arrays into a module, each in the type of variable that suits it."""
    for name, value in vars(weights).items():
        if value is None:
            setattr(experts, name, nnx.data(None))
        elif isinstance(value, QuantizedArray):
            setattr(experts, name, Codes(value))
        elif value is not value_of(getattr(experts, name, None)):
            kind = FrozenWeight if name in STATIC_SCALES else nnx.Param
            setattr(experts, name, kind(value))
