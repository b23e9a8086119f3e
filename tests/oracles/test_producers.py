"""Tensors that each quantization tool's own code has packed load as the values that it meant.

`make test-producers` installs the tools, without their dependencies.
"""

import copy
import importlib
import importlib.util
import sys
from unittest import mock

import numpy as np
import pytest
import stored_layouts as stored
from helpers import normal
from stored_layouts import GROUP, SHAPES, integers, write_layer
from torch_helpers import to_torch, torch

from jmoe import quant
from jmoe.interop import load_moe
from jmoe.interop.pytorch.arrays import torch_to_numpy
from jmoe.testing import relative_error

pytestmark = pytest.mark.producers


def import_alone(name):
    """Imports a module without running its packages, which need far more, or compile kernels."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return importlib.import_module(name)


@pytest.fixture(scope="module", autouse=True)
def _auto_round_on_a_cpu():
    """Supplies the one thing that AutoRound's packers need of a package that is left out."""
    import_alone("auto_round.utils.bit_packing")
    sys.modules["auto_round.utils"].get_packing_device = lambda device=None: "cpu"


def check(folder, produce, config, rtol=0):
    """`produce` is as for `write_layer`, but returns torch tensors."""

    def as_numpy(rng, n, k):
        parts, values = produce(rng, n, k)
        return {name: torch_to_numpy(t) for name, t in parts.items()}, np.asarray(values)

    expected = write_layer(folder, as_numpy, config)
    experts = load_moe(folder, 0, dequantize=True).experts
    for name in SHAPES:
        np.testing.assert_allclose(getattr(experts, name)[...], expected[name], rtol=rtol, atol=0)


def linear_of(values):
    linear = torch.nn.Linear(*values.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(torch.tensor(values))
    return linear


@pytest.mark.parametrize(
    "module", ["awq.modules.linear.gemm", "auto_round.export.export_to_awq.utils"]
)
def test_awq(module, tmp_path):
    packer = import_alone(module)

    def produce(rng, n, k):
        m = integers(rng, n, k)
        scales, zeros = torch.tensor(m.scales.T).float(), torch.tensor(m.zeros.T)
        packed = packer.WQLinear_GEMM.from_linear(
            linear_of(m.values), 4, GROUP, False, scales, zeros
        )
        return packed.state_dict(), m.values

    check(tmp_path, produce, stored.AWQ_CONFIG)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("module", "packing"),
    [("qlinear_torch_zp", "auto_round:auto_gptq"), ("qlinear_torch", "auto_round")],
)
def test_auto_round_as_gptq(module, packing, symmetric, bits, tmp_path):
    packer = import_alone(f"auto_round_extension.torch.{module}")

    def produce(rng, n, k):
        m = integers(rng, n, k, bits, symmetric=symmetric)
        m = m._replace(zeros=np.maximum(m.zeros, 1))  # It cannot store a zero point of 0 as GPTQ.
        packed = packer.QuantLinear(bits, GROUP, k, n, bias=False, g_idx=True)
        scales, zeros = torch.tensor(m.scales).float(), torch.tensor(m.zeros)
        packed.device = "cpu"
        packed.pack(linear_of(m.values), scales, zeros, device="cpu")
        return packed.state_dict(), m.values

    config = stored.AUTO_ROUND | {"packing_format": packing, "bits": bits, "sym": symmetric}
    check(tmp_path, produce, config)


@pytest.fixture(scope="module")
def quark_packer():
    import_alone("quark.torch.quantization.config.type")
    sys.modules["quark.torch.quantization.utils"] = mock.Mock()  # Only 6-bit floats need it.
    return import_alone("quark.torch.utils.pack").create_pack_method


@pytest.mark.parametrize("pack_method", ["reorder", "order"])
def test_quark_int4(quark_packer, pack_method, tmp_path):
    def produce(rng, n, k):
        m, packer = (
            integers(rng, n, k, symmetric=True, group=None),
            quark_packer("per_channel", "int4"),
        )
        weight = packer.pack(torch.tensor(m.centered).int(), reorder=pack_method == "reorder")
        parts = {"weight": weight, "weight_scale": torch.tensor(0.5)}
        return parts | {"weight_scale_2": 2 * torch.tensor(m.scales[:, 0]).float()}, m.values

    check(tmp_path, produce, stored.quark_config(*stored.QUARK_INT4, pack_method=pack_method))


