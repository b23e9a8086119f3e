"""Quantizing a whole model, from disk to disk or from a trainer to a rollout engine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jmoe.interop.export.converter import Converter
from jmoe.interop.family import model_type_of
from jmoe.interop.files.checkpoint import CONFIG, Checkpoint, Source
from jmoe.interop.files.hf_config import Settings
from jmoe.interop.files.writer import Output, check_destination, writing
from jmoe.interop.mapping.find import Block, all_moe_layers


def quantize_stream(
    named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
    *,
    format: str,
    target: str,
    model_type: str | None = None,
    dense: bool = False,
    exclude: str | Iterable[str] = (),
) -> Iterator[tuple[str, Any]]:
    """Quantizes weights as they come, and yields what `quantize_checkpoint` would write.

    Args:
      named_tensors: Pairs of a name and a NumPy, JAX or torch array, or a dict of them. Names are
        those of a checkpoint or of a `state_dict`. Each result is the same kind of array.
      format, target, dense, exclude: As in `quantize_checkpoint`.
      model_type: The family. It is needed if a tensor holds all experts, as in a `state_dict`.
    """
    if model_type is not None:
        model_type = model_type_of(Settings({"model_type": model_type}))
    converter = Converter(format, target, model_type, dense, exclude)
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors

    def stream() -> Iterator[tuple[str, Any]]:  # Apart, so that a wrong argument raises at once.
        for name, tensor in pairs:
            yield from converter.convert(name, tensor)
        converter.finish()

    return stream()


def quantize_checkpoint(
    source: Source,
    out: Source,
    *,
    format: str,
    target: str = "transformers",
    dense: bool = False,
    exclude: str | Iterable[str] = (),
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Writes a copy of a checkpoint whose experts are quantized, one shard at a time.

    Routers, gates, norms and embeddings stay as they are. `out` appears whole or not at all.

    Args:
      source: A folder, or a Hugging Face model id. It is never written to.
      out: The folder to write.
      format: The name of a recipe, such as `"fp8_block"`.
      target: What will load the result, which decides the names of scales and the config's keys:
        `"transformers"`, `"vllm"`, `"sglang"`, `"vllm-ascend"` or `"compressed-tensors"`. If no
        spelling is known to load there, the error lists those that are.
      dense: Whether to quantize the projections of attention and of dense MLPs too.
      exclude: Modules to leave as floats: names, globs, or regexes after `"re:"`. Each must match
        the whole name of a layer's routed experts, shared expert, attention or dense MLP, or of a
        module around them.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace a checkpoint that is already at `out`.
      progress: Whether to show a progress bar on standard error.
    """
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    checkpoint = Checkpoint(source, revision)
    converter = Converter(format, target, model_type_of(checkpoint.settings), dense, exclude)
    destination = check_destination(checkpoint, out, overwrite)
    if checkpoint.quantization:
        raise ValueError(
            f"{checkpoint.source} is already quantized, and codes are never quantized again; "
            "start from the model's float weights"
        )
    shards = checkpoint.shards()
    for layer in all_moe_layers(checkpoint):
        Block(checkpoint, layer)  # Finds a damaged block now, and not after an hour's work.

    total = sum(shard.nbytes(name) for shard in shards.values() for name in shard.names)
    names: list[str] = []
    with (
        writing(checkpoint, destination, overwrite) as output,
        tqdm(desc=format, total=total, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        for file, shard in shards.items():
            tensors: dict[str, Any] = {}
            for name in shard.names:
                tensors.update(converter.convert(name, shard.read(name)))
                bar.update(shard.nbytes(name))
            names += tensors
            if tensors:
                output.write_shard(file, tensors)
        converter.finish()
        _describe(output, checkpoint, converter, names)


def _describe(
    output: Output, checkpoint: Checkpoint, converter: Converter, names: list[str]
) -> None:
    """Tells the target what was quantized. A head that is tied has no tensor, and is a float."""
    spelling = converter.spelling
    if spelling.label is None:
        kept = sorted(converter.kept | {"lm_head"})
        quantization = spelling.config | dict.fromkeys(spelling.exclusion_keys, kept)
        output.write_json(CONFIG, checkpoint.config | {"quantization_config": quantization})
        return
    labels = {
        name: spelling.label if name in converter.quantized else "FLOAT"
        for name in sorted({*names, "lm_head.weight"})
    }
    output.write_json("quant_model_description.json", {"group_size": 32} | labels)
