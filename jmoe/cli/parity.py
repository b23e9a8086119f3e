"""`jmoe parity`: each layer against transformers, with both reading the checkpoint themselves."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.mapping.find import Block, block_places, decoder_moe_layers
from jmoe.interop.mapping.read import read_layer
from jmoe.interop.pytorch.arrays import is_torch, torch_to_numpy
from jmoe.nn.layer import MoE
from jmoe.reference.tolerances import relative_error, tolerance
from jmoe.utils.checks import check_count

# Close scores fall either way, and in bfloat16 transformers rounds them first.
_MOST_REROUTED = {"float32": 0.01, "bfloat16": 0.15}


@dataclasses.dataclass
class _Trace:
    """What a block in transformers was given, chose and returned."""

    x: Any = None
    expert_ids: Any = None
    y: Any = None


def parity(
    source: str,
    revision: str | None,
    layers: list[int] | None,
    text: str | None,
    tokens: int,
    dtype: str,
) -> int:
    """Prints a line for each layer, and returns 1 if any is past a bound."""
    check_count("tokens", tokens)
    checkpoint = Checkpoint(source, revision)
    known = decoder_moe_layers(checkpoint)
    if not known or not set(layers or ()) <= set(known):
        raise ValueError(f"transformers runs MoE in layers {known} of {source}; choose from those")
    blocks = [Block(checkpoint, layer) for layer in layers or known]
    token_ids, traces = _run_transformers(blocks, revision, _read_text(text), tokens, dtype)

    # In 16 bits both sides round, so they may lie twice as far apart as either from the truth.
    bound = tolerance(dtype).output * (1 if dtype == "float32" else 2)
    print(f"{len(token_ids)} tokens in {dtype}. Errors are relative L2, with the same experts.")
    print("Layer  Tokens rerouted     Error  Median token")
    failures = []
    for block, trace in zip(blocks, traces, strict=True):
        rerouted, error, median = _compare(read_layer(block, dtype=dtype), trace, token_ids)
        is_within = {"routing": rerouted <= _MOST_REROUTED[dtype], "arithmetic": error <= bound}
        faults = " and ".join(name for name, is_ok in is_within.items() if not is_ok)
        verdict = f"MISMATCH in {faults}" if faults else "ok"
        print(f"{block.layer:>5}{rerouted:>17.2%}{error:>10.1e}{median:>14.1e}  {verdict}")
        failures += [block.layer] if faults else []
    print(f"Bound{_MOST_REROUTED[dtype]:>17.2%}{bound:>10.1e}")
    print(f"{len(blocks) - len(failures)} of {len(blocks)} layers match.")
    return int(bool(failures))


def _read_text(file: str | None) -> str:
    if file is None:
        from pydoc_data.topics import topics

        return topics["types"]
    try:
        return Path(file).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _compare(layer: MoE, trace: _Trace, token_ids: np.ndarray) -> tuple[float, float, float]:
    """The share of tokens that choose other experts, and the errors when they are not let to."""
    x, ids = jnp.asarray(trace.x), jnp.asarray(trace.expert_ids, jnp.int32)
    _, stats = layer(x, expert_ids=jnp.full_like(ids, -1), token_ids=jnp.asarray(token_ids))
    y, _ = layer(x, expert_ids=ids, token_ids=jnp.asarray(token_ids))
    rerouted = (np.sort(stats.expert_ids) != np.sort(ids)).any(axis=1).mean()
    each = [relative_error(a, b) for a, b in zip(np.asarray(y), trace.y, strict=True)]
    return float(rerouted), relative_error(y, trace.y), float(np.median(each))


def _run_transformers(
    blocks: list[Block], revision: str | None, text: str, tokens: int, dtype: str
) -> tuple[np.ndarray, list[_Trace]]:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise ImportError(f"{error}; install it with pip install 'jmoe[torch]'") from None

    source, safely = blocks[0].tensors.source, {"revision": revision, "trust_remote_code": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **safely)
    if not (token_ids := tokenizer(text, verbose=False).input_ids[:tokens]):
        raise ValueError(f"the text gives no tokens; check it, and that {source} has a tokenizer")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, use_safetensors=True, experts_implementation="eager", **safely
    )
    traces = [_trace(model, block) for block in blocks]
    with torch.no_grad():
        model(torch.tensor([token_ids]), use_cache=False)
    return np.array(token_ids, np.int32), traces


def _trace(model: Any, block: Block) -> _Trace:
    """Hooks that fill a trace when the model runs."""
    modules, trace = dict(model.named_modules()), _Trace()
    places = block_places(block.tensors, block.layer)
    module = next(modules[prefix[:-1]] for prefix, _ in places if prefix[:-1] in modules)

    def on_block(_: Any, arguments: Any, output: Any) -> None:
        trace.x, trace.y = _rows(arguments[0]), _rows(output if is_torch(output) else output[0])

    module.register_forward_hook(on_block)
    for child in module.children():
        child.register_forward_hook(functools.partial(_note_experts, trace))
    return trace


def _note_experts(trace: _Trace, module: Any, arguments: Any, output: Any) -> None:
    """Experts are called with ids. Where they are not, the router masks the scores of the rest."""
    if len(arguments) == 3 and not arguments[1].is_floating_point():
        trace.expert_ids = _rows(arguments[1])
    elif trace.expert_ids is None and hasattr(module, "top_k") and not is_torch(output):
        trace.expert_ids = _rows(output[0].topk(module.top_k).indices)


def _rows(tensor: Any) -> np.ndarray:
    return torch_to_numpy(tensor.reshape(-1, tensor.shape[-1])).copy()
