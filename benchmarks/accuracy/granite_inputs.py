"""The inputs that Granite's MoE blocks see on real text, captured with transformers.

As a script, it saves one layer's input and output to the .npz file that is its argument, for
environments that have no PyTorch.
"""

import inspect
import sys
import textwrap
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 256  # Of prose, and as many again of code.


def capture(layers: list[int]) -> dict[int, tuple[torch.nn.Module, np.ndarray]]:
    """For each of the layers, its float32 block and its input `[2, TOKENS, H]`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    texts = topics["objects"], inspect.getsource(textwrap)
    token_ids = torch.tensor([tokenizer(text).input_ids[:TOKENS] for text in texts])

    blocks, inputs = {i: model.layers[i].block_sparse_moe for i in layers}, {}
    hooks = [
        block.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0].numpy()}))
        for block in blocks.values()
    ]
    with torch.no_grad():
        model(token_ids)
    for hook in hooks:
        hook.remove()
    return {i: (block, inputs[block]) for i, block in blocks.items()}


if __name__ == "__main__":
    block, x = capture([12])[12]
    np.savez(sys.argv[1], model=MODEL, layer=12, x=x, y=block(torch.tensor(x)).detach().numpy())
