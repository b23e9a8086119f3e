"""transformers' MoE block as a peer process for `layer.py`. It needs no jax.

`peers.py` describes its arguments and requests. A request ends with the experts' implementation,
and `forward` or `training`.
"""

# ruff: noqa: E402
import itertools
import os
import sys
import time
from pathlib import Path

sys.modules["torchao"] = None  # transformers would import it, slowly and with warnings.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock


def load(path: Path, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """As many arrays of this shape as the file holds, in memory that torch allocated."""
    return torch.tensor(np.fromfile(path, np.float32).reshape(-1, *shape), dtype=dtype)


def build(
    folder: Path, config: transformers.Qwen3MoeConfig, dtype: torch.dtype
) -> Qwen3MoeSparseMoeBlock:
    hidden, width = config.hidden_size, config.moe_intermediate_size

    def stack(name: str, *shape: int) -> torch.Tensor:
        few = load(folder / name, dtype, *shape)
        return few[torch.arange(config.num_experts) % len(few)]

    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    state = {
        "gate.weight": load(folder / "router", dtype, hidden),
        "experts.gate_up_proj": torch.cat([stack(n, width, hidden) for n in ("gate", "up")], dim=1),
        "experts.down_proj": stack("down", hidden, width),
    }
    block.load_state_dict(state, assign=True)
    return block.eval()


def run(block: Qwen3MoeSparseMoeBlock, x: torch.Tensor, train: bool) -> torch.Tensor:
    """The output or, in training, the input's gradient. Those of the weights are computed too."""
    with torch.set_grad_enabled(train):
        x = x.detach().requires_grad_(train)
        y = block(x[None])[0]
        if train:
            return torch.autograd.grad(y.float().square().sum(), [x, *block.parameters()])[0]
        return y


def main() -> None:
    folder, dtype = Path(sys.argv[1]), getattr(torch, sys.argv[7])
    hidden, width, experts, k, copies = map(int, sys.argv[2:7])
    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=k,
        norm_topk_prob=True,
    )
    blocks = itertools.cycle([build(folder, config, dtype) for _ in range(copies)])
    print(f"transformers {transformers.__version__} on torch {torch.__version__}", flush=True)
    for line in sys.stdin:
        tokens, save, config._experts_implementation, mode = line.split()
        batches = load(folder / "x", dtype, int(tokens), hidden).unbind()
        start = time.perf_counter()
        results = [run(next(blocks), x, mode == "training") for x in batches]
        seconds = (time.perf_counter() - start) / len(batches)
        if save == "1":
            torch.stack(results).float().numpy().tofile(folder / "y")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
