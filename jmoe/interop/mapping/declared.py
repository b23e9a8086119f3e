"""Reads from a `quantization_config` the layouts that a model's matrices may have.

Tensors cannot settle this. The same bytes are INT8, INT4 or FP4, and 192 rows with two scales could
be blocks of 128 or of 96. A config may name several layouts, for different modules.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping import layouts
from jmoe.interop.mapping.layouts import (
    MX_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    SQUARE,
    Layout,
    symmetric,
)
from jmoe.quant.blocks import Block
from jmoe.quant.formats import Format

Config = dict[str, Any]
# Each is a layout, or the name of a format that jmoe does not read.
_Found = Iterator[Layout | str]

_MXFP4 = (layouts.MXFP4, layouts.GPT_OSS_MXFP4, layouts.CT_MXFP4)
_NVFP4 = (layouts.NVFP4, layouts.CT_NVFP4, layouts.MODELOPT_STACKED_NVFP4)
# What a config allows that names no format of its own, as `{"quant_method": "fp8"}` does not.
_USUAL = (*_MXFP4, *_NVFP4, symmetric(layouts.CT_INT4))
_FP8_ALGORITHMS: dict[str, tuple[Block, ...]] = {
    "FP8": (PER_TENSOR,),
    "FP8_PER_CHANNEL_PER_TOKEN": (PER_CHANNEL, PER_TENSOR),  # A stack's "channels" are its experts.
    "FP8_PB_WO": (SQUARE,),
    "MXFP8": (MX_BLOCK,),
}
_OTHER_ALGORITHMS: dict[str, tuple[Layout, ...]] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4"), _MXFP4),
    "W4A8_MXFP4_FP8": (replace(layouts.MXFP4, input_element="e4m3"),),
    "NVFP4_AWQ": (layouts.MODELOPT_NVFP4_AWQ,),
    "W4A8_NVFP4_FP8": (layouts.MODELOPT_NVFP4_FP8,),
    "W4A16_AWQ": (layouts.MODELOPT_INT4_AWQ,),
    "W8A16": (symmetric(layouts.INT8),),
}
MODELOPT_ALGORITHMS = [*_FP8_ALGORITHMS, *_OTHER_ALGORITHMS, "MIXED_PRECISION"]
# The layouts of integers, by their number of bits.
_COMPRESSED_INTEGERS = {4: [layouts.CT_INT4], 8: [layouts.CT_PACKED_INT8, layouts.INT8]}
_BY_METHOD = {"awq": {4: layouts.AWQ}, "gptq": {4: layouts.GPTQ_INT4, 8: layouts.GPTQ_INT8}}


class Declared(NamedTuple):
    """What a config says that a model holds.

    Attributes:
      layouts: Those that jmoe reads, in the order in which to try them.
      unsupported: The names of the other formats.
    """

    layouts: list[Layout]
    unsupported: list[str]


def quant_method(config: Config) -> Any:
    """Returns a config's `quant_method`. ModelOpt's own file has none, and implies it."""
    method = _plain(config.get("quant_method"))
    return (
        "modelopt" if method is None and config.keys() & {"quantization", "quant_algo"} else method
    )


def declared_layouts(tensors: TensorSource) -> Declared:
    """Returns the layouts that a model's config allows."""
    try:
        found = list(dict.fromkeys(_all_layouts(tensors.quantization)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the quantization config of {tensors.source} does not state its blocks or its format "
            f"({type(error).__name__}: {error}); restore the one that came with the weights"
        ) from None
    names = [each for each in found if isinstance(each, str)]
    return Declared([each for each in found if isinstance(each, Layout)], names)


def _all_layouts(config: Config) -> _Found:
    method, config = quant_method(config), config.get("quantization", config)
    if method in ("awq", "gptq") or (method == "auto-round" and _has_integers(config)):
        yield from _gptq_or_awq(method, config)
        return
    found = [*_modelopt(config), *_compressed_tensors(config)]
    if method == "quark":
        found += _quark(config)
    elif method == "w4afp8":
        found.append(_with_block(layouts.W4AFP8, _group(config.get("group_size", 128))))
    elif not found:
        found += _USUAL
    elif method in ("fp8", "mxfp4"):  # DeepSeek-V4 calls its MXFP4 experts "fp8".
        found += _MXFP4
    if block := config.get("weight_block_size"):
        found.insert(0, _with_block(layouts.FP8, block))
    # FP8 is always allowed. Its dtype names it, and tools leave the modules that they skip in it.
    fp8 = [each for each in found if isinstance(each, Layout) and each.name == layouts.FP8.name]
    blocks = tuple(dict.fromkeys(block for layout in fp8 for block in layout.blocks))
    yield from (replace(layout, blocks=blocks or layout.blocks) for layout in layouts.FP8_LAYOUTS)
    yield from (each for each in found if each not in fp8)


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)  # In memory, transformers holds enums.


