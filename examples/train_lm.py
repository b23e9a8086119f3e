"""Trains a small byte-level language model whose MoE layers run in FP8 across four devices.

The text is the Python documentation that ships with the interpreter. On a machine without
accelerators, the four devices are simulated on the CPU.
"""

import argparse
import dataclasses
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from tqdm import trange

import jmoe

WIDTH, DEPTH, WINDOW, CONTEXT, BATCH, STEPS = 128, 2, 4, 64, 16, 400
CONFIG = jmoe.MoEConfig(
    hidden_size=WIDTH, intermediate_size=128, num_experts=8, routing=jmoe.routing.TopK(k=2)
)
BALANCE_LOSS_WEIGHT, BIAS_RATE = 0.02, 3e-3


class Block(nnx.Module):
    """A transformer block, with one matrix over the last few bytes in place of attention."""

    def __init__(self, moe: jmoe.MoE, rngs: nnx.Rngs) -> None:
        self.mix_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.mix = nnx.Linear(WINDOW * WIDTH, WIDTH, rngs=rngs)
        self.moe_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.moe = moe

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jmoe.MoEStats]:
        past = jnp.pad(self.mix_norm(x), ((0, 0), (WINDOW - 1, 0), (0, 0)))
        x += self.mix(jnp.concatenate([past[:, i : i + CONTEXT] for i in range(WINDOW)], axis=-1))
        y, stats = self.moe(self.moe_norm(x))
        return x + y, stats


class Model(nnx.Module):
    """Maps bytes `[batch, CONTEXT]` to next-byte logits, and each layer's statistics stacked."""

    def __init__(self, config: jmoe.MoEConfig, rngs: nnx.Rngs, **moe_options: object) -> None:
        @nnx.split_rngs(splits=DEPTH)
        @nnx.vmap
        def make_blocks(rngs: nnx.Rngs) -> Block:
            return Block(jmoe.MoE(config, rngs=rngs, **moe_options), rngs)

        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.blocks = make_blocks(rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, text: jax.Array) -> tuple[jax.Array, jmoe.MoEStats]:
        each_block = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0))
        x, stats = each_block(self.embed(text), self.blocks)
        return self.head(self.norm(x)), stats


def next_byte_loss(model: Model, batch: jax.Array) -> tuple[jax.Array, jmoe.MoEStats]:
    logits, stats = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean(), stats


@nnx.jit(static_argnames="balance")
def train_step(model: Model, optimizer: nnx.Optimizer, batch: jax.Array, balance: str) -> jax.Array:
    def objective(model: Model) -> tuple[jax.Array, tuple[jax.Array, jmoe.MoEStats]]:
        loss, stats = next_byte_loss(model, batch)
        weight = BALANCE_LOSS_WEIGHT if balance == "loss" else 0.0
        return loss + weight * stats.balance_loss.sum(), (loss, stats)

    gradients, (loss, stats) = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, gradients)
    if balance == "bias":
        model.blocks.moe.update_selection_bias(stats.expert_load, rate=BIAS_RATE)
    return loss


def evaluate(model: Model, batches: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the mean loss over `batches`, and the experts' loads `[DEPTH, num_experts]`."""
    losses, stats = zip(*(_evaluate_batch(model, batch) for batch in batches), strict=True)
    return float(np.mean(losses)), np.sum([s.expert_load for s in stats], axis=0)


_evaluate_batch = nnx.jit(next_byte_loss)


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes to train on, and held-out batches that make up a tenth of the text."""
    # The topics repeat one another, so each paragraph is kept only once.
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8).astype(np.int32)
    size = BATCH * (CONTEXT + 1)
    batches = text[: len(text) // size * size].reshape(-1, BATCH, CONTEXT + 1)
    held_out = np.arange(len(batches)) % 10 == 0
    return batches[~held_out].reshape(-1), batches[held_out]


def train(
    *, recipe: str | None, balance: str, steps: int, seed: int, devices: int, evaluations: int = 1
) -> list[tuple[float, np.ndarray]]:
    """Trains a model, and returns what `evaluate` gives at evenly spaced steps."""
    text, held_out = load_text()
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    sampler, results = np.random.default_rng(seed), []
    mesh = Mesh(jax.devices()[:devices], ("expert",))
    with jax.set_mesh(mesh):
        model = Model(
            dataclasses.replace(CONFIG, selection_bias=balance == "bias"),
            nnx.Rngs(seed),
            recipe=recipe,
            dtype=jnp.bfloat16,  # The master weights stay float32.
            parallel=jmoe.parallel.ExpertParallel(mesh),
        )
        schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps, 3e-4)
        optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
        for step in (progress := trange(1, steps + 1, desc="training", unit="step")):
            loss = train_step(model, optimizer, sampler.choice(windows, BATCH), balance)
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if step * evaluations % steps < evaluations:
                results.append(evaluate(model, held_out))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="fp8_block", help="a recipe's name, or 'none'")
    parser.add_argument("--balance", default="loss", choices=["loss", "bias", "none"])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    if options["steps"] < 1:
        parser.error("--steps must be at least 1")
    if options["recipe"] == "none":
        options["recipe"] = None
    jax.config.update("jax_num_cpu_devices", 4)
    devices = max(n for n in (1, 2, 4) if n <= jax.device_count())

    print(f"{devices} x {jax.devices()[0].device_kind}, recipe {options['recipe']}")
    ((loss, load),) = train(**options, devices=devices)
    print(f"held-out loss: {loss:.3f} nats a byte (guessing scores {np.log(256):.3f})")
    for index, counts in enumerate(load):
        shares = " ".join(f"{share:5.1%}" for share in counts / counts.sum())
        print(f"layer {index} expert load: {shares}   max/mean {counts.max() / counts.mean():.2f}")


if __name__ == "__main__":
    main()
