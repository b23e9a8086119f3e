"""Turns a dense checkpoint into that of an MoE model with the same logits."""

from collections.abc import Iterator

import numpy as np

from jmoe.config import MoEConfig
from jmoe.interop.create import write_checkpoint
from jmoe.interop.families.dense import MLP_PREFIX, MLP_TENSORS, upcycled_config
from jmoe.interop.family import family_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.files.locations import Source
from jmoe.interop.mapping.publish import published_tensors
from jmoe.interop.mapping.slices import array_shapes
from jmoe.interop.tensors import published_prefix
from jmoe.nn.upcycling import cut
from jmoe.utils.checks import check_count, check_floats


def upcycle_checkpoint(
    source: Source,
    out: Source,
    *,
    num_experts: int,
    k: int,
    granularity: int = 1,
    seed: int = 0,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Writes an MoE model that gives a dense model's logits, as `jmoe.upcycle` does for one MLP.

    Llama and Mistral become Mixtral. Qwen2, Qwen3 and Granite become their own MoE families. It
    works on one layer and one shard at a time, and `out` appears whole or not at all.

    Args:
      source: A folder or a Hugging Face model id, with float weights. It is never written to.
      out: The folder to write.
      num_experts: The number of experts in each layer.
      k: The number of experts for each token.
      granularity: The number of narrower experts that an MLP is cut into before it is copied. It
        must divide `num_experts` and `k`. With `k=granularity`, a token costs what it did before.
      seed: Draws the routers, from a normal distribution with the config's `initializer_range`.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace a checkpoint that is already at `out`. The folder's other
        files stay.
      progress: Whether to show a progress bar on standard error.

    Example:
      >>> from transformers import MistralConfig, MistralForCausalLM
      >>> config = MistralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MistralForCausalLM(config).save_pretrained("dense")
      >>> jmoe.interop.upcycle_checkpoint("dense", "moe", num_experts=8, k=4, granularity=2)
      >>> jmoe.interop.load_moe("moe", layer=0).experts.up.shape
      (8, 16, 64)
    """
    for name, count in {"num_experts": num_experts, "k": k, "granularity": granularity}.items():
        check_count(name, count)
    check_count("seed", seed, minimum=0)
    checkpoint = Checkpoint(source, revision)
    if checkpoint.quantization:
        raise ValueError(f"{checkpoint.source} is quantized; start from the model's float weights")
    config = upcycled_config(checkpoint.raw_config, int(num_experts), int(k), int(granularity))
    write_checkpoint(
        out,
        config,
        _tensors(checkpoint, HFConfig(config), np.random.default_rng(seed), progress),
        source=source,
        revision=checkpoint.location.revision,
        overwrite=overwrite,
    )


def _tensors(
    checkpoint: Checkpoint, hf_config: HFConfig, rng: np.random.Generator, progress: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors of the MoE model with `hf_config`, with the experts first."""
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    family, deviation = family_of(hf_config), hf_config.number("initializer_range", 0.02)
    mlps = [_mlp_names(checkpoint, i) for i in range(hf_config.integer("num_hidden_layers"))]
    width = checkpoint.hf_config.integer("intermediate_size")
    for index, names in enumerate(tqdm(mlps, "upcycling", unit="layer", disable=not progress)):
        config = family.config(hf_config, index)
        dense = {matrix: checkpoint.read(name) for matrix, name in names.items()}
        for matrix, name in names.items():
            shape = (width, config.hidden_size)
            check_floats(repr(name), dense[matrix], shape[::-1] if matrix == "down" else shape)
        arrays = _layer_arrays(config, dense, rng, deviation)
        yield from published_tensors(arrays, family.namings[0], published_prefix(hf_config, index))
    replaced = {name for names in mlps for name in names.values()}
    yield from ((n, checkpoint.read(n)) for n in checkpoint.names if n not in replaced)


def _mlp_names(checkpoint: Checkpoint, index: int) -> dict[str, str]:
    """Returns the name of each matrix of one MLP, which must have those tensors and no others."""
    prefix = MLP_PREFIX.format(layer=index)
    names = {matrix: prefix + name for matrix, name in MLP_TENSORS.items()}
    present = {name for name in checkpoint.names if name.startswith(prefix)}
    if disputed := present ^ set(names.values()):
        raise ValueError(
            f"{checkpoint.source} {'has' if min(disputed) in present else 'lacks'} "
            f"{min(disputed)!r}; pass a causal language model whose MLPs have three float matrices"
        )
    return names


def _layer_arrays(
    config: MoEConfig, dense: dict[str, np.ndarray], rng: np.random.Generator, deviation: float
) -> dict[str, np.ndarray]:
    """Returns the arrays of one upcycled layer by path, in the dtype of the `dense` MLP."""
    pieces, dtype = cut(config, dense), dense["up"].dtype
    copy, piece = np.divmod(np.arange(config.num_experts), len(pieces["up"]))
    arrays = {f"experts.{name}": each.astype(dtype)[piece] for name, each in pieces.items()}
    for path, shape in array_shapes(config).items():
        if path == "shared.down":
            arrays[path] = np.zeros(shape, dtype)
        elif path not in arrays:
            arrays[path] = (deviation * rng.standard_normal(shape, np.float32)).astype(dtype)
    return arrays | {"router.weight": arrays["router.weight"][copy]}
