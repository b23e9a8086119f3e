"""Trains the language model of train_lm.py with its experts spread over several hosts.

    python examples/launch.py --processes 2 --devices 2 examples/train_hosts.py

Every host runs this same program. The mesh spans all their devices, and each host supplies only
its own rows of a batch. There is no balance loss here. Instead, experts move between ranks and get
replicas to even out the load.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from launch import add_host_options, join
from train_lm import BATCH, CONFIG, CONTEXT, DEPTH, Model, load_text, next_byte_loss

import jmoe
from jmoe.parallel import Balancer, ExpertParallel


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer, batch: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss and each layer's load. Both are replicated, so every host can read them."""
    (loss, stats), gradients = nnx.value_and_grad(next_byte_loss, has_aux=True)(model, batch)
    optimizer.update(model, gradients)
    return loss, stats.expert_load


def rebalance(model: Model, optimizer: nnx.Optimizer, balancers: list[Balancer]) -> int:
    """Applies the balancers' proposals, and returns how many layers got a new placement.

    All hosts see the same loads, so they reach the same proposals without communicating.
    """
    layers = model.blocks.moe
    old = layers.placement
    new = [balancer.propose(p) or p for balancer, p in zip(balancers, old, strict=True)]
    if changed := sum(a != b for a, b in zip(old, new, strict=True)):
        layers.set_placement(new, optimizer=optimizer, model=model)
    return changed


def train(mesh: Mesh, *, steps: int, interval: int, recipe: str | None) -> dict[str, np.ndarray]:
    """Trains the model, and returns the losses, the number of moves and the weights by name."""
    windows = np.lib.stride_tricks.sliding_window_view(load_text()[0], CONTEXT + 1)
    sampler, losses, moves = np.random.default_rng(0), [], 0
    by_token, balancers = NamedSharding(mesh, jax.P("expert")), [Balancer() for _ in range(DEPTH)]
    with jax.set_mesh(mesh):
        # Every host has the same seed, and draws only the experts that it holds.
        parallel = ExpertParallel(mesh, num_slots=CONFIG.num_experts + mesh.size)
        model = Model(CONFIG, nnx.Rngs(0), recipe=recipe, parallel=parallel)
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
        for step in range(1, steps + 1):
            rows = np.split(sampler.choice(windows, BATCH), jax.process_count())
            batch = jax.make_array_from_process_local_data(by_token, rows[jax.process_index()])
            loss, loads = jax.device_get(train_step(model, optimizer, batch))
            losses.append(loss)
            for balancer, load in zip(balancers, loads, strict=True):
                balancer.update(load)
            if step % interval == 0:
                moves += rebalance(model, optimizer, balancers)
                if jax.process_index() == 0:
                    print(f"step {step}: loss {loss:.3f}, {moves} moves so far", flush=True)
        state = jmoe.by_expert(model, nnx.state(model))
    # This is a collective, so every host must call it, even if only one wants the result.
    state = multihost_utils.process_allgather(state, tiled=True)
    arrays = {".".join(path): value.get_value() for path, value in nnx.to_flat_state(state)}
    return {"losses": np.array(losses), "moves": np.array(moves), **arrays}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_host_options(parser)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--interval", type=int, default=10, help="steps between rebalancings")
    parser.add_argument("--recipe", help="a recipe's name, such as fp8_block")
    parser.add_argument("--out", type=Path, help="an .npz file for the losses and the weights")
    options = parser.parse_args()
    if min(options.steps, options.interval) < 1:
        parser.error("--steps and --interval must be at least 1")
    join(options)
    if CONFIG.num_experts % jax.device_count():
        parser.error(
            f"{jax.device_count()} devices in all do not divide the experts; use 2, 4 or 8"
        )

    mesh = Mesh(jax.devices(), ("expert",))
    result = train(mesh, steps=options.steps, interval=options.interval, recipe=options.recipe)
    if options.out and jax.process_index() == 0:
        np.savez(options.out, **result)


if __name__ == "__main__":
    main()
