"""Compiles the Hopper kernels with NVIDIA's compiler, down to SASS. No GPU is needed.

SASS is the GPU's machine code. In it, a wgmma is `HGMMA` for 16-bit floats and `QGMMA` for FP8.
"""

import dataclasses
import itertools
import re

import jax.numpy as jnp
import pytest

from benchmarks.common.aot import compile_layer, gpus, temporary_mib
from benchmarks.common.shapes import SHAPES
from benchmarks.parallel import deepseek_v3
from jmoe.quant import FP8_BLOCK, MXFP8, Recipe
from jmoe.routing import TopK

pytestmark = pytest.mark.hopper_compiler


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compiles a layer with `backend="auto"`, and checks the compiler's report on each kernel."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def run(config, num_tokens, instructions, *, num_gpus=1, **keywords):
        compiled = compile_layer(gpus()[:num_gpus], config, num_tokens, **keywords)
        calls = re.findall(r'custom_call_target="mosaic_gpu', compiled.as_text())
        weight_gradients = 2 if config.activation == "relu2" else 3
        copies = 3 if num_gpus > 1 else 1  # The batch's two halves, and the overflow rounds.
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
            if (
                "USETMAXREG" in listing
            ):  # With fewer registers to hand on, the consumers would hang.
                assert "Used 168 registers" in (tmp_path / f"{name}.ptxas").read_text()
        return compiled

    return run


# The batch sets `tile_m` to 16, 64 or 128, and each of those is compiled in both precisions. Every
# case has a kernel whose tiles, stages or epilogue no other has. `--exhaustive` adds the rest.
COVERING = {
    ("qwen3", 1, "fp8_block"),
    ("qwen3", 128, None),
    ("qwen3", 8192, None),
    ("qwen3", 8192, "fp8_block"),
    ("deepseek", 1, None),
    ("deepseek", 128, "fp8_block"),
    ("mixtral", 1, "fp8_block"),
    ("gpt_oss", 1, None),
    ("gpt_oss", 128, "fp8_block"),
    ("gpt_oss", 8192, None),
}


def training_cases():
    shapes = "qwen3", "deepseek", "mixtral", "gpt_oss"
    for case in itertools.product(shapes, [1, 128, 8192], [None, "fp8_block"]):
        yield pytest.param(*case, marks=[] if case in COVERING else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("shape", "num_tokens", "recipe"), list(training_cases()))
def test_training_step(check, shape, num_tokens, recipe):
    instructions = "QGMMA" if recipe else "HGMMA"
    compiled = check(SHAPES[shape], num_tokens, instructions, train=True, recipe=recipe)
    if (shape, num_tokens) == ("qwen3", 8192):
        assert temporary_mib(compiled) <= 1280


def small(activation):
    """Returns a small layer that applies its routing weights to the experts' inputs."""
    routing = TopK(1, weigh_inputs=True)
    return dataclasses.replace(SHAPES["granite"], activation=activation, routing=routing)


def variant(name, config, num_tokens, instructions, *, usual=False, train=False, **keywords):
    """Returns a case of `test_variants`, which needs `--exhaustive` unless it is `usual`."""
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
    assert deepseek_v3.total_gib(deepseek_v3.on_gpus("fp8_block")) < 79