def _with_block(layout: Layout, block: Any) -> Layout:
    return replace(layout, blocks=(Format("e4m3", block).block,))  # `Format` checks a block.


def _group(size: Any) -> Block:
    return PER_CHANNEL if size in (-1, None) else (1, size)


def _distinct(sections: Iterable[Config], *keys: str) -> list[Config]:
    """Returns each different choice of values for `keys`. A config may list every expert."""
    found = dict.fromkeys(tuple((k, each[k]) for k in keys if k in each) for each in sections)
    return list(map(dict, found))


def _by_symmetry(layout: Layout, is_symmetric: bool | None) -> _Found:
    """Yields a layout without zero points, with them, or in both ways if the config is silent."""
    if is_symmetric is not False:
        yield symmetric(layout)
    if not is_symmetric:
        is_by_row = layout.blocks[0][0] == 1
        yield layout if is_by_row else f"{layout.name} with zero points that span several rows"


def _modelopt(config: Config) -> _Found:
    entries = config, *(config.get("quantized_layers") or {}).values()
    for entry in _distinct(entries, "quant_algo", "group_size"):
        algorithm, size = entry.get("quant_algo", ""), entry.get("group_size")
        if algorithm in _FP8_ALGORITHMS:
            yield replace(layouts.FP8, blocks=_FP8_ALGORITHMS[algorithm])
        for layout in _OTHER_ALGORITHMS.get(algorithm, ()):
            yield _with_block(layout, _group(size)) if size else layout


def _compressed_tensors(config: Config) -> _Found:
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        bits, kind = weights["num_bits"], _plain(weights.get("type"))
        size, block = weights.get("group_size"), _compressed_block(weights)
        if bits == 8 and kind != "int":
            yield _with_block(layouts.FP8, block)
        elif bits == 4 and kind == "float" and size in (16, 32, None):
            yield from (*(_NVFP4 if size != 32 else ()), *(_MXFP4 if size != 16 else ()))
        elif bits in _COMPRESSED_INTEGERS and kind != "float":
            yield from _compressed_integers(weights, group.get("format") or config.get("format"))
        else:
            yield f"compressed-tensors {bits}-bit {kind or 'int'} in blocks of {block}"


def _compressed_block(weights: Config) -> Any:
    if weights.get("block_structure"):
        return weights["block_structure"]
    if (weights.get("group_size") or 0) > 0:
        return 1, weights["group_size"]
    return PER_CHANNEL if _plain(weights.get("strategy")) == "channel" else PER_TENSOR


def _compressed_integers(weights: Config, packing: Any) -> _Found:
    if weights["num_bits"] == 4 and packing in ("int-quantized", "naive-quantized"):
        yield f"compressed-tensors INT4 as {packing}"
    is_reordered = _plain(weights.get("actorder")) in ("group", "dynamic", True)
    for layout in _COMPRESSED_INTEGERS[weights["num_bits"]]:
        layout = replace(_with_block(layout, _compressed_block(weights)), is_reordered=is_reordered)
        yield from _by_symmetry(layout, weights.get("symmetric"))


