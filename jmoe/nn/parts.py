"""The submodules and variable types that hold a layer's arrays, and the code that initializes them.

The attribute names here are the paths in a saved state, and the class names appear in pickles, so
neither may change.
"""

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
from jmoe.config import (
    MoEConfig,
    num_choices,
    num_logits,
    routed_size,
    router_shape,
    shared_activation_of,
)
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.quant.array import QuantizedArray
from jmoe.sharding.specs import spec_for
from jmoe.utils import meshes
from jmoe.weights import STATIC_SCALES, ExpertWeights


class SelectionBias(nnx.Variable):
    """The variable type of the float32 bias that loss-free balancing adds to the router's scores.

    It is not an `nnx.Param`, so optimizers leave it alone. `MoE.update_selection_bias` changes it.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4,
      ...     routing=jmoe.routing.TopK(k=2), selection_bias=True,
      ... )
      >>> layer = jmoe.MoE(config, rngs=nnx.Rngs(0))
      >>> layer.update_selection_bias(jnp.array([6, 2, 2, 2]), rate=0.5)
      >>> nnx.state(layer, jmoe.SelectionBias)["router"]["selection_bias"][...].tolist()
      [-0.5, 0.5, 0.5, 0.5]
    """


class FrozenWeight(nnx.Variable):
    """The variable type of quantized weights: their codes, their scales, and calibrated scales.

    It is not an `nnx.Param`, so it gets no gradient and optimizers leave it alone.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer = jmoe.MoE(config, rngs=nnx.Rngs(0))
      >>> layer.quantize("fp8_channel")
      >>> sorted(nnx.state(layer, jmoe.FrozenWeight)["experts"]["up"])
      ['scales', 'values']
    """


class SlotTable(nnx.Variable):
    """The variable type of `slot_experts`, the id of the expert in each slot.

    The table is an array, not a static attribute, so that a new placement needs no compilation.
    """


class Codes(nnx.Module):
    """A `QuantizedArray` as a module, because Flax's tools expect one array in each variable."""

    zero_points: FrozenWeight | None = None  # Only a format that has them adds the attribute.

    def __init__(self, q: QuantizedArray) -> None:
        self.values, self.scales = FrozenWeight(q.values), FrozenWeight(q.scales)
        self.global_scale = None if q.global_scale is None else FrozenWeight(q.global_scale)
        if q.zero_points is not None:
            self.zero_points = FrozenWeight(q.zero_points)
        self.format, self.num_columns = q.format, q.shape[-1]

    def get_value(self) -> QuantizedArray:
        """Returns the `QuantizedArray`, as `nnx.Variable.get_value` returns a variable's array."""
        return QuantizedArray(
            value_of(self.values),
            value_of(self.scales),
            self.format,
            global_scale=value_of(self.global_scale),
            zero_points=value_of(self.zero_points),
            num_columns=self.num_columns,
        )


def value_of(variable: nnx.Variable | Codes | None) -> Any:
    """Returns the pytree in a variable, or `None` if the layer has no such variable."""
    return None if variable is None else variable.get_value()


