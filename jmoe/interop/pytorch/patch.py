"""Runs the MoE module of a transformers model in jmoe, under PyTorch's autograd.

The parameters stay in PyTorch. On each call they are handed to a jitted function, which builds a
`jmoe.MoE` around them. A patched module pickles with `_Program`, `_router_logits` and a
`_forward`, so renaming one of them needs an entry in `jmoe/utils/moved.py`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from jmoe.config import MoEConfig, norm_at
from jmoe.interop.family import family_of
from jmoe.interop.lora.factors import Lora, to_layer
from jmoe.interop.mapping.find import StoredLayer
from jmoe.interop.mapping.read import abstract_layer, fill_layer
from jmoe.interop.mapping.slices import TensorSlice, make_slice
from jmoe.interop.pytorch import wrappers
from jmoe.interop.pytorch.arrays import as_jit_argument, as_torch
from jmoe.nn.lora import write_adapter
from jmoe.quant.operands import View
from jmoe.quant.recipes import Recipe
from jmoe.routing import Hash
from jmoe.routing.protocol import takes


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """All that is static in a call of a patched module.

    `jax.jit` compares a program by identity, which is much quicker than hashing its fields.

    Attributes:
      slices: Pairs of a path in the layer's state and the place of that array among the module's
        parameters. The names are relative to the module.
      loras: PEFT's adapters that are active in this call, with `None` for their factors.
    """

    config: MoEConfig
    slices: tuple[tuple[str, TensorSlice], ...]
    recipe: Recipe
    backend: str
    training: bool
    loras: tuple[Lora, ...] = ()
    shared_recipe: Recipe | None = None

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        """The module's parameters and buffers, in the order in which JAX receives them."""
        return sorted({name for _, where in self.slices for name in where.names})

    @functools.cached_property
    def by_training(self) -> dict[bool, "_Program"]:
        """The shared program with these fields, for evaluation (False) and for training (True)."""
        return {training: self._shared(training, ()) for training in (False, True)}

    def for_call(self, training: bool, loras: list[Lora]) -> "_Program":
        """Returns the shared program for a mode and the adapters that are active."""
        if not loras:
            return self.by_training[training]
        return self._shared(training, tuple(lora._replace(a=None, b=None) for lora in loras))

    def _shared(self, training: bool, loras: tuple[Lora, ...]) -> "_Program":
        fields = self.config, self.slices, self.recipe, self.backend
        return _shared_program(*fields, training, loras, self.shared_recipe)

    def __getstate__(self) -> dict[str, object]:  # Leaves out the cached properties.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, object]) -> None:
        renamed = {"slots": "slices"}  # As release 0.1.0 pickled it.
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})


# Returns one object for equal fields, so that all MoE modules of a model share a compilation.
_shared_program = functools.cache(_Program)


class _Extras(TypedDict, total=False):
    """The arguments of a call that get no gradient."""

    count: int  # The number of tokens before padding.
    token_ids: jax.Array | np.ndarray  # `[T]`, for hash routing.
    length: int  # That of each sequence, under a capacity for sequences.
    seed: int  # For a layer that trains with noise.


def patch_layer(
    model: torch.nn.Module,
    stored: StoredLayer,
    recipe: Recipe,
    backend: str,
    shared_recipe: Recipe | None,
) -> None:
    """Replaces the `forward` of one MoE module of `model`, and that of the module's router."""
    module = model.get_submodule(stored.prefix[:-1])
    slices = {path: make_slice(stored.naming, path, s.shape) for path, s in stored.slices.items()}
    config = stored.config
    program = _Program(config, tuple(slices.items()), recipe, backend, False, (), shared_recipe)

    def part(path: str) -> torch.nn.Module:
        return wrappers.unwrapped(getattr(module, slices[path].name.partition(".")[0]))

    if not stored.naming.block:
        # The decoder layer calls the parts in turn. Its experts now do the work of the norms too.
        for norm in (norm for norm in config.norms if norm.place != "router_input"):
            part(f"norms.{norm.place}").forward = torch.clone
        part("experts.up").forward = functools.partial(_forward_of_experts, module, program)
        return
    # transformers collects the logits for its balance loss with a hook on the router, so the
    # router must still be called. Where one product gives them, it computes nothing else.
    router = part("router.weight")
    is_linear = not (config.router_mlp_size or norm_at(config, "router_input"))
    if is_linear and config.logit_scale == 1 and not config.num_shared_logits:
        names = [slices[path].name for path in ("router.weight", "router.bias") if path in slices]
        router.forward = functools.partial(_router_logits, module, names)
    returns_pair = family_of(stored.tensors.hf_config).returns_pair
    module.forward = functools.partial(_forward, module, router, program, returns_pair)
    if config.router_mlp_size:
        module.forward = functools.partial(_forward_with_state, module, router, program)


