"""The Mixture-of-Experts layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.backends.registry import check_backend
from jmoe.config import MoEConfig
from jmoe.nn import placement as placing
from jmoe.nn.display import condense
from jmoe.nn.parts import (
    Experts,
    Maker,
    Router,
    SlotTable,
    fork_routing_stream,
    read_weights,
    value_of,
    write_weights,
)
from jmoe.ops import calibration, moe
from jmoe.ops.explain import explain
from jmoe.ops.plan import Options, check_parallel, check_sharding
from jmoe.parallel.expert_parallel import ExpertParallel, initial_slots, size_of
from jmoe.parallel.placement import Placement
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.routing.protocol import takes
from jmoe.routing.stats import MoEStats
from jmoe.sharding.specs import check_blocks, check_sizes
from jmoe.utils import meshes
from jmoe.utils.checks import (
    check_array,
    check_count,
    check_float_dtype,
    check_positive,
    known_values,
)
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import (
    ExpertWeights,
    change_recipe,
    check_weights,
    compute_dtype,
    dequantize_weights,
    matrices,
    quantize_weights,
)

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class MoE(nnx.Module):
    """A Mixture-of-Experts layer: `y, stats = layer(x)`.

    Args:
      config: What the layer computes.
      recipe: A `Recipe` or its name, such as `"fp8_block"`. The parameters stay floats, and are
        quantized on each call, until `quantize` is called.
      backend: `"hopper"`, `"tpu"`, `"cpu"`, `"xla"`, or `"auto"` for the first that accepts.
      parallel: How to spread the layer over a mesh. Parameters are created already sharded.
      dtype: The dtype of the experts' computation and of the output. `None` promotes the input and
        the parameters. Routing is always float32.
      param_dtype: The dtype of the parameters.
      kernel_init: Initializes each matrix as `[in, out]`, as in `nnx.Linear`.
      rngs: `params` draws the parameters. `routing` is forked if the config has jitter or its
        routing method takes a key.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        recipe: RecipeLike = None,
        backend: str = "auto",
        parallel: ExpertParallel | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = _DEFAULT_KERNEL_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, MoEConfig):
            raise TypeError(f"config must be a jmoe.MoEConfig, not {type(config).__name__}")
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {rngs!r}")
        check_backend(backend)
        check_parallel(parallel)
        slots = tuple(range(config.num_experts))
        if parallel:
            slots = tuple(initial_slots(parallel, config.num_experts).tolist())
            check_sizes(parallel, config.intermediate_size, config.hidden_size)
        check_float_dtype("param_dtype", param_dtype)
        if dtype is not None:
            check_float_dtype("dtype", dtype)
        self.config = config
        self.recipe: RecipeLike = None if recipe is None else as_recipe(recipe)
        self.backend = backend
        self.parallel = parallel
        self.dtype = dtype
        self.deterministic = False  # `train()` and `eval()` set this.

        make = Maker(kernel_init, rngs, param_dtype, parallel.mesh if parallel else None)
        width = config.shared_intermediate_size
        self.router = Router(config, make)
        self.experts = Experts(config, config.intermediate_size, make, slots, parallel)
        self.shared = Experts(config, width, make) if width else None
        self.shared_gate = (
            nnx.Param(make.matrices(1, config.hidden_size)[0]) if config.shared_gate else None
        )
        is_placed = parallel is not None and parallel.num_slots is not None
        self.slot_experts = SlotTable(make.integers(slots)) if is_placed else nnx.data(None)
        if parallel:
            shard_width = config.intermediate_size // size_of(parallel, parallel.tensor_axis)
            check_blocks(parallel, read_weights(self.experts), as_recipe(recipe), shard_width)
        is_random = config.input_jitter > 0 or takes(config.routing, "key")
        self.rngs = fork_routing_stream(rngs) if is_random else None

    def __call__(
        self,
        x: jax.Array,
        *,
        mask: jax.Array | None = None,
        expert_ids: jax.Array | None = None,
        token_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, MoEStats]:
        """Returns the output `[..., H]` and the routing's statistics.

        A token that holds NaN or inf gives a row of NaN and is otherwise treated as padding.

        Args:
          x: Tokens `[..., H]`.
          mask: `[...]`, true for real tokens. The others cost no expert work, give zeros, and stay
            out of every statistic and gradient, whatever they hold.
          expert_ids: `[..., k]`, a recorded `stats.expert_ids` to replay. The weights are computed
            afresh, so the router still learns. A token whose ids are all -1 routes as usual.
          token_ids: `[...]`, for hash routing.
        """
        batch = moe.Batch(x, mask, expert_ids, token_ids)
        options = self._options(batch)
        training = not self.deterministic
        if training and self.rngs is not None:
            batch = batch._replace(key=self.rngs())
        return moe.run_layer(self.config, options, training, self._parameters(), batch)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose evaluation or training mode.

        Args:
          deterministic: Whether to route without jitter, sampling or Sinkhorn balancing.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @standard_promotion()
    def update_selection_bias(self, expert_load: jax.Array, *, rate: float = 1e-3) -> None:
        """Takes one step of loss-free balancing: `bias += rate * sign(mean load - load)`.

        Args:
          expert_load: A step's `stats.expert_load`, in the shape of the bias. A traced load that is
            not finite leaves the bias as it is.
          rate: The size of the step. It may be traced, to follow a schedule.
        """
        if (bias := self.router.selection_bias) is None:
            raise ValueError(
                "this layer has no selection bias; set selection_bias=True in its config"
            )
        check_array("expert_load", expert_load, bias.shape)
        if (known := known_values(rate)) is not None:
            check_positive("rate", known.item(), or_zero=True)
        if (counts := known_values(expert_load)) is not None and not np.isfinite(counts).all():
            raise ValueError(f"expert_load={counts} is not finite; pass a step's stats.expert_load")
        # Compared as sum against E * load, since a rounded mean would move an even load's bias.
        load = jnp.asarray(expert_load, jnp.float32)
        direction = jnp.sign(load.sum(axis=-1, keepdims=True) - load.shape[-1] * load)
        step = jnp.where(jnp.isfinite(load).all(), jnp.asarray(rate, jnp.float32) * direction, 0)
        bias.set_value(bias.get_value() + step)

    def explain(self, num_tokens: int) -> str:
        """Says how a call with `num_tokens` tokens would run, and why other backends would not.

        With `dtype=None`, it supposes an input that is no wider than the parameters.
        """
        check_count("num_tokens", num_tokens, minimum=0)
        parameters = self._parameters()
        shape = (num_tokens, self.config.hidden_size)
        x = jax.ShapeDtypeStruct(
            shape, getattr(parameters.experts.up, "dtype", parameters.router.dtype)
        )
        return explain(self.config, self._options(moe.Batch(x)), parameters, num_tokens)  # type: ignore[arg-type]

    def quantize(self, recipe: RecipeLike = None) -> None:
        """Replaces the experts' float matrices by codes and scales, in place, for serving.

        The router and biases stay floats, and gradients still reach them and the input. The codes
        are new variables, without any metadata that was set on the matrices.

        Args:
          recipe: Becomes the layer's recipe. `None` keeps the one that it has.
        """
        self._set_weights(*self._under_recipe(recipe or self.recipe, quantize=True))

    def dequantize(self, param_dtype: DTypeLike = jnp.float32) -> None:
        """Replaces codes and scales by float parameters, in place. The recipe stays."""
        check_float_dtype("param_dtype", param_dtype)
        weights = [dequantize_weights(read_weights(part), param_dtype) for part in self._parts()]
        self._set_weights(self.recipe, weights)

    def calibrate(
        self, x: jax.Array, *, mask: jax.Array | None = None, token_ids: jax.Array | None = None
    ) -> None:
        """Fixes static activation scales that cover a batch, for a per-tensor or NVFP4 recipe.

        Scales only ever grow, so call it once for each calibration batch.

        Args:
          x, mask, token_ids: As in a call.
        """
        batch = moe.Batch(x, mask, token_ids=token_ids)
        weights = calibration.calibrate(
            self.config, self._options(batch), self._parameters(), batch
        )
        self._set_weights(self.recipe, weights)

    @property
    def placement(self) -> Placement | tuple[Placement, ...] | None:
        """Which expert each slot holds now: one for each layer of a stack, `None` without ranks."""
        return placing.current(self)

    def set_placement(
        self,
        placement: Placement | Sequence[Placement],
        *,
        source: "MoE | nnx.State | None" = None,
        optimizer: Any = None,
        model: nnx.Module | None = None,
    ) -> None:
        """Moves experts between ranks, with their scales and biases. Call it outside `jit`.

        A layer that was made with `num_slots=` needs no new compilation. If the move fails,
        nothing has changed. From now on, save the layer through `jmoe.by_expert`.

        Args:
          placement: Where the experts are to live. A stack of layers takes one for each layer.
          source: Supplies the experts that no live rank has: the same layer as `load_moe` gives
            it, or a state from `jmoe.by_expert`, which may be on the host.
          optimizer: What must move along in training, or replicas drift apart: an `nnx.Optimizer`,
            an Optax state, a state such as a moving average, or any pytree of those. It is changed
            in place.
          model: What that optimizer was made for, if not this layer alone.
        """
        if isinstance(source, MoE):
            source = placing.by_expert(source, nnx.state(source))
        placing.move(self, placement, source, optimizer, self if model is None else model)

    def mark_dead(self, rank: int) -> None:
        """Stops using a rank's experts. Nothing moves, and `set_placement` can bring it back.

        Their replicas take over. Slots whose expert has none are counted in `stats.lost`.
        """
        placing.mark_dead(self, rank)

    def __nnx_repr__(self) -> Iterator[Any]:
        return condense(super().__nnx_repr__(), self)

    def _parts(self) -> list[Experts]:
        return [self.experts] if self.shared is None else [self.experts, self.shared]

    def _parameters(self) -> moe.Parameters:
        return moe.Parameters(
            router=value_of(self.router.weight),
            router_bias=value_of(self.router.bias),
            selection_bias=value_of(self.router.selection_bias),
            experts=read_weights(self.experts),
            shared=None if self.shared is None else read_weights(self.shared),
            shared_gate=value_of(self.shared_gate),
            slot_experts=value_of(self.slot_experts),
        )

    def _options(self, batch: moe.Batch) -> Options:
        """Checks a call, and returns the choices that it runs with."""
        config, parameters, recipe = self.config, self._parameters(), as_recipe(self.recipe)
        if parameters.router.ndim > 2:
            raise ValueError(
                f"this is a stack of {parameters.router.shape[:-2]} layers; use it under nnx.scan "
                "or nnx.vmap, or take one out with jax.tree.map(lambda w: w[0], stack)"
            )
        moe.check_batch(config, batch)
        for weights, table in (
            (parameters.experts, parameters.slot_experts),
            (parameters.shared, None),
        ):
            if weights is not None:
                check_weights(weights, config.hidden_size, config.activation, recipe, table)
        dtype = compute_dtype(self.dtype, batch.x, *matrices(parameters.experts).values())
        mesh = meshes.target_mesh(self.parallel, (batch, parameters))
        options = Options(config.activation, recipe, self.backend, self.parallel, dtype, mesh)
        check_sharding(options, parameters.experts)
        expected = config.num_experts if self.slot_experts is None else self.slot_experts.shape[0]
        if (found := options.num_slots(parameters.experts.up)) != expected:
            raise ValueError(
                f"the weights hold {found} experts, and the layer has {expected} slots; restore a "
                "state with jmoe.by_slot, and in your own shard_map split them over the ranks"
            )
        return options

    def _under_recipe(
        self, recipe: RecipeLike, *, quantize: bool
    ) -> tuple[RecipeLike, list[ExpertWeights]]:
        """The recipe and weights that `_set_weights` should be given to change to a recipe."""
        new, old = as_recipe(recipe), as_recipe(self.recipe)
        weights = [change_recipe(read_weights(part), old, new) for part in self._parts()]
        if self.parallel:
            width = self.config.intermediate_size // size_of(
                self.parallel, self.parallel.tensor_axis
            )
            check_blocks(self.parallel, weights[0], new, width)
        if quantize:
            weights = [quantize_weights(arrays, new) for arrays in weights]
        return None if recipe is None else new, weights

    def _set_weights(self, recipe: RecipeLike, weights: list[ExpertWeights]) -> None:
        self.recipe = recipe
        for part, arrays in zip(self._parts(), weights, strict=True):
            write_weights(part, arrays)