def test_quark_fp4(quark_packer, tmp_path):
    def produce(rng, n, k):
        codes = stored.E2M1[rng.integers(0, 16, (n, k))]
        weight = quark_packer("per_group", "fp4").pack(torch.tensor(codes), reorder=True)
        scales = torch.full((n, k // 32), 126, dtype=torch.uint8)
        return {"weight": weight, "weight_scale": scales}, codes / 2

    check(tmp_path, produce, stored.quark_config(("fp4", "per_group", 32)))


def test_modelopt_smooths_the_input_of_int4(tmp_path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight

    def produce(rng, n, k):
        model = torch.nn.Sequential(linear_of(np.float32(rng.normal(size=(n, k)))))
        x = torch.tensor(rng.normal(size=(64, k)) * rng.lognormal(size=k)).float()
        config = {
            "quant_cfg": copy.deepcopy(mtq.INT4_AWQ_CFG["quant_cfg"]),
            "algorithm": "awq_lite",
        }
        config["quant_cfg"].append(
            {
                "quantizer_name": "*weight_quantizer",
                "cfg": {"num_bits": 4, "block_sizes": {-1: GROUP}},
            }
        )
        (linear,) = mtq.quantize(model, config, lambda model: model(x))
        values, factors = linear(torch.eye(k)).T, linear.input_quantizer.pre_quant_scale
        assert factors.std() > 0
        _export_quantized_weight(linear, torch.float32)
        parts = {"weight": linear.weight, "weight_scale": linear.weight_scale}
        return parts | {"pre_quant_scale": factors}, values

    config = stored.modelopt_config("W4A16_AWQ", group_size=GROUP, pre_quant_scale=True)
    check(tmp_path, produce, config, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "preset", "format", "bound"),
    [
        ("llama4_text", "NVFP4_DEFAULT_CFG", quant.NVFP4, 0.1),
        ("gpt_oss", "NVFP4_DEFAULT_CFG", quant.NVFP4, 0.1),
        ("gpt_oss", "FP8_DEFAULT_CFG", quant.FP8_TENSOR, 0.03),
        ("llama4_text", "FP8_PER_CHANNEL_PER_TOKEN_CFG", quant.FP8_TENSOR, 0.03),
        ("mixtral", "FP8_PER_CHANNEL_PER_TOKEN_CFG", quant.FP8_CHANNEL, 0.03),
        ("mixtral", "INT4_AWQ_CFG", quant.INT4, 0.13),
        ("mixtral", "INT8_WEIGHT_ONLY_CFG", quant.Format("int8", (1, None)), 0.01),
        ("mixtral", "W4A8_NVFP4_FP8_CFG", quant.Format("e2m1", (1, 32), "e4m3"), 0.11),
        ("mixtral", "W4A8_MXFP4_FP8_CFG", quant.MXFP4, 0.13),
    ],
    ids=str,
)
def test_a_model_that_modelopt_exports(family, preset, format, bound, tmp_path):
    """The bounds are just above what rounding costs. Codes in a wrong order would cost 1.4."""
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 64, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "floats")
    tokens = torch.arange(3, 35)[None]
    mtq.quantize(model, copy.deepcopy(getattr(mtq, preset)), lambda m: m(tokens, use_cache=False))
    export_hf_checkpoint(model, torch.bfloat16, export_dir=tmp_path / "codes")

    floats, codes = (load_moe(tmp_path / name, 0).experts for name in ("floats", "codes"))
    for name in SHAPES:
        q = getattr(codes, name).get_value()
        assert q.format == format
        assert relative_error(q.dequantize(), getattr(floats, name)[...]) < bound


def test_nvfp4_scales_are_modelopts_down_to_the_smallest():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = normal(256, 256) * np.logspace(0, -6, 256, dtype=np.float32)[:, None]
    _, scales, _ = NVFP4QTensor.quantize(to_torch(x), 16)
    assert scales.float().min() == 2**-9
    np.testing.assert_array_equal(quant.quantize(x, quant.NVFP4).scales, torch_to_numpy(scales))