def _router_logits(module: torch.nn.Module, names: list[str], x: torch.Tensor) -> torch.Tensor:
    """Returns the logits `[T, E]`. `names` locates the router's weight and bias in `module`."""
    (weight, *bias), loras = wrappers.find_tensors(module, names)
    for lora in loras:
        weight = weight + (lora.scale * lora.b @ lora.a).to(weight.dtype)
    return torch.nn.functional.linear(x.to(weight.dtype), weight, *bias)


def _forward(
    module: torch.nn.Module,
    router: torch.nn.Module,
    program: _Program,
    returns_pair: bool,
    hidden_states: torch.Tensor,
    input_ids: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Stands in for the module's `forward`, which maps `hidden_states [..., H]` to `[..., H]`."""
    by_sequence = program.config.sequence_capacity  # Such a router sees the sequences apart.
    logits = router(
        hidden_states if by_sequence else hidden_states.reshape(-1, hidden_states.shape[-1])
    )
    y = _run(module, program, hidden_states, input_ids)
    return (y, logits) if returns_pair else y


def _forward_with_state(
    module: torch.nn.Module,
    router: torch.nn.Module,
    program: _Program,
    hidden_states: torch.Tensor,
    previous: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for a module that passes its router's state on. The router returns that last."""
    state = router(hidden_states, previous)[-1]
    return _run(module, program, torch.cat([hidden_states, state], dim=-1)), state


def _forward_of_experts(
    layer: torch.nn.Module, program: _Program, hidden_states: torch.Tensor, *_: torch.Tensor
) -> torch.Tensor:
    """Stands in for experts that a decoder layer calls itself, with a routing that is not used."""
    return _run(wrappers.only_parts(layer, program.parameter_names), program, hidden_states)


def _run(
    module: torch.nn.Module,
    program: _Program,
    hidden_states: torch.Tensor,
    input_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the output `[..., H]` of tokens, each of which is followed by its router's state."""
    wrappers.check_all_used(module, program.parameter_names)  # It may have gained an adapter.
    if module.training:
        wrappers.check_no_dropout(module)
    tensors, loras = wrappers.find_tensors(module, program.parameter_names)
    program = program.for_call(module.training, loras)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    count = len(x)
    # Pad the tokens to a power of two, so that prompts of every length share a few compilations.
    padding = (1 << max(count - 1, 0).bit_length()) - count
    extras = _Extras(count=count)
    if isinstance(program.config.routing, Hash) and input_ids is not None:
        token_ids = torch.nn.functional.pad(input_ids.reshape(-1).int(), (0, padding))
        extras["token_ids"] = as_jit_argument(token_ids)
    if program.config.sequence_capacity:
        extras["length"] = max(hidden_states.shape[-2], 1)
    is_random = program.config.input_jitter or takes(program.config.routing, "key")
    if module.training and is_random:
        # Activation checkpointing rewinds torch's generator, so a recomputation gets the same seed.
        extras["seed"] = int(torch.randint(2**31, ()))
    y = _RunInJax.apply(
        program,
        extras,
        torch.nn.functional.pad(x, (0, 0, 0, padding)),
        *tensors,
        *(factor for lora in loras for factor in (lora.a, lora.b)),
    )
    return y[:count].reshape(*hidden_states.shape[:-1], y.shape[-1])


class _RunInJax(torch.autograd.Function):
    """The layer as one autograd function of `x [T, H]` and the module's parameters.

    The backward pass recomputes the forward one. Only the inputs are saved, as torch tensors, so
    torch raises if one of them is changed in place between the two passes.
    """

    @staticmethod
    @jax.transfer_guard("allow")
    def forward(
        ctx: Any, program: _Program, extras: _Extras, *tensors: torch.Tensor
    ) -> torch.Tensor:
        ctx.program, ctx.extras = program, extras
        ctx.save_for_backward(*tensors)
        y = _output(program, _select_without_copy, extras, list(map(as_jit_argument, tensors)))
        return as_torch(y, tensors[0].device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @jax.transfer_guard("allow")
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)
        arrays = list(map(as_jit_argument, tensors))
        found = _gradients(ctx.program, wanted, ctx.extras, arrays, as_jit_argument(dy))
        gradients = {i: as_torch(gradient, tensors[i].device) for i, gradient in found.items()}
        return None, None, *map(gradients.get, range(len(tensors)))


def _select_without_copy(where: TensorSlice, tensor: jax.Array) -> jax.Array | View:
    """Returns `where.select(tensor)`, as a `View` if XLA would otherwise copy every expert."""
    if len(where.shape) < 3 or (where.half is None and not where.transposed):
        return where.select(tensor)
    return View(tensor.reshape(where.stored_shape), where.rows, where.transposed)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output(
    program: _Program,
    select: Callable[[TensorSlice, jax.Array], jax.Array | View],
    extras: _Extras,
    arrays: list[jax.Array],
) -> jax.Array:
    """Runs the layer, and returns its output `[T, H]`.

    Args:
      program: The static part of the call.
      select: Takes one of the layer's arrays out of a parameter.
      extras: The arguments that get no gradient.
      arrays: The padded `x [T, H]`, the parameters in `program.parameter_names`, and then A and B
        of each of `program.loras`.
    """
    x, rest = arrays[0], iter(arrays[1:])
    tensors = {name: next(rest) for name in program.parameter_names}
    loras = [lora._replace(a=next(rest), b=next(rest)) for lora in program.loras]
    adapter = to_layer(dict(program.slices), loras, jnp)
    layer = abstract_layer(
        program.config,
        recipe=program.recipe,
        shared_recipe=program.shared_recipe,
        backend=program.backend,
        dtype=x.dtype,
    )
    weights: dict[str, Any] = {
        path: jnp.concatenate([where.select(tensors[name]) for name in where.names])
        if where.is_per_expert
        else select(where, tensors[where.name])
        for path, where in program.slices
    }
    for path, change in adapter.changes.items():
        weights[path] = (weights[path] + change).astype(weights[path].dtype)
    fill_layer(layer, weights, nnx.Rngs(jax.random.key(extras.get("seed", 0))))
    for part, fields in adapter.parts.items():
        write_adapter(getattr(layer, part), fields)
    layer.set_view(deterministic=not program.training)
    mask = jnp.arange(len(x)) < extras["count"]
    token_ids = jnp.asarray(extras["token_ids"]) if "token_ids" in extras else None
    segment_ids = jnp.arange(len(x)) // extras["length"] if "length" in extras else None
    state = None
    if program.config.router_mlp_size:
        x, state = jnp.split(x, [program.config.hidden_size], axis=1)
    return layer(x, mask=mask, token_ids=token_ids, segment_ids=segment_ids, router_input=state)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    program: _Program,
    wanted: tuple[int, ...],
    extras: _Extras,
    arrays: list[jax.Array],
    dy: jax.Array,
) -> dict[int, jax.Array]:
    """Returns the gradients of `_output` for `dy [T, H]`, by the `wanted` indices of `arrays`."""

    def run(differentiated: dict[int, jax.Array]) -> jax.Array:
        merged = [differentiated.get(i, array) for i, array in enumerate(arrays)]
        # A `View` serves only a plain forward pass, so the matrices are copied out here.
        return _output(program, TensorSlice.select, extras, merged)

    return jax.vjp(run, {i: arrays[i] for i in wanted})[1](dy)[0]
