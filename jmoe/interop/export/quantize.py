"""Quantizes a whole model, from disk to disk or from a trainer to an inference engine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jmoe.interop.export.caster import Caster
from jmoe.interop.export.converter import Converter
from jmoe.interop.export.float_modules import FloatModules
from jmoe.interop.export.granite import GraniteAsMixtral
from jmoe.interop.export.source import QUANTIZER_FILES, FloatSource, without_quantization
from jmoe.interop.export.support import choose_scheme, is_written_as_mixtral, plain_naming
from jmoe.interop.export.targets import TARGETS
from jmoe.interop.family import FAMILIES, model_type_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.files.locations import CONFIG, Source
from jmoe.interop.files.side_files import ASCEND_CONFIG
from jmoe.interop.files.writer import CheckpointWriter, check_destination, write_atomically
from jmoe.interop.pytorch.arrays import AnyArray
from jmoe.utils.checks import check_choice


def quantize_stream(
    named_tensors: Iterable[tuple[str, AnyArray]] | Mapping[str, AnyArray],
    *,
    format: str,
    target: str,
    model_type: str | None = None,
    dense: bool = False,
    exclude: str | Iterable[str] = (),
) -> Iterator[tuple[str, AnyArray]]:
    """Quantizes weights as they arrive, and yields what `quantize_checkpoint` would write.

    Use it to push a trainer's weights to an inference engine without writing a checkpoint. It
    also works under `jit`, where it cannot refuse weights that hold NaN or inf.

    Args:
      named_tensors: Pairs of a name and a NumPy, JAX or torch array, or a dict of them. The names
        are those of a checkpoint, of a `state_dict` or of `moe_tensors`.
      format: As in `quantize_checkpoint`, or `"bfloat16"`, which only rounds the same matrices to
        that dtype, and suits every family and target.
      target, dense, exclude: As in `quantize_checkpoint`.
      model_type: The model's family. It is required if a tensor is fused or transposed, as the
        experts in a `state_dict` are. Such a tensor is yielded as the published checkpoint has it.

    Returns:
      An iterator over pairs of a name and an array, of the same library as the input. A quantized
      matrix gives its codes and then its scales. Other tensors pass through. A matrix that engines
      fuse with others may be held back until those have come.

    Example:
      >>> weights = {"model.layers.0.mlp.experts.0.up_proj.weight": jnp.ones((32, 64))}
      >>> for name, array in jmoe.interop.quantize_stream(weights, format="mxfp8", target="vllm"):
      ...     print(name, array.dtype, array.shape)
      model.layers.0.mlp.experts.0.up_proj.weight float8_e4m3fn (32, 64)
      model.layers.0.mlp.experts.0.up_proj.weight_scale uint8 (32, 2)
    """
    if model_type is not None:
        model_type = model_type_of(HFConfig({"model_type": model_type}))
    if format != "bfloat16" and is_written_as_mixtral(model_type, target):
        raise ValueError(
            f"{target} loads a quantized {model_type} model only as a Mixtral model, which a "
            "stream cannot make of it; choose the target 'vllm' or 'sglang', or use "
            "quantize_checkpoint"
        )
    options = target, model_type, dense, exclude
    converter = Caster(*options) if format == "bfloat16" else Converter(format, *options)
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors

    # The generator is an inner function so that a bad argument raises before the first `next`.
    def stream() -> Iterator[tuple[str, AnyArray]]:
        for name, tensor in pairs:
            yield from converter.convert(name, tensor)
        yield from converter.flush()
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
    """Writes a copy of a checkpoint in which the routed and shared experts are quantized.

    It works on one shard at a time. Routers, the shared expert's gate, norms and embeddings stay as
    they are. `out` appears whole or not at all.

    Args:
      source: A folder or a Hugging Face model id, which is never written to. If it is quantized,
        its weights are decoded first, and codes that already have the format are kept.
      out: The folder to write.
      format: The name of a recipe, such as `"fp8_block"`, whose format the weights take. With
        `"bfloat16"`, the copy holds only floats.
      target: The program that will load the result: `"transformers"`, `"vllm"`, `"sglang"`,
        `"vllm-ascend"` or `"compressed-tensors"`. It decides the names of the scales and the keys
        in the config. If it is not known to load `format`, the error lists what it does load.
      dense: Whether to quantize the projections of attention and of dense MLPs too.
      exclude: The modules to leave as floats, as names, globs, or regexes that start with `"re:"`.
        Each must match the whole name of a layer's routed experts, shared expert, attention or
        dense MLP, or of a module that contains one, such as `"model.layers.0"`.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace a checkpoint that is already at `out`. The folder's other
        files stay.
      progress: Whether to show a progress bar on standard error.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> jmoe.interop.quantize_checkpoint("tiny-mixtral", "tiny-mxfp8", format="mxfp8")
      >>> print(jmoe.interop.load_moe("tiny-mxfp8", layer=0).experts.up.format)
      e4m3 1x32 ue8m0
    """
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    checkpoint = Checkpoint(source, revision)
    model_type = model_type_of(checkpoint.hf_config)
    is_cast = format == "bfloat16"
    # These refuse an export before any shard is downloaded.
    check_choice("target", target, TARGETS)
    if not is_cast:
        choose_scheme(format, target, model_type)
    is_rewritten = not is_cast and is_written_as_mixtral(model_type, target)
    mixtral = GraniteAsMixtral(checkpoint.raw_config) if is_rewritten else None
    destination = check_destination(checkpoint, out, overwrite)
    naming = FAMILIES[model_type].namings[0] if is_cast else plain_naming(model_type)
    floats, options = FloatSource(checkpoint, naming), (target, model_type, dense, exclude)
    converter = Caster(*options) if is_cast else Converter(format, *options, floats)

    names: list[str] = []
    total = floats.size
    with (
        write_atomically(checkpoint, destination, overwrite, QUANTIZER_FILES) as writer,
        tqdm(desc=format, total=total, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        for file in checkpoint.shards():
            tensors: dict[str, AnyArray] = {}
            for name, tensor in floats.read_shard(file, bar.update):
                scaled = mixtral.scaled(name, tensor) if mixtral else tensor
                tensors.update(converter.convert(name, scaled))
            names += tensors
            if tensors:
                writer.write_shard(file, tensors)
        converter.finish()
        config = without_quantization(mixtral.config if mixtral else checkpoint.raw_config)
        if isinstance(converter, Converter):
            config |= _describe_quantization(writer, HFConfig(config), converter, target, names)
        if config != checkpoint.raw_config:
            writer.write_json(CONFIG, config)


def _describe_quantization(
    writer: CheckpointWriter, config: HFConfig, converter: Converter, target: str, names: list[str]
) -> dict[str, Any]:
    """Tells the target which of the tensors in `names` are quantized.

    Returns the entries to add to config.json, or writes the file that the target reads instead.
    """
    scheme = converter.scheme
    if scheme.label is None:
        modules = FloatModules(config, converter.kept, converter.converted)
        takes_patterns = scheme.config["quant_method"] == "compressed-tensors"
        listed = modules.names_and_patterns() if takes_patterns else modules.names(target)
        return {"quantization_config": scheme.config | dict.fromkeys(scheme.exclusion_keys, listed)}
    labels = {
        name: scheme.label if name in converter.quantized else "FLOAT"
        for name in sorted({*names, "lm_head.weight"})  # A tied head has no tensor.
    }
    writer.write_json(ASCEND_CONFIG, {"group_size": 32} | labels)
    return {}
