"""Running a transformers block in jmoe. The parameters stay in torch, and so does the graph."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flax import nnx

from jmoe.config import MoEConfig
from jmoe.interop.family import family_of
from jmoe.interop.mapping.find import Block
from jmoe.interop.mapping.read import empty_layer, fill_layer
from jmoe.interop.mapping.slices import Slot, make_slot
from jmoe.interop.pytorch.arrays import as_argument, as_torch
from jmoe.quant.operands import View
from jmoe.quant.recipes import Recipe
from jmoe.routing import Hash
from jmoe.routing.protocol import takes


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """All that is static in a call. It is compared by identity, which is quick."""

    config: MoEConfig
    slots: tuple[tuple[str, Slot], ...]
    recipe: Recipe
    backend: str
    training: bool

    @functools.cached_property
    def names(self) -> list[str]:
        return sorted({slot.name for _, slot in self.slots})

    @functools.cached_property
    def by_mode(self) -> dict[bool, "_Program"]:
        fields = self.config, self.slots, self.recipe, self.backend
        return {training: _shared_program(*fields, training) for training in (False, True)}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


# The names in slots are relative, so a model's blocks share their programs and compile only once.
_shared_program = functools.cache(_Program)


def patch_block(model: Any, block: Block, recipe: Recipe, backend: str) -> None:
    """Replaces the `forward` of a block and of its router."""
    module = model.get_submodule(block.prefix[:-1])
    slots = {path: make_slot(block.naming, path, s.shape) for path, s in block.slots.items()}
    program = _Program(block.config, tuple(slots.items()), recipe, backend, training=False)
    # transformers collects the logits for its balance loss with a hook on the router.
    owner, _, _ = slots["router.weight"].name.partition(".")
    router = getattr(module, owner)
    names = [slots[path].name for path in ("router.weight", "router.bias") if path in slots]
    router.forward = functools.partial(_logits, module, names)
    returns_pair = family_of(block.tensors.settings).returns_pair
    module.forward = functools.partial(_forward, module, router, program, returns_pair)


def _logits(module: Any, names: list[str], x: Any) -> Any:
    weight, *bias = (operator.attrgetter(name)(module) for name in names)
    return torch.nn.functional.linear(x.to(weight.dtype), weight, *bias)


def _forward(
    module: Any,
    router: Any,
    program: _Program,
    returns_pair: bool,
    hidden_states: Any,
    input_ids: Any = None,
) -> Any:
    program = program.by_mode[module.training]
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits, count = router(x), len(x)
    # A power of two, so that prompts of every length share a few compilations.
    padding = (1 << max(count - 1, 0).bit_length()) - count
    others: dict[str, Any] = {"count": count}
    if isinstance(program.config.routing, Hash) and input_ids is not None:
        token_ids = torch.nn.functional.pad(input_ids.reshape(-1).int(), (0, padding))
        others["token_ids"] = as_argument(token_ids)
    is_random = program.config.input_jitter or takes(program.config.routing, "key")
    if module.training and is_random:  # From torch's generator, which recomputation rewinds.
        others["seed"] = int(torch.randint(2**31, ()))
    y = _InJax.apply(
        program,
        others,
        torch.nn.functional.pad(x, (0, 0, 0, padding)),
        *(operator.attrgetter(name)(module) for name in program.names),
    )
    y = y[:count].reshape(hidden_states.shape)
    return (y, logits) if returns_pair else y


class _InJax(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, so torch notices if one changes before it."""

    @staticmethod
    def forward(ctx: Any, program: _Program, others: dict[str, Any], *tensors: Any) -> Any:
        ctx.program, ctx.others = program, others
        ctx.save_for_backward(*tensors)
        y = _output(program, _in_place, others, list(map(as_argument, tensors)))
        return as_torch(y, tensors[0].device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)
        arrays = list(map(as_argument, tensors))
        found = _gradients(ctx.program, wanted, ctx.others, arrays, as_argument(cotangent))
        gradients = {i: as_torch(gradient, tensors[i].device) for i, gradient in found.items()}
        return None, None, *map(gradients.get, range(len(tensors)))


def _in_place(slot: Slot, tensor: jax.Array) -> jax.Array | View:
    """As `Slot.window`, which XLA would carry out by copying every expert on each call."""
    if len(slot.shape) < 3 or (slot.half is None and not slot.transposed):
        return slot.window(tensor)
    return View(tensor.reshape(slot.stored_shape), slot.rows, slot.transposed)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output(
    program: _Program,
    part_of: Callable[[Slot, jax.Array], Any],
    others: dict[str, Any],
    arrays: list[jax.Array],
) -> jax.Array:
    x, tensors = arrays[0], dict(zip(program.names, arrays[1:], strict=True))
    layer = empty_layer(
        program.config, recipe=program.recipe, backend=program.backend, dtype=x.dtype
    )
    weights = {path: part_of(slot, tensors[slot.name]) for path, slot in program.slots}
    fill_layer(layer, weights, nnx.Rngs(jax.random.key(others.get("seed", 0))))
    layer.set_view(deterministic=not program.training)
    mask = jnp.arange(len(x)) < others["count"]
    return layer(x, mask=mask, token_ids=others.get("token_ids"))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    program: _Program,
    wanted: tuple[int, ...],
    others: dict[str, Any],
    arrays: list[jax.Array],
    cotangent: jax.Array,
) -> dict[int, jax.Array]:
    def run(chosen: dict[int, jax.Array]) -> jax.Array:
        merged = [chosen.get(i, array) for i, array in enumerate(arrays)]
        return _output(program, Slot.window, others, merged)

    return jax.vjp(run, {i: arrays[i] for i in wanted})[1](cotangent)[0]
