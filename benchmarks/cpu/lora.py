"""Compares a LoRA step on frozen MXFP4 experts with the frozen layer's step, and with PEFT's.

A step is the forward pass and the gradients of the tokens and of any adapter. PEFT cannot train on
MXFP4 on a CPU, so it gets the same weights dequantized.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from benchmarks.common.shapes import SHAPES
from benchmarks.common.timing import PAUSE, print_table
from benchmarks.cpu.arguments import positive
from benchmarks.cpu.workload import Workload
from jmoe.testing import relative_error

# bfloat16 logits send a few of PEFT's tokens to other experts, so the median token is compared.
_LARGEST_ERROR = 0.05


class Step(NamedTuple):
    """A training step that returns the tokens' gradient, and its temporaries if they are known."""

    run: Callable[[], np.ndarray]
    temporary_mib: float | None = None


def jmoe_step(layer: jmoe.MoE, x: np.ndarray) -> Step:
    def loss(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
        return jnp.sum(layer(x)[0].astype(jnp.float32) ** 2)

    gradients = nnx.grad(loss, argnums=(nnx.DiffState(0, nnx.LoRAParam), 1))
    compiled = jax.jit(gradients).lower(layer, x).compile()
    return Step(
        lambda: np.asarray(jax.block_until_ready(compiled(layer, x))[1]),
        compiled.memory_analysis().temp_size_in_bytes / 2**20,
    )


def peft_step(layer: jmoe.MoE, x: np.ndarray, dtype_name: str, implementation: str) -> Step:
    """Returns the step of transformers' Qwen3-MoE block under PEFT, with the layer's numbers."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import peft
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    def tensor(array: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(array, np.float32), dtype=getattr(torch, dtype_name))

    def stack(*matrices: jmoe.quant.QuantizedArray) -> torch.Tensor:
        each = (jax.tree.map(lambda a, e=e: a[e], matrices) for e in range(config.num_experts))
        return torch.stack([torch.cat([tensor(w.dequantize()) for w in own]) for own in each])

    config, weights = layer.config, layer._parameters().experts
    hf_config = qwen3.Qwen3MoeConfig(
        hidden_size=config.hidden_size,
        moe_intermediate_size=config.intermediate_size,
        num_experts=config.num_experts,
        num_experts_per_tok=config.routing.k,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        block = qwen3.Qwen3MoeSparseMoeBlock(hf_config)
    state = {"gate.weight": tensor(layer.router.weight[...])}
    state["experts.gate_up_proj"] = stack(weights.gate, weights.up)
    state["experts.down_proj"] = stack(weights.down)
    block.load_state_dict(state, assign=True)
    rank = weights.down_lora_a.shape[1]
    settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_parameters=list(state)[1:])
    model = peft.inject_adapter_in_model(settings, block)
    gate_up_b = np.concatenate([weights.gate_lora_b, weights.up_lora_b], axis=1)
    for wrapper, a, b in (
        (model.experts.base_layer, weights.gate_up_lora_a, gate_up_b),
        (model.experts, weights.down_lora_a, weights.down_lora_b),
    ):
        wrapper.lora_A["default"].weight.data = tensor(a).flatten(0, 1)
        wrapper.lora_B["default"].weight.data = tensor(b).permute(1, 2, 0).flatten(1)
    tokens = tensor(x[None]).requires_grad_()
    trained = [tokens, *(p for p in model.parameters() if p.requires_grad)]

    def run() -> np.ndarray:
        loss = model(tokens).float().square().sum()
        return torch.autograd.grad(loss, trained)[0][0].float().numpy()

    return Step(run)


def adapted(frozen: jmoe.MoE, rank: int) -> jmoe.MoE:
    """Returns a layer on the same weights, with an adapter that changes them by about a third."""
    layer, random = nnx.clone(frozen), np.random.default_rng(0)
    layer.add_lora(rank, rngs=nnx.Rngs(0))
    for b in (layer.experts.gate_lora_b, layer.experts.up_lora_b, layer.experts.down_lora_b):
        b.set_value(jnp.asarray(random.standard_normal(b.shape, np.float32) * 0.6 / rank**0.5))
    return layer


def measure(steps: dict[str, Step], rounds: int, budget: float) -> list[dict[str, object]]:
    """Times the steps in turns, checks that the last two agree, and returns a table's rows."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    results = {}
    for _ in range(rounds):
        for name, step in steps.items():
            walls = [wall for wall, _ in samples[name]]
            if not walls or sum(walls) + walls[-1] < budget:
                time.sleep(PAUSE)
                wall, cpu = time.perf_counter(), time.process_time()
                results[name] = step.run()
                samples[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    _, ours, *peers = results.values()
    for theirs in peers:
        if (error := statistics.median(map(relative_error, ours, theirs))) > _LARGEST_ERROR:
            raise SystemExit(f"the median token's gradient differs from PEFT's by {error:.1%}")
    medians = {name: np.median(found, axis=0) for name, found in samples.items()}
    (frozen_wall, frozen_cpu), frozen_mib = medians["Frozen"], steps["Frozen"].temporary_mib
    return [
        {
            "Step": name,
            "Temporaries, MiB": (mib := steps[name].temporary_mib)
            and f"{mib:.0f} ({mib / frozen_mib:.2f}x)",
            "Time, s": f"{wall:.2f} ({wall / frozen_wall:.2f}x)",
            "CPU time, s": f"{cpu:.2f} ({cpu / frozen_cpu:.2f}x)",
            "Samples": len(samples[name]),
        }
        for name, (wall, cpu) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=("qwen3", "granite", "tiny"), default="qwen3")
    add("--tokens", type=positive, default=4096)
    add("--rank", type=positive, default=16)
    add("--rounds", type=positive, default=5, help="the most samples of a step")
    add("--budget", type=float, default=35, help="seconds for them; the first is always taken")
    add("--peft", choices=("float32", "bfloat16", "none"), default="float32", help="its dtype")
    add("--implementation", choices=("grouped_mm", "eager"), default="grouped_mm", help="PEFT's")
    arguments = parser.parse_args()

    workload = Workload(SHAPES[arguments.shape])
    frozen = workload.layer(workload.experts("mxfp4"), "cpu")
    layer, x = adapted(frozen, arguments.rank), workload.batches(arguments.tokens, "even")[0]
    steps = {"Frozen": jmoe_step(frozen, x), "LoRA": jmoe_step(layer, x)}
    if arguments.peft != "none":
        choices = arguments.peft, arguments.implementation
        steps[f"PEFT, {' and '.join(choices)}"] = peft_step(layer, x, *choices)
    title = f"{arguments.shape}, {arguments.tokens} tokens, rank {arguments.rank}: medians"
    print_table(title, measure(steps, arguments.rounds, arguments.budget))


if __name__ == "__main__":
    main()
