"""transformers' MoE block as a peer process for `layer.py`. It needs no jax.

It reads one JSON request a line, and answers each with one line. Tensors travel as files of
bfloat16 bits in the folder that is its argument.
"""

import json
import sys
import time
from pathlib import Path

# This folder goes last, or its kernels.py would hide the package that transformers imports.
sys.path.sort(key=lambda folder: folder.endswith("benchmarks"))

import numpy as np
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(path: Path) -> torch.Tensor:
    return torch.from_numpy(np.load(path)).view(torch.bfloat16).to(DEVICE)


def build(folder: Path, k: int) -> Qwen3MoeSparseMoeBlock:
    router, gate, up, down = (load(folder / f"{n}.npy") for n in ("router", "gate", "up", "down"))
    config = transformers.Qwen3MoeConfig(
        num_experts=up.shape[0],
        moe_intermediate_size=up.shape[1],
        hidden_size=up.shape[2],
        num_experts_per_tok=k,
        norm_topk_prob=True,
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    state = {
        "gate.weight": router,
        "experts.gate_up_proj": torch.cat([gate, up], dim=1),
        "experts.down_proj": down,
    }
    block.load_state_dict(state, assign=True)
    return block.eval()


def run(block: Qwen3MoeSparseMoeBlock, x: torch.Tensor, train: bool) -> torch.Tensor:
    """The output or, in training, the input's gradient. Those of the weights are computed too."""
    with torch.set_grad_enabled(train):
        x = x.detach().requires_grad_(train)
        y = block(x[None])[0]
        if train:
            y = torch.autograd.grad(y.float().square().sum(), [x, *block.parameters()])[0]
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return y


def main() -> None:
    folder = Path(sys.argv[1])
    block = build(folder, k=int(sys.argv[2]))
    versions = f"torch {torch.__version__}, transformers {transformers.__version__} on {DEVICE}"
    print(json.dumps(versions), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        block.experts.config._experts_implementation = request["implementation"]
        batches = load(folder / "x.npy")
        if request["save"]:
            batches = batches[:1]
        start = time.perf_counter()
        for x in batches:
            y = run(block, x, request["train"])
        seconds = (time.perf_counter() - start) / len(batches)
        if request["save"]:
            np.save(folder / "y.npy", y.float().cpu().numpy())
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
