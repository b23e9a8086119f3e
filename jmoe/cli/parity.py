"""`jmoe parity`: compares each MoE layer with transformers, on real text.

Each library reads the checkpoint itself. Hooks record the input, the chosen experts and the output
of each MoE module in transformers, and jmoe's layer then runs on the same input.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmoe.interop.family import TwoStacks, family_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import expand_home
from jmoe.interop.mapping.find import StoredLayer, candidate_prefixes, decoder_moe_layers
from jmoe.interop.mapping.read import read_layer
from jmoe.interop.pytorch.arrays import TorchTensor, is_torch, torch_to_numpy
from jmoe.nn.layer import MoE
from jmoe.reference.tolerances import relative_error, tolerance
from jmoe.utils.checks import check_count

# The share of tokens that may choose other experts. Rounding decides between nearly equal scores,
# and a bfloat16 model in transformers computes its scores in bfloat16, where jmoe uses float32.
_MAX_REROUTED = {"float32": 0.01, "bfloat16": 0.15}
# The kinds of model that run on text alone. Some families have only a multimodal one.
_HEADS = ("CausalLM", "ImageTextToText", "TokenClassification", "TextToWaveform")


class _Recording:
    """What one MoE module in transformers received, chose and returned. Hooks fill it in."""

    x: np.ndarray  # [T, H]
    expert_ids: np.ndarray | None = None  # [T, k]
    is_from_router = False
    y: np.ndarray  # [T, H]


def parity(
    source: str,
    revision: str | None,
    layers: list[int] | None,
    text: str | None,
    tokens: int,
    dtype: str,
) -> int:
    """Prints a line for each layer, and returns 1 if any layer is past a bound.

    Args:
      source, revision: The checkpoint, as in `load_moe`.
      layers: The layers to compare, or `None` for all.
      text: A UTF-8 file to run the model on, or `None` for a page of Python's manual.
      tokens: How many tokens of the text to use, at most.
      dtype: The dtype in which both libraries compute.
    """
    check_count("tokens", tokens)
    checkpoint = Checkpoint(source, revision)
    known = decoder_moe_layers(checkpoint)
    if not known or not set(layers or ()) <= set(known):
        raise ValueError(f"transformers runs MoE in layers {known} of {source}; choose from those")
    stored_layers = [StoredLayer(checkpoint, layer) for layer in layers or known]
    _check_comparable(stored_layers[0])
    token_ids, recordings = _run_transformers(
        stored_layers, checkpoint, _read_text(text), tokens, dtype
    )

    # In bfloat16 both libraries round, so they may differ by twice the error that each may have.
    bound = tolerance(dtype).output * (1 if dtype == "float32" else 2)
    print(f"{len(token_ids)} tokens in {dtype}. Errors are relative L2, with the same experts.")
    print("Layer  Tokens rerouted     Error  Median token")
    failures = []
    for stored, recording in zip(stored_layers, recordings, strict=True):
        rerouted, error, median = _compare(read_layer(stored, dtype=dtype), recording, token_ids)
        is_within = {"routing": rerouted <= _MAX_REROUTED[dtype], "arithmetic": error <= bound}
        faults = " and ".join(name for name, is_ok in is_within.items() if not is_ok)
        verdict = f"MISMATCH in {faults}" if faults else "ok"
        print(f"{stored.index:>5}{rerouted:>17.2%}{error:>10.1e}{median:>14.1e}  {verdict}")
        failures += [stored.index] if faults else []
    print(f"Bound{_MAX_REROUTED[dtype]:>17.2%}{bound:>10.1e}")
    print(f"{len(stored_layers) - len(failures)} of {len(stored_layers)} layers match.")
    return int(bool(failures))


def _read_text(file: str | None) -> str:
    if file is None:
        from pydoc_data.topics import topics

        return topics["types"]
    try:
        return expand_home(file).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _check_comparable(stored: StoredLayer) -> None:
    """Requires layers that each see the text's tokens once, and nothing else."""
    hf_config = stored.tensors.hf_config
    has_two_inputs = isinstance(family_of(hf_config), TwoStacks) or hf_config.get("canvas_length")
    if has_two_inputs or stored.config.router_mlp_size:
        raise ValueError(
            f"the layers of {stored.tensors.source} take more than the tokens of one text, which "
            "this command cannot record; compare a module of the model with jmoe.interop.from_torch"
        )


