"""Exports in vLLM's own weight loaders, and the table of families against two engines' registries.

They need the environment of `make test-engines`, which holds the Python files of vLLM and SGLang.
"""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from exported_models import WIDTH, export_and_twin, published
from torch_helpers import torch

from jmoe.interop.export.support import LOADED_BY, known_exports
from jmoe.interop.families.builtin import BUILTIN_FAMILIES

pytestmark = pytest.mark.engines

IN_VLLM = sorted(family for family, targets in LOADED_BY.items() if "vllm" in targets)
# These are loaded in every format, and the others in one format of each kind of config.
THOROUGH = ("deepseek_v3", "granitemoe", "llama4", "mixtral")
# vLLM makes these for any quantized layer, and leaves them out where a checkpoint has none.
UNUSED = re.compile(r".*(\.(q|k|v|prob)_(scale|zero_point)|input_global_scale|g_idx|sort_indices)")
# vLLM leaves Laguna's selection bias, which lies among the experts, unfilled for floats too.
NEVER_LOADED = re.compile(r".*\.experts\.(\w+\.)?e_score_correction_bias")
# Keys that published configs have and vLLM reads, but that transformers does not write.
_V3 = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
AS_PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _V3,
    "deepseek_v32": _V3,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe": {"head_dim": 128, "use_qk_norm": False},
    "glm5_next": _V3 | {"mhc": True, "mla_use_nope": True},
    "glm_moe_dsa": _V3,
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": WIDTH, "route_norm": True}
    | {"qk_norm": True},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity"},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1]}
    | {"layernorm_epsilon": 1e-5, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
    | {"swa_head_dim": 192, "swa_v_head_dim": 128, "sliding_window_size": 128}
    | {"add_swa_attention_sink_bias": True},
    "minicpm5_moe": {"architectures": ["MiniCPM5MoEForCausalLM"]},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "qwen4_exp": {"output_gate_type": "silu"},
    "sarvam_mla": {"architectures": ["SarvamMLAForCausalLM"]},
    "sarvam_moe": {"architectures": ["SarvamMoEForCausalLM"]},
}


def as_published(folder, family):
    """Adds a family's `AS_PUBLISHED` to the config in `folder`, and returns the folder."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(AS_PUBLISHED.get(family, {}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def vllm():
    import vllm_loader

    return vllm_loader


def cases():
    for family in IN_VLLM:
        formats = list(known_exports(family)["vllm"])
        few = [format for format in formats if format in ("fp8_block", "w4a16")] or formats
        for format in formats if family in THOROUGH else few:
            yield family, format, "vllm", {}
    for format in known_exports("deepseek_v3")["vllm"]:
        yield "deepseek_v3", format, "vllm", {"dense": True}
    for format in ("fp8_block", "fp8_tensor", "mxfp8"):
        yield "qwen3_moe", format, "compressed-tensors", {"dense": True}
    for format in ("fp8_block", "nvfp4"):
        yield "qwen3_moe", format, "vllm", {"dense": True}
        yield "deepseek_v3", format, "vllm", {"exclude": "*.experts"}
        yield "deepseek_v3", format, "vllm", {"exclude": "*.shared_experts"}
        yield "mixtral", format, "vllm", {"exclude": "model.layers.0"}
    yield "granitemoe", "w4a16", "compressed-tensors", {}


def compare_in_vllm(vllm, export, twin):
    """Requires that every parameter of the export decodes to the twin's. Returns their counts."""
    values, quantized = vllm.decoded_parameters(vllm.load(export))
    expected, _ = vllm.decoded_parameters(vllm.load(twin))
    values, expected = (
        {
            name: p
            for name, p in each.items()
            if not (UNUSED.fullmatch(name) or NEVER_LOADED.fullmatch(name))
        }
        for each in (values, expected)
    )
    assert values.keys() == expected.keys()
    for name, value in values.items():
        assert bool(value.float().isfinite().all()), f"{name} was not loaded"
        # The twin is in bfloat16, and NVFP4's two scales may be applied in either order.
        error = 2**-8 + 1e-6 if name in quantized else 0
        torch.testing.assert_close(
            value.float(),
            expected[name].float(),
            rtol=error,
            atol=0,
            msg=lambda m, n=name: f"{n}: {m}",
        )
    assert quantized
    return len(values), len(quantized)


@pytest.mark.parametrize(("family", "format", "target", "keywords"), list(cases()), ids=str)
def test_vllm_loads_what_jmoe_decodes(family, format, target, keywords, vllm, tmp_path):
    source = as_published(published(family, torch.bfloat16), family)
    counts = compare_in_vllm(vllm, *export_and_twin(source, tmp_path, format, target, **keywords))
    print("{} parameters are equal, of which {} were decoded".format(*counts))


def test_the_comparison_finds_a_float_layer_that_the_config_does_not_list(vllm, tmp_path):
    source = published("mixtral", torch.bfloat16)
    export, twin = export_and_twin(source, tmp_path, "fp8_block", "vllm")
    config = (export / "config.json").read_text()
    (export / "config.json").write_text(config.replace("o_proj", "another"))
    with pytest.raises(AssertionError, match=r"o_proj\.weight was not loaded"):
        compare_in_vllm(vllm, export, twin)


def architectures(family):
    """Returns in lower case the names that a family's checkpoints have for their class."""
    from transformers.models.auto import modeling_auto as auto

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    names = [table.get(key, "") for table in tables for key in (family, f"{family}_text")]
    return {name.lower() for name in AS_PUBLISHED.get(family, {}).get("architectures", names)}


def sglangs_architectures():
    """SGLang registers the classes that each file in its folder of models calls `EntryClass`."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    assignment = re.compile(r"^EntryClass\b[^=]*= *(\[.*?\]|\w+)", re.M | re.S)
    values = (
        value for file in folder.glob("*.py") for value in assignment.findall(file.read_text())
    )
    return [name for value in values for name in re.findall(r"\w+", value)]


# The families that an engine has and yet is not offered, since no export is known to load in it.
_NOT_SEEN_TO_LOAD = """aria deepseek_v4 dots3_note ergo ernie4_5_vl_moe flint hy_v4 hy_v4_vl inkling
    inkling2 inkling2_loop kimi_linear minimax_m3_vl muse_spark param2moe step3p7 zaya"""
NOT_OFFERED = {
    "vllm": _NOT_SEEN_TO_LOAD,
    "sglang": f"{_NOT_SEEN_TO_LOAD} dbrx diffusion_gemma qwen3_omni_moe",
}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_is_offered_the_families_that_it_has(engine, vllm):
    is_vllm = engine == "vllm"
    known = (
        vllm.registry.ModelRegistry.get_supported_archs() if is_vllm else sglangs_architectures()
    )
    known = {name.lower() for name in known}
    has = {family for family in BUILTIN_FAMILIES if architectures(family) & known}
    offered = {family for family, targets in LOADED_BY.items() if engine in targets}
    assert offered == has - set(NOT_OFFERED[engine].split())
