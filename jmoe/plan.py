"""The choices for one call: backend, dispatcher and sizes."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from jax.sharding import AbstractMesh

from jmoe import sharding
from jmoe.activations import Activation, function_name
from jmoe.backends.protocol import Problem
from jmoe.backends.selection import select
from jmoe.parallel import expert_parallel
from jmoe.parallel.dispatch import Dispatcher, Local
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.products import Products
from jmoe.quant.operands import Stored, format_of
from jmoe.quant.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller chose, checked and with defaults filled in.

    Attributes:
      mesh: The mesh that the call runs on, which may be empty.
    """

    activation: Activation | None
    recipe: Recipe
    backend: str
    parallel: ExpertParallel | None
    dtype: np.dtype
    mesh: AbstractMesh


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one set of experts runs."""

    products: Products
    dispatcher: Dispatcher
    tokens_per_device: int
    backend_name: str
    refusals: tuple[tuple[str, str], ...]


def check_parallel(parallel: ExpertParallel | None, num_experts: int) -> None:
    """Requires `None`, or an `ExpertParallel` that can hold the experts."""
    if isinstance(parallel, ExpertParallel):
        expert_parallel.check_num_experts(parallel, num_experts)
    elif parallel is not None:
        raise TypeError(
            f"parallel must be a jmoe.parallel.ExpertParallel(mesh), not {type(parallel).__name__}"
        )


def make_plan(
    options: Options, matrices: Iterable[Stored], num_tokens: int, k: int, *, sharded: bool = True
) -> Plan:
    """Plans a call.

    Args:
      options: The caller's choices.
      matrices: The weights, of which only shapes and formats are read.
      num_tokens: The tokens of all devices together.
      k: Slots for each token.
      sharded: Whether the experts are sharded over the expert axis, and not replicated.
    """
    matrices, recipe, parallel = list(matrices), options.recipe, options.parallel
    num_experts = matrices[0].shape[0]
    dispatcher: Dispatcher = Local()
    token_axes = replica_axes = expert_parallel.token_axes(parallel) if parallel else ()
    if parallel:
        num_tokens = -(-num_tokens // expert_parallel.num_token_shards(parallel))
        if sharded:
            dispatcher = expert_parallel.choose_dispatcher(parallel, num_experts)
            replica_axes = parallel.data_axes

    device = sharding.target_device(options.mesh)
    problem = Problem(
        device_kind=device.device_kind,
        num_cores=device.num_cores,
        partitioned=parallel is None and sharding.is_partitioned(options.mesh),
        dtype=options.dtype,
        weight_formats=frozenset(format_of(w) or recipe.weights for w in matrices),
        activation_format=recipe.activations,
        activation=None if options.activation is None else function_name(options.activation),
        num_tokens=num_tokens * dispatcher.num_ranks,
        expected_size=max(math.ceil(num_tokens * dispatcher.num_ranks * k / num_experts), 1),
    )
    name, backend, refusals = select(options.backend, problem)
    products = Products(
        backend,
        recipe,
        options.dtype,
        backend.alignment(problem),
        problem.expected_size,
        token_axes,
        replica_axes,
    )
    return Plan(products, dispatcher, num_tokens, name, refusals)