def _has_integers(config: Config) -> bool:
    """Returns whether AutoRound packed integers as GPTQ or AWQ do."""
    is_other = any(name in _auto_round_packing(config) for name in ("llm_compressor", "fp8"))
    return config.get("data_type", "int") == "int" and "bits" in config and not is_other


def _auto_round_packing(config: Config) -> str:
    packing = config.get("packing_format") or config.get("backend") or "auto"
    return "auto_round:auto_gptq" if packing == "auto" else packing


def _gptq_or_awq(method: str, config: Config) -> _Found:
    if method == "auto-round":
        packing = _auto_round_packing(config)
        method = "awq" if "awq" in packing else "gptq"
        is_less_one = "gptq" in packing and "gptqmodel" not in packing
    else:
        versions = config.get("checkpoint_format"), config.get("format")
        is_less_one = method == "gptq" and "gptq_v2" not in versions
    general: Config = {
        "bits": config.get("bits", config.get("w_bit", 4)),
        "group_size": config.get("group_size", config.get("q_group_size", 128)),
        "sym": not config["zero_point"] if "zero_point" in config else config.get("sym"),
        "desc_act": config.get("desc_act"),
    }
    # GPTQModel and AutoRound give some modules settings of their own.
    others = (config.get("dynamic") or config.get("extra_config") or {}).values()
    for own in _distinct([{}, *filter(None, others)], *general):
        bits, size, is_symmetric, is_reordered = (general | own).values()
        if (layout := _BY_METHOD[method].get(bits)) is None:
            if bits < 16:  # AutoRound lists the modules that it skipped, too.
                yield f"{method.upper()} with {bits} bits"
            continue
        assert layout.zero_point_packing is not None
        zero_points = replace(layout.zero_point_packing, is_less_one=is_less_one)
        layout = replace(layout, zero_point_packing=zero_points, is_reordered=bool(is_reordered))
        yield from _by_symmetry(_with_block(layout, _group(size)), is_symmetric)


def _quark(config: Config) -> _Found:
    sections = [config.get("global_quant_config")]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        sections += (config.get(key) or {}).values()
    is_interleaved = (config.get("export") or {}).get("pack_method", "reorder") == "reorder"
    packing = layouts.QUARK_INT4_FP8.packing
    assert packing is not None
    int4 = replace(layouts.QUARK_INT4_FP8, packing=replace(packing, is_interleaved=is_interleaved))
    weights = [section["weight"] for section in sections if section and section.get("weight")]
    if not weights:
        yield from (layouts.MXFP4, layouts.NVFP4, int4)
    for weight in weights:
        steps = weight if isinstance(weight, list) else [weight]
        match [(step["dtype"], step.get("qscheme")) for step in steps]:
            case [("fp8_e4m3" | "fp8_e5m2", "per_tensor")]:
                yield _with_block(layouts.FP8, PER_TENSOR)
            case [("fp8_e4m3" | "fp8_e5m2", "per_channel")]:
                yield _with_block(layouts.FP8, PER_CHANNEL)
            case [("fp8_e4m3" | "fp8_e5m2", "per_block" | "per_group")]:
                block = steps[0].get("block_size") or _group(steps[0]["group_size"])
                yield _with_block(layouts.FP8, block)
            case [("fp4", "per_group")]:
                yield _with_block(layouts.MXFP4, _group(steps[0]["group_size"]))
            case [("fp4", "per_group"), ("fp8_e4m3", "per_tensor")]:
                yield _with_block(layouts.NVFP4, _group(steps[0]["group_size"]))
            case [("fp8_e4m3", "per_tensor"), ("int4", "per_channel")] if steps[1].get("symmetric"):
                yield int4
            case other:
                yield "Quark " + " and ".join(f"{dtype} {scheme}" for dtype, scheme in other)
