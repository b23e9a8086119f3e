"""Qwen3's MoE layer in PyTorch: by transformers, by Liger, and plainly in float32."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Layer = Callable[[Tensor], Tensor]  # From tokens `[T, H]` to the output.


class Weights(NamedTuple):
    """The parameters as transformers stores them: `[E, H]`, `[E, 2I, H]` and `[E, H, I]`."""

    router: Tensor
    gate_up: Tensor
    down: Tensor


def route(x: Tensor, router: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each token's experts, and their float32 weights."""
    logits, ids = functional.linear(x, router).topk(k)
    return ids, logits.float().softmax(dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return functional.silu(gate) * up


def plain_layer(
    weights: Weights, k: int, round_rows: Callable[[Tensor], Tensor] = lambda x: x
) -> Layer:
    """Returns the oracle, which runs the experts one after another in float32.

    `round_rows` is applied to the input of both matmuls.
    """

    def layer(x: Tensor) -> Tensor:
        ids, scores = route(x.float(), weights.router.float(), k)
        rows = round_rows(x.float())
        y = torch.zeros_like(rows)
        for expert, (gate_up, down) in enumerate(zip(weights.gate_up, weights.down, strict=True)):
            tokens, ranks = torch.where(ids == expert)
            if len(tokens):
                # Every contender stores these products in bfloat16 before it rounds any further.
                hidden = round_rows(swiglu((rows[tokens] @ gate_up.float().T).bfloat16()))
                y.index_add_(0, tokens, scores[tokens, ranks, None] * (hidden @ down.float().T))
        return y

    return layer


def transformers_layer(weights: Weights, k: int, implementation: str) -> Layer:
    """Returns transformers' block, whose parameters are `weights` themselves."""
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    num_experts, hidden_size, intermediate_size = weights.down.shape
    config = Qwen3MoeConfig(
        hidden_size=hidden_size,
        moe_intermediate_size=intermediate_size,
        num_experts=num_experts,
        num_experts_per_tok=k,
        norm_topk_prob=True,
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        block = modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj = weights
    return lambda x: block(x[None])[0]


def liger_layer(weights: Weights, k: int) -> Layer:
    """Returns Liger's fused experts behind a router. Its first call tunes its kernels."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def layer(x: Tensor) -> Tensor:
        ids, scores = route(x, weights.router, k)
        arguments = x, weights.gate_up, weights.down, ids.int(), scores.to(x.dtype)
        return LigerFusedMoEFunction.apply(*arguments)

    return layer


def restart_ligers_tuning() -> None:
    """Makes Liger's next call tune again, in a new order.

    Processes that compile in different orders share the work, through Triton's cache on disk.
    """
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            kernel.cache.clear()
            random.shuffle(kernel.configs)
