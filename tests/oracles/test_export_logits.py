"""Whole exports in transformers: their logits are those of the floats that jmoe decodes."""

import json

import numpy as np
import pytest
from exported_models import TINY, export_and_twin, large_enough, published
from helpers import rare
from tiny_models import moe_modules, reload
from torch_helpers import torch

from jmoe import interop, quant, reference
from jmoe.interop.export.support import LOADED_BY

pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")

CT = "compressed-tensors"


def logits(model):
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scheme.input_activations = None  # Only the weights are compared.
    with torch.no_grad():
        model = getattr(model, "thinker", model)  # Qwen3-Omni's language model.
        return model(torch.arange(3, 11)[None], use_cache=False).logits.float()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def check_logits(source, folder, format, target, dtype=torch.float32, **keywords):
    export, twin = export_and_twin(source, folder, format, target, **keywords)
    model, floats, original = (reload(each, dtype=dtype) for each in (export, twin, source))
    assert error(logits(model), logits(floats)) < 1e-5
    # The twin is made from the export, so it must itself be close to the source.
    before, after = original.state_dict(), floats.state_dict()
    if type(floats) is not type(original):  # Granite as Mixtral has a test of its own.
        return
    errors = [error(after[n].float(), t.float()) for n, t in before.items() if t.any()]
    assert 0.01 < max(errors) < (0.04 if "fp8" in format else 0.13)
    if target == "transformers" and "fp8" in format:
        linears = {name for name, each in floats.named_modules() if type(each) is torch.nn.Linear}
        changed = {
            n for n in linears if not torch.equal(*(s[f"{n}.weight"] for s in (before, after)))
        }
        assert built_for_codes(export, floats, linears) == changed


def built_for_codes(export, model, linears):
    """Returns those `linears` that would hold codes on a GPU. On a CPU, all are dequantized."""
    from transformers.quantizers import AutoHfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = json.loads((export / "config.json").read_text())["quantization_config"]
    quantizer = AutoHfQuantizer.from_config(config)
    quantizer._normalize_modules_to_not_convert(model)
    kept = quantizer.quantization_config.modules_to_not_convert
    return {name for name in linears if should_convert_module(name, kept)}


# CI takes the families whose modules transformers renames, or whose experts are published stacked.
QUICK = {("phimoe", CT), ("nemotron_h", CT), ("llama4", CT), ("granitemoe", "transformers")}
FORMATS = {"transformers": "fp8_block", CT: "fp8_channel"}


@pytest.mark.parametrize(
    ("family", "target"),
    [
        rare(family, target, unless=(family, target) in QUICK)
        for family, targets in LOADED_BY.items()
        for target in FORMATS
        if target in targets and family != "gpt_oss"
    ],
)
def test_each_family_in_the_table(family, target, tmp_path):
    check_logits(published(family), tmp_path, FORMATS[target], target)


@pytest.mark.parametrize(
    ("family", "format", "target", "keywords"),
    [
        ("mixtral", "w4a16", CT, {}),
        ("nemotron_h", "w4a16", CT, {"exclude": "*.shared_experts"}),
        rare("gpt_oss", "mxfp4", "transformers", {}),
        rare("granitemoe", "mxfp4", CT, {"dense": True}),
        *(rare("deepseek_v3", format, CT, {"dense": True}) for format in ("mxfp4", "w4a16")),
        *(rare("llama4", format, CT, {"dense": True}) for format in ("mxfp8", "mxfp4", "w4a16")),
        rare("deepseek_v3", "mxfp8", "transformers", {"dense": True}),
        rare("deepseek_v3", "fp8_block_ue8m0", "transformers", {"exclude": "*.experts"}),
    ],
    ids=str,
)
def test_a_model_in_bfloat16(family, format, target, keywords, tmp_path):
    source = published(family, torch.bfloat16)
    check_logits(source, tmp_path, format, target, torch.bfloat16, **keywords)


GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6}
GRANITE |= {"attention_multiplier": 0.01, "rms_norm_eps": 0.5}  # So large an epsilon matters.


@pytest.mark.parametrize("tied", [True, False])
def test_granite_as_mixtral_has_granites_logits(tied, tmp_path):
    model = large_enough("granitemoe", **GRANITE, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "source")
    interop.quantize_checkpoint(
        tmp_path / "source", tmp_path / "out", format="fp8_block", progress=False
    )
    for module in moe_modules(model).values():
        for tensor in module.experts.state_dict().values():
            rounded = reference.fake_quantize(tensor.numpy(), quant.FP8_BLOCK)
            tensor.copy_(torch.tensor(np.asarray(rounded)))
    loaded = reload(tmp_path / "out")
    assert type(loaded).__name__ == "MixtralForCausalLM"
    assert error(logits(loaded), logits(model)) < 1e-5


def test_granite_keeps_its_default_rope_and_cannot_keep_attention_biases(tmp_path):
    source = tmp_path / "source"
    config = json.loads((published("granitemoe") / "config.json").read_text())
    theta = config.pop("rope_parameters")["rope_theta"]
    tensors = interop.load_tensors(published("granitemoe"))
    interop.write_checkpoint(source, config, tensors)
    interop.quantize_checkpoint(source, tmp_path / "out", format="fp8_block", progress=False)
    assert reload(tmp_path / "out").config.rope_parameters["rope_theta"] == theta

    interop.write_checkpoint(source, config | {"attention_bias": True}, tensors, overwrite=True)
    with pytest.raises(ValueError, match=r"attention_bias=True cannot be exported.*'vllm'"):
        interop.quantize_checkpoint(source, tmp_path / "other", format="fp8_block")


def test_the_table_names_only_families_with_a_tiny_model():
    assert LOADED_BY.keys() <= TINY.keys()