def _compare(
    layer: MoE, recording: _Recording, token_ids: np.ndarray
) -> tuple[float, float, float]:
    """Runs `layer` on a recorded input.

    Returns:
      The share of tokens for which the layer chooses other experts. Then, with the recorded experts
      forced, the relative L2 error of the whole output and that of the median token.
    """
    x, ids = jnp.asarray(recording.x), jnp.asarray(recording.expert_ids, jnp.int32)
    # An id of -1 leaves the choice to the router, and lets both calls share one compilation.
    _, stats = layer(x, expert_ids=jnp.full_like(ids, -1), token_ids=jnp.asarray(token_ids))
    y, _ = layer(x, expert_ids=ids, token_ids=jnp.asarray(token_ids))
    rerouted = (np.sort(stats.expert_ids) != np.sort(ids)).any(axis=1).mean()
    each = [relative_error(a, b) for a, b in zip(np.asarray(y), recording.y, strict=True)]
    return float(rerouted), relative_error(y, recording.y), float(np.median(each))


def _run_transformers(
    stored_layers: list[StoredLayer], checkpoint: Checkpoint, text: str, tokens: int, dtype: str
) -> tuple[np.ndarray, list[_Recording]]:
    """Runs the whole model once, and returns the token ids `[T]` and each layer's recording."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise ImportError(f"{error}; install it with pip install 'jmoe[torch]'") from None

    source = str(checkpoint.folder) if checkpoint.is_local else checkpoint.source
    safely: dict[str, Any] = {"revision": checkpoint.location.revision, "trust_remote_code": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **safely)
    if not (token_ids := tokenizer(text, verbose=False).input_ids[:tokens]):
        raise ValueError(f"the text gives no tokens; check it, and that {source} has a tokenizer")
    config = transformers.AutoConfig.from_pretrained(source, **safely)
    heads = (getattr(transformers, f"AutoModelFor{head}") for head in _HEADS)
    auto = next((h for h in heads if type(config) in h._model_mapping), transformers.AutoModel)
    model = auto.from_pretrained(
        source, dtype=dtype, use_safetensors=True, experts_implementation="eager", **safely
    )
    recordings = [_attach_hooks(model, stored) for stored in stored_layers]
    with torch.no_grad():
        getattr(model, "thinker", model)(torch.tensor([token_ids]), use_cache=False)
    return np.array(token_ids, np.int32), recordings


def _attach_hooks(model: Any, stored: StoredLayer) -> _Recording:
    """Hooks an MoE module of `model`, and returns the recording that the next run fills in."""
    modules, recording = dict(model.named_modules()), _Recording()
    candidates = candidate_prefixes(stored.tensors, stored.index)
    found = [(modules[prefix[:-1]], n) for prefix, n in candidates if prefix[:-1] in modules]
    module, naming = max(found, key=lambda pair: bool(pair[1].block))
    first = last = module
    if not naming.block:  # The decoder layer calls the parts itself, from the router to a norm.
        paths = "router.weight", "norms.routed_output"
        first, last = (getattr(module, naming.tensors[path].partition(".")[0]) for path in paths)

    def on_input(_: Any, arguments: Any) -> None:
        recording.x = _as_rows(arguments[0])

    def on_output(_: Any, arguments: Any, output: Any) -> None:
        if recording.expert_ids is None:
            raise ValueError(
                f"the routing of {type(module).__name__} cannot be recorded and replayed; compare "
                "the model's logits before and after jmoe.interop.patch_model"
            )
        recording.y = _as_rows(output if is_torch(output) else output[0])

    first.register_forward_pre_hook(on_input)
    last.register_forward_hook(on_output)
    for child in module.children():
        child.register_forward_hook(functools.partial(_record_experts, recording))
    if stored.config.num_zero_experts and not stored.config.router_mlp_size:
        # The experts receive real ids in place of those of the zero experts.
        router = getattr(module, naming.tensors["router.weight"].partition(".")[0])
        router.register_forward_hook(functools.partial(_record_router, recording))
    return recording


def _record_experts(recording: _Recording, module: Any, arguments: Any, output: Any) -> None:
    """Records the chosen experts, as a forward hook on each child of an MoE module.

    Most families call their experts with `(x, expert_ids, weights)`. Llama 4 does not, but its
    router returns scores `[T, E]` in which those of the unchosen experts are masked.
    """
    if recording.is_from_router:
        return
    if len(arguments) == 3 and not arguments[1].is_floating_point():
        recording.expert_ids = _as_rows(arguments[1])
    elif recording.expert_ids is None and hasattr(module, "top_k") and not is_torch(output):
        scores = output[0]
        if scores.is_floating_point():
            recording.expert_ids = _as_rows(scores.topk(module.top_k).indices)


def _record_router(recording: _Recording, module: Any, arguments: Any, output: Any) -> None:
    """Records the ids that a router returns last, as a forward hook."""
    recording.expert_ids, recording.is_from_router = _as_rows(output[-1]), True


def _as_rows(tensor: TorchTensor) -> np.ndarray:
    """Copies a tensor `[..., N]` to a NumPy array `[T, N]`."""
    return torch_to_numpy(tensor.reshape(-1, tensor.shape[-1])).copy()