@dataclasses.dataclass(frozen=True)
class ParamFactory:
    """Creates a layer's arrays already sharded, so that no device ever holds all experts.

    Attributes:
      kernel_init: Initializes one matrix `[in, out]`, as in `nnx.Linear`.
      rngs: Its `params` stream gives a key to each call of `matrices`.
      dtype: The dtype of the parameters.
      mesh: The mesh to create the arrays on, or `None` for the default device.
      spec: How to shard the arrays over the mesh. The default replicates them.
    """

    kernel_init: nnx.Initializer
    rngs: nnx.Rngs
    dtype: DTypeLike
    mesh: Mesh | None
    spec: PartitionSpec = dataclasses.field(default_factory=PartitionSpec)

    def matrices(self, out_size: int, in_size: int, experts: tuple[int, ...] = (0,)) -> jax.Array:
        """Draws `[len(experts), out_size, in_size]`: one matrix for each id in `experts`.

        An id that is repeated gets the same matrix each time, so replicas start out equal.
        """
        shape = (in_size, out_size)
        return self._create_on_mesh(
            _draw_matrices, self.rngs.params(), self.kernel_init, experts, shape, self.dtype
        )

    def integers(self, values: tuple[int, ...]) -> jax.Array:
        """Returns `values` as an int32 array."""
        return self._create_on_mesh(_integers, None, values)

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> jax.Array:
        """Returns an array of zeros, by default in the dtype of the parameters."""
        return self.full(shape, 0, dtype)

    def full(
        self, shape: tuple[int, ...], value: float, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns an array that is filled with `value`."""
        return self._create_on_mesh(_full, None, shape, value, dtype or self.dtype)

    def _create_on_mesh(
        self, function: Callable[..., jax.Array], key: jax.Array | None, *static: object
    ) -> jax.Array:
        """Returns `function(key, *static)`, computed directly into its sharding."""
        if self.mesh is None:
            return _create(key, function, static, None)
        sharding = NamedSharding(self.mesh, self.spec)
        # The sharding is given twice. An eager call takes its devices from `out_shardings`, and an
        # enclosing trace, which ignores `out_shardings`, sees the constraint inside `_create`.
        create = jax.jit(_create, static_argnums=(1, 2, 3), out_shardings=sharding)
        with jax.disable_jit(False):  # Without `jit`, one device would draw the whole array.
            return create(key, function, static, sharding)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _create(
    key: jax.Array | None,
    function: Callable[..., jax.Array],
    static: tuple[object, ...],
    sharding: NamedSharding | None,
) -> jax.Array:
    """Returns `function(key, *static)`, constrained to `sharding` if there is one."""
    array = function(key, *static)
    return array if sharding is None else meshes.constrained(array, sharding)


def _draw_matrices(
    key: jax.Array,
    init: nnx.Initializer,
    experts: tuple[int, ...],
    shape: tuple[int, int],
    dtype: DTypeLike,
) -> jax.Array:
    def draw(key: jax.Array) -> jax.Array:
        # The matrix is drawn in float32, since bfloat16 has too few values to sample well from.
        matrix = init(key, shape, jnp.float32)
        if not hasattr(matrix, "T"):
            raise TypeError(
                f"kernel_init returned a {type(matrix).__name__}, not an array; "
                "shard a layer with parallel=, not with nnx.with_partitioning, and name its axes "
                "with ExpertParallel(logical_axes=)"
            )
        return matrix.T.astype(dtype)

    return jax.vmap(draw)(jax.random.split(key, max(experts) + 1)[jnp.array(experts)])


def _full(_: None, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> jax.Array:
    return jnp.full(shape, value, dtype)


def _integers(_: None, values: tuple[int, ...]) -> jax.Array:
    return jnp.array(values, jnp.int32)


@jax.transfer_guard("allow")
def fork_routing_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    """Returns a layer's own stream of keys, for jitter and for routing methods that sample."""
    if "routing" not in rngs and "default" not in rngs:
        raise ValueError(
            "this layer draws noise in training, and rngs has no stream for it; "
            "pass nnx.Rngs(seed) or nnx.Rngs(params=..., routing=...), or in Linen a 'routing' key"
        )
    return rngs["routing"].fork()


@jax.transfer_guard("allow")
def draw_key(stream: nnx.RngStream, parallel: ExpertParallel | None) -> jax.Array:
    """Returns a stream's next key, on the layer's devices so that the call need not copy it."""
    key = stream()
    if parallel is None or isinstance(key, jax.core.Tracer) or parallel.mesh.is_multi_process:
        return key
    return jax.device_put(key, NamedSharding(parallel.mesh, PartitionSpec()))


class Router(nnx.Module):
    """The router's variables: `weight [E, H]` and, if the config has them, two biases `[E]`.

    `bias` is learned and added to the logits. `selection_bias` only steers the choice of experts. E
    counts the zero experts too. `jmoe/nn/extras.py` adds the variables of rarer routers.
    """

    def __init__(self, config: MoEConfig, factory: ParamFactory) -> None:
        size = num_choices(config)
        self.weight = nnx.Param(factory.matrices(*router_shape(config))[0])
        self.bias = nnx.Param(factory.zeros(num_logits(config))) if config.router_bias else None
        self.selection_bias = (
            SelectionBias(factory.zeros(size, dtype=jnp.float32)) if config.selection_bias else None
        )


class Experts(nnx.Module):
    """The variables of a set of experts: one, or `None`, for each field of `ExpertWeights`.

    Args:
      config: Gives the sizes, and says whether there are a gate matrix and biases.
      factory: Creates the arrays.
      slot_experts: The id of the routed expert at each index of the first axis, or `None` to make
        the shared expert.
      parallel: Says how to shard each array. `None` replicates them.
    """

    def __init__(
        self,
        config: MoEConfig,
        factory: ParamFactory,
        slot_experts: tuple[int, ...] | None = None,
        parallel: ExpertParallel | None = None,
    ) -> None:
        def factory_for(name: str) -> ParamFactory:
            if parallel is None:
                return factory
            return dataclasses.replace(factory, spec=spec_for(parallel, name))

        i, h, activation = config.intermediate_size, routed_size(config), config.activation
        if slot_experts is None:
            i, h = config.shared_intermediate_size, config.hidden_size
            activation = shared_activation_of(config)
            slot_experts = tuple(range(config.num_shared_logits or 1))
        shapes = {"gate": (i, h), "up": (i, h), "down": (h, i)}
        if not is_gated(activation):
            del shapes["gate"]
        arrays = {
            name: factory_for(name).matrices(*shape, slot_experts) for name, shape in shapes.items()
        }
        if config.expert_bias:
            for name, (out_size, _) in shapes.items():
                bias = f"{name}_bias"
                arrays[bias] = factory_for(bias).zeros(len(slot_experts), out_size)
        write_weights(self, ExpertWeights(**arrays))


def read_weights(experts: Experts) -> ExpertWeights:
    """Returns the values of a module's variables."""
    names = (field.name for field in dataclasses.fields(ExpertWeights))
    return ExpertWeights(**{name: value_of(getattr(experts, name)) for name in names})


def write_weights(experts: Experts, weights: ExpertWeights) -> None:
    """Stores weights in a module, as `Codes`, `FrozenWeight` or `nnx.Param` as each requires.

    A float array that the module holds already keeps its variable. New floats or codes take over
    the metadata of those that they replace.
    """
    for name in (field.name for field in dataclasses.fields(ExpertWeights)):
        value, old = getattr(weights, name), getattr(experts, name, None)
        if value is None:
            setattr(experts, name, nnx.data(None))
        elif isinstance(value, QuantizedArray):
            setattr(experts, name, codes := Codes(value))
            _inherit_metadata(old, codes.values)
        elif value is not value_of(old):
            variable_type = FrozenWeight if name in STATIC_SCALES else nnx.Param
            setattr(experts, name, variable := variable_type(value))
            _inherit_metadata(old, variable)


def _inherit_metadata(old: nnx.Variable | Codes | None, new: nnx.Variable) -> None:
    """Copies metadata, less that which changes how a variable stores or returns its value."""
    if old is not None:
        found = (old.values if isinstance(old, Codes) else old).get_metadata()
        kept = (key for key in found if key not in ("hijax", "ref") and not key.startswith("on_"))
        new.set_metadata(**{key: found[key] for key in kept})
