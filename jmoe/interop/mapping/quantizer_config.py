"""Checks that a `quantization_config` says nothing about the weights that jmoe does not implement.

`declared.py` reads the keys that choose a layout. Another key may say that the weights were
rotated, or that their codes are in another order, and the tensors would not show it.
"""

import re
import reprlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.declared import MODELOPT_ALGORITHMS, quant_method

_METHODS = ["fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "auto-round"]
_METHODS += ["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"]
_METHODS += ["awq", "gptq", "quark", "w4afp8"]
# jmoe cannot read the codes of these methods, but they leave the modules that they skip as floats.
_OTHER_METHODS = ["bitsandbytes", "eetq", "hqq", "quanto", "torchao"]
_PACKINGS = ["float-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized", "dense"]
_PACKINGS += ["mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "fakequant"]
_PACKINGS += ["int-quantized"]
_AUTO_ROUND = ["llm_compressor", "fp8", "auto_gptq", "gptq", "gptqmodel", "auto_awq", "awq"]
_Values = dict[str, list[str] | None]
# The values that jmoe reads, for the keys that say how codes and scales are stored.
_VALUES: _Values = {
    "fmt": ["e4m3", "e5m2", "e4m3fn", "float8_e4m3fn", "float8_e5m2"],
    "scale_fmt": ["ue8m0", "float", "float32"],
    "format": _PACKINGS,
    "quant_algo": MODELOPT_ALGORITHMS,
    "moe_quant_algo": MODELOPT_ALGORITHMS,
    "data_type": ["mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4", "fp", "fp8", "int"],
    "packing_format": ["auto_round", "llm_compressor", *(f"auto_round:{n}" for n in _AUTO_ROUND)],
    "actorder": ["weight", "static"],  # These reorder the calibration, and not the stored columns.
    "pack_dtype": ["int32"],
}
_AWQ_KERNELS, _GPTQ_VERSIONS = ["gemm", "GEMM"], ["gptq", "gptq_v2"]
# For some methods, the values that replace those. `None` is for a key that may have any value.
_INTEGERS: _Values = dict.fromkeys(("sym", "zero_point", "desc_act", "pack_impl"))
_OWN_VALUES: dict[str, _Values] = {
    "awq": _INTEGERS | dict.fromkeys(("version", "format", "checkpoint_format"), _AWQ_KERNELS),
    "gptq": _INTEGERS | dict.fromkeys(("format", "checkpoint_format"), _GPTQ_VERSIONS),
    "auto-round": _INTEGERS,
}
# Keys that act on the input of a matrix, and so matter even if the matrix is stored as floats.
_TRANSFORM = re.compile(
    "rotat|hadamard|transform(?!er)|quarot|spinquant|smooth|permut|pre_quant|algo_config", re.I
)
_STORAGE = re.compile(
    "zero_?point|offset|desc_act|act_?order|reorder|swizzl|shuffl|interleav|transpos|layout"
    "|marlin|pack(?!ed_modules)|codebook|spars|lora|low_?rank|outlier|invert|inverse|reciprocal|double_quant",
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
    # Those of AWQ, GPTQ and AutoRound.
    "|w_bit|q_group_size|backend|do_fuse|fuse_max_seq_len|modules_to_fuse|(use_)?exllama(_config)?"
    "|damp_.*|static_groups|true_sequential|lm_head|meta|method|model_(name_or_path|file_base_name)"
    "|modules_in_block_to_quantize|dataset|cache_block_outputs|model_seqlen|use_cuda_fp16|provider"
    "|extra_config|to_quant_block_names|enable_.*|(minmax_)?lr|amp|low_gpu_mem_usage"
    "|gradient_accumulate_steps"
    # Those of Quark.
    "|(global|layer|layer_type)_quant_config|export|quant_mode|softmax_quant_spec"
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
    method = quant_method(config)
    methods = _METHODS + _OTHER_METHODS if is_plain else _METHODS
    if method is not None and method not in methods:
        raise _refusal(tensors, "quant_method", method, _METHODS)
    for key, value, values in _settings(config, method):
        if key in values and values[key] is None:
            continue
        if key in ("symmetric", "sym") and value is False and not is_plain:
            raise _refusal(tensors, key, value)
        if not value or _FOLDED.get(key, lambda _: False)(value):
            continue
        if _TRANSFORM.search(key):
            raise _refusal(tensors, key, value)
        if is_plain:
            continue
        if known := values.get(key):
            if value not in known:
                raise _refusal(tensors, key, value, known)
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


def _settings(config: dict[str, Any], method: str | None) -> Iterator[tuple[str, Any, _Values]]:
    """Yields the keys and values of a config, and of its sections that describe weights.

    Each comes with the values that jmoe reads in its section.
    """
    values = {**_VALUES, **_OWN_VALUES.get(method or "", {})}
    if config.get("type") == "int":  # The weights of a group of compressed-tensors.
        values |= dict.fromkeys(("symmetric", "actorder"))
    if config.get("quant_algo") in ("W4A16_AWQ", "NVFP4_AWQ") or "weights" in config:
        values["pre_quant_scale"] = None  # Its tensors are applied, or else refused as unused.
    yield from ((key, value, values) for key, value in config.items())
    sections = [config.get("quantization"), config.get("weights")]
    for key in ("config_groups", "quantized_layers"):
        if isinstance(named := config.get(key), dict):
            sections += [part for name, part in named.items() if _may_hold_experts(name, part)]
    for section in sections:
        if isinstance(section, dict):
            yield from _settings(section, method)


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


def _only_changed_weights(algorithms: Any) -> bool:
    """Returns whether each of Quark's algorithms is one that leaves a plain model behind."""
    plain = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")
    return isinstance(algorithms, list) and all(
        isinstance(each, dict) and each.get("name") in plain for each in algorithms
    )


# Some keys, each with the test for a value that leaves nothing to do on loading.
_FOLDED: dict[str, Callable[[Any], bool]] = {
    "transform_config": _is_folded_into_weights,
    "algo_config": _only_changed_weights,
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
