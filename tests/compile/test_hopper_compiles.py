"""The Hopper kernels through NVIDIA's compiler, down to SASS. No GPU is needed."""

import dataclasses
import re

import jax.numpy as jnp
import pytest
import wide
from aot import compile_layer, gpus, temporary_mib
from problems import SHAPES

from jmoe.quant import FP8_BLOCK, MXFP8, Recipe
from jmoe.routing import TopK

pytestmark = pytest.mark.hopper_compiler


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compiles a layer with `backend="auto"`, and reads what became of each kernel."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def run(config, num_tokens, instructions, *, num_gpus=1, **keywords):
        compiled = compile_layer(gpus()[:num_gpus], config, num_tokens, **keywords)
        calls = re.findall(r'custom_call_target="mosaic_gpu', compiled.as_text())
        weight_gradients = 2 if config.activation == "relu2" else 3
        copies = 3 if num_gpus > 1 else 1  # Two halves, and the rounds for what overflows.
        assert len(calls) == copies * (4 + weight_gradients if keywords["train"] else 2)
        reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
        assert len(reports) >= 2
        for report in reports:
            assert "sm_90a" in report
            assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
            assert not re.search("warning|Performance Loss", report)
        listings = {path.name.split(".")[0]: path.read_text() for path in tmp_path.glob("*.sass*")}
        assert set(re.findall(r"\b[HQ]GMMA", "".join(listings.values()))) == {instructions}
        for name, listing in listings.items():
            if "USETMAXREG" in listing:  # With fewer registers to share out, the kernel would hang.
                assert "Used 168 registers" in (tmp_path / f"{name}.ptxas").read_text()
        return compiled

    return run


def training_cases():
    """Every shape and batch. The two recipes alternate, and `--exhaustive` adds the other."""
    for i, shape in enumerate(["qwen3", "deepseek", "mixtral", "gpt_oss"]):
        for j, num_tokens in enumerate([1, 128, 8192]):
            for k, recipe in enumerate([None, "fp8_block"]):
                is_usual = (i + j + k) % 2 or (shape, num_tokens) == ("qwen3", 8192)
                marks = [] if is_usual else [pytest.mark.exhaustive]
                yield pytest.param(shape, num_tokens, recipe, marks=marks)


@pytest.mark.parametrize(("shape", "num_tokens", "recipe"), list(training_cases()))
def test_training_step(check, shape, num_tokens, recipe):
    instructions = "QGMMA" if recipe else "HGMMA"
    compiled = check(SHAPES[shape], num_tokens, instructions, train=True, recipe=recipe)
    if (shape, num_tokens) == ("qwen3", 8192):
        assert temporary_mib(compiled) <= 1280


def small(activation):
    routing = TopK(1, weigh_inputs=True)
    return dataclasses.replace(SHAPES["granite"], activation=activation, routing=routing)


def variant(name, config, num_tokens, instructions, *, usual=False, train=False, **keywords):
    marks = [] if usual else [pytest.mark.exhaustive]
    arguments = config, num_tokens, instructions, {"train": train, **keywords}
    return pytest.param(*arguments, id=name, marks=marks)


QWEN3, GPT_OSS = SHAPES["qwen3"], SHAPES["gpt_oss"]


@pytest.mark.parametrize(
    ("config", "num_tokens", "instructions", "keywords"),
    [
        variant("mxfp4", GPT_OSS, 1, "HGMMA", recipe="mxfp4", usual=True),
        variant("eight_gpus", QWEN3, 8192, "QGMMA", recipe="fp8_channel", num_gpus=8, usual=True),
        variant("mxfp8_weights", GPT_OSS, 8192, "HGMMA", recipe=Recipe(MXFP8)),
        variant("fp8_weights", QWEN3, 128, "HGMMA", recipe=Recipe(FP8_BLOCK)),
        variant("channel", QWEN3, 8192, "QGMMA", recipe="fp8_channel", train=True),
        variant("tensor", QWEN3, 8192, "QGMMA", recipe="fp8_tensor", train=True),
        variant("ue8m0", GPT_OSS, 8192, "QGMMA", recipe="fp8_block_ue8m0", train=True),
        variant("float16", small("relu2"), 8192, "HGMMA", dtype=jnp.float16, train=True),
        variant("geglu", small("geglu"), 8192, "HGMMA", train=True, usual=True),
        variant(
            "float32",
            small("geglu_tanh"),
            8192,
            "QGMMA",
            recipe="fp8_block",
            dtype=jnp.float32,
            train=True,
        ),
    ],
)
def test_variants(check, config, num_tokens, instructions, keywords):
    check(config, num_tokens, instructions, **keywords)


@pytest.mark.exhaustive
def test_ragged_dispatch_uses_the_real_collective():
    compiled = compile_layer(gpus()[:4], SHAPES["tiny"], 512, train=True, dispatch="ragged")
    assert "ragged-all-to-all" in compiled.as_text()


@pytest.mark.exhaustive
def test_deepseek_fits_eight_h100s():
    assert wide.total_gib(wide.on_gpus("fp8_block")) < 79
