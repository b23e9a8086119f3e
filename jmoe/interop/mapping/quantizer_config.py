"""Checks that a `quantization_config` says nothing that makes a weight more than `code * scale`.

The tensors' dtypes and shapes give a format, but cannot show that the weights were rotated, or that
their codes are in another order. Only the config says so.
"""

import re
import reprlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jmoe.interop.files.checkpoint import TensorSource

_METHODS = ["fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "auto-round"]
_METHODS += ["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"]
# jmoe cannot read the codes of these methods, but they leave the modules that they skip as floats.
_OTHER_METHODS = ["awq", "gptq", "bitsandbytes", "eetq", "hqq", "quanto", "quark", "torchao"]
_FP8_ALGORITHMS = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"]
_FP4_ALGORITHMS = ["NVFP4", "MXFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"]
_PACKINGS = ["float-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized", "dense"]
_PACKINGS += ["mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "fakequant"]
# The values that jmoe reads, for the keys that say how codes and scales are stored.
_VALUES = {
    "fmt": ["e4m3", "e5m2", "e4m3fn"],
    "scale_fmt": ["ue8m0", "float", "float32"],
    "format": _PACKINGS,
    "quant_algo": [*_FP8_ALGORITHMS, *_FP4_ALGORITHMS, "MIXED_PRECISION"],
    "data_type": ["mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4", "fp", "fp8"],
    "packing_format": ["auto_round:llm_compressor", "auto_round:fp8", "llm_compressor"],
    "actorder": ["weight", "static"],  # These reorder the calibration, and not the stored columns.
}
# Keys that act on the input of a matrix, and so matter even if the matrix is stored as floats.
_TRANSFORM = re.compile(
    "rotat|hadamard|transform(?!er)|quarot|spinquant|smooth|permut|pre_quant|algo_config", re.I
)
_STORAGE = re.compile(
    "zero_?point|offset|desc_act|act_?order|reorder|swizzl|shuffl|interleav|transpos|layout"
    "|pack(?!ed_modules)|codebook|spars|lora|low_?rank|outlier|invert|inverse|reciprocal|double_quant",
    re.I,
)
# Keys that say which modules are quantized, how the scales were chosen, or what the tensors show.
_HARMLESS = re.compile(
    "quant_method|quantization(_status)?|config_groups|quantized_layers|weight_block_size|bits"
    "|group_size|sym(metric)?|num_bits|type|strategy|block_structure|dynamic|(scale|zp)_dtype"
    "|modules_to_(not_)?convert|ignore(d_layers)?|exclude(_modules)?|targets|weights|producer"
    "|(input|output)_activations|act(ivation)?_.*|kv_cache_.*|observer(_kwargs)?|(.*_)?version"
    "|global_compression_ratio|dequantize|iters|nsamples|seqlen|batch_size|block_name_to_quantize"
    "|packed_modules_mapping|run_compressed"
)


def check_quantizer_config(tensors: TensorSource, *, is_plain: bool) -> None:
    """Refuses by name a method or a key that changes what the weights mean.

    A key of which nothing is known gets a warning.

    Args:
      tensors: The model.
      is_plain: Whether the layer has only the tensors of a float layer. How codes are stored then
        does not matter.
    """
    config, unknown = tensors.quantization, set()
    method = config.get("quant_method")
    method = getattr(method, "value", method)  # In memory, transformers holds an enum.
    methods = _METHODS + _OTHER_METHODS if is_plain else _METHODS
    if method is not None and method not in methods:
        raise _refusal(tensors, "quant_method", method, _METHODS)
    for key, value in _settings(config):
        if key in ("symmetric", "sym") and value is False and not is_plain:
            raise _refusal(tensors, key, value)
        if not value or _FOLDED.get(key, lambda _: False)(value):
            continue
        if _TRANSFORM.search(key):
            raise _refusal(tensors, key, value)
        if is_plain:
            continue
        if key in _VALUES:
            if value not in _VALUES[key]:
                raise _refusal(tensors, key, value, _VALUES[key])
        elif _STORAGE.search(key):
            raise _refusal(tensors, key, value)
        elif not _HARMLESS.fullmatch(key):
            unknown.add(key)
    if unknown:
        warnings.warn(
            f"the quantization config of {tensors.source} has {reprlib.repr(sorted(unknown))}, "
            "which jmoe does not know and passes over; check that a weight is still code * scale",
            stacklevel=2,
        )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values of a config, and of its sections that describe weights."""
    yield from config.items()
    sections = [config.get("quantization"), config.get("weights")]
    for key in ("config_groups", "quantized_layers"):
        if isinstance(named := config.get(key), dict):
            sections += [part for name, part in named.items() if _may_hold_experts(name, part)]
    for section in sections:
        if isinstance(section, dict):
            yield from _settings(section)


def _may_hold_experts(name: str, section: Any) -> bool:
    """Returns False for a section whose modules are all attention or the head."""
    targets = section.get("targets") if isinstance(section, dict) else None
    names = targets if targets and isinstance(targets, list) else [name]
    elsewhere, experts = re.compile("attn|attention|lm_head"), re.compile("expert|mlp|moe|ffn")
    return any(experts.search(str(n)) or not elsewhere.search(str(n)) for n in names)


def _is_folded_into_weights(transforms: Any) -> bool:
    """Returns whether each transform of compressed-tensors was applied once, before saving."""
    try:
        steps = [step for group in transforms["config_groups"].values() for step in group["apply"]]
        return all(step["location"] in ("weight_input", "weight_output") for step in steps)
    except (AttributeError, KeyError, TypeError):
        return False


# Keys of compressed-tensors, each with the test for a value that leaves nothing to do on loading.
_FOLDED: dict[str, Callable[[Any], bool]] = {
    "transform_config": _is_folded_into_weights,
    "sparsity_config": lambda value: isinstance(value, dict) and value.get("format") == "dense",
}


def _refusal(
    tensors: TensorSource, key: str, value: Any, known: list[str] | None = None
) -> ValueError:
    return ValueError(
        f"the quantization config of {tensors.source} has {key}={reprlib.repr(value)}, which "
        "changes what the weights mean in a way that jmoe does not implement"
        + (f" (it reads {', '.join(known)})" if known else "")
        + "; load the unquantized model, or dequantize this one with the tool that made it"
    )
