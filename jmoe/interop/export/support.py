"""Which target loads which family, and under which naming.

`make test-engines` holds the table to vLLM's and SGLang's registries of models and to vLLM's
loaders, and `tests/oracles/test_export_logits.py` holds it to transformers.
"""

from jmoe.interop.export.targets import GPT_OSS_TARGETS, TARGETS, ExportScheme
from jmoe.interop.families.builtin import BUILTIN_FAMILIES
from jmoe.interop.family import FAMILIES, Naming
from jmoe.quant.formats import Format
from jmoe.quant.recipes import RECIPES
from jmoe.utils.checks import check_choice

# From some targets to the built-in families that just those load. "compressed-tensors" stands for
# transformers with that library. A built-in family that is not listed has no quantized export.
_TABLE = {
    "transformers compressed-tensors vllm sglang": """
        afmoe beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5_moe exaone_moe
        glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa granitemoe hunyuan_v1_moe hy_v3
        laguna lfm2_moe longcat_flash mellum mimo_v2_flash minimax_m2 mixtral nemotron_h olmoe
        phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen4_exp sarvam_mla sarvam_moe""",
    "transformers compressed-tensors vllm": "axk1 flex_olmo kolibri1 minicpm5_moe",
    "transformers compressed-tensors": """
        axk2 bailing_hybrid deepseek_ocr2 dots1 dots3_note flint jamba kimi_linear kolibri1_1
        minimax minimax_m3_vl mistral_large4 param2moe qwen3_omni_moe qwen4_moe solar_open""",
    "transformers vllm sglang": "gpt_oss",
    "transformers": "deepseek_v4",
    "compressed-tensors vllm sglang": "llama4",
    "vllm sglang": "gemma4 granitemoe_swa granitemoehybrid granitemoeshared qwen3_vl_moe",
    "vllm": "diffusion_gemma",
}
LOADED_BY = {name: row.split() for row, names in _TABLE.items() for name in names.split()}

# transformers applies no scales to Granite's experts, but does to those of its equal, Mixtral.
_AS_MIXTRAL = {("granitemoe", "transformers"), ("granitemoe", "compressed-tensors")}


def known_exports(model_type: str | None) -> dict[str, dict[str, ExportScheme]]:
    """Returns, for each target that loads a family, the scheme of each format that it loads.

    Of a user's own family jmoe cannot know which targets have it, so all are offered if its
    published naming is plain. A `model_type` of `None` stands for any such family.
    """
    if model_type is None:
        return TARGETS
    is_plain = _is_plain(FAMILIES[model_type].namings[0])
    if not _is_builtin(model_type):
        return TARGETS if is_plain else {}
    targets = LOADED_BY.get(model_type, [])
    if "vllm" in targets and is_plain:  # The plugin loads with vLLM's classes.
        targets = [*targets, "vllm-ascend"]
    schemes = GPT_OSS_TARGETS if model_type == "gpt_oss" else TARGETS
    return {target: formats for target, formats in schemes.items() if target in targets}


def choose_scheme(format: str, target: str, model_type: str | None) -> tuple[Format, ExportScheme]:
    """Returns the weights' `Format` and its scheme, or raises an error that lists the choices."""
    check_choice("format", format, RECIPES)
    check_choice("target", target, TARGETS)
    known = known_exports(model_type)
    if (weights := RECIPES[format].weights) is not None and format in known.get(target, ()):
        return weights, known[target][format]
    choices = "; ".join(f"{name} with {', '.join(formats)}" for name, formats in known.items())
    raise ValueError(
        f"no spelling of {model_type or 'a model'} in {format} is known to load in {target}, so "
        "nothing was written. "
        + (
            f"Those that are known: {choices}"
            if known
            else "No target is known to apply scales to its experts; keep the floats, and "
            "quantize them on loading with recipe="
        )
    )


def is_written_as_mixtral(model_type: str | None, target: str) -> bool:
    """Returns whether a family's quantized export for `target` is a Mixtral checkpoint."""
    return (model_type, target) in _AS_MIXTRAL and _is_builtin(str(model_type))


def export_naming(model_type: str, target: str) -> Naming:
    """Returns the naming of a family's quantized export for `target`."""
    return plain_naming("mixtral" if is_written_as_mixtral(model_type, target) else model_type)


def plain_naming(model_type: str) -> Naming:
    """Returns a family's first naming with a tensor for each matrix or, failing that, its first."""
    namings = FAMILIES[model_type].namings
    return next(filter(_is_plain, namings), namings[0])


def _is_builtin(model_type: str) -> bool:
    return FAMILIES[model_type] is BUILTIN_FAMILIES.get(model_type)


def _is_plain(naming: Naming) -> bool:
    """Returns whether each matrix of each expert is a tensor of its own, stored as `[out, in]`."""
    names = list(naming.tensors.values())
    is_fused = len(set(names)) < len(names) or "{expert}" not in naming.tensors["experts.up"]
    return not (is_fused or naming.transposed)
