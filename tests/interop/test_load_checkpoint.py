"""Loading a layer from a sound checkpoint, without torch."""

import json
import subprocess
import sys

import numpy as np
import pytest
from small_checkpoint import (
    BLOCK_FP8,
    CODES,
    CONFIG,
    PREFIX,
    SHAPES,
    TENSORS,
    UP,
    E,
    H,
    block_fp8,
    stacked,
    without,
    write,
)

from jmoe.interop import load_moe, moe_layers


def test_loading_imports_no_torch(tmp_path):
    code = "import sys, jmoe; jmoe.interop.load_moe(sys.argv[1], 1); print('torch' in sys.modules)"
    folder = write(tmp_path, CODES, **BLOCK_FP8)
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "False\n"


NAMELESS = without(CONFIG, "num_experts")
UNTIDY_CONFIGS = {
    "byte order mark and CRLF": "\ufeff" + json.dumps(CONFIG, indent=1).replace("\n", "\r\n"),
    "num_local_experts": json.dumps(NAMELESS | {"num_local_experts": E}),
    "an alias beside a null": json.dumps(CONFIG | {"num_experts": None, "n_routed_experts": E}),
    "text_config": json.dumps({"model_type": "wrapper", "hidden_size": 7, "text_config": CONFIG}),
}


@pytest.mark.parametrize("case", UNTIDY_CONFIGS)
def test_an_untidy_config_reads_like_a_clean_one(tmp_path, case):
    clean = load_moe(write(tmp_path), 1).config
    (tmp_path / "config.json").write_bytes(UNTIDY_CONFIGS[case].encode())
    assert moe_layers(tmp_path) == [1, 2]
    assert load_moe(str(tmp_path), layer=1).config == clean
    assert (clean.hidden_size, clean.num_experts, clean.routing.normalize) == (H, E, False)


def test_partial_blocks_take_their_size_from_the_config(tmp_path):
    """From the shapes alone, 192 rows under two scales would pass for two blocks of 96."""
    narrow = {n: w[:192, :192] if ".experts." in n else w for n, w in TENSORS.items()}
    codes = block_fp8(narrow)
    layer = load_moe(write(tmp_path, codes, moe_intermediate_size=192, **BLOCK_FP8), 1)
    scales = np.repeat(codes[f"{UP}_scale_inv"], 128, axis=0)[:192]
    found = np.asarray(layer.experts.up.get_value().dequantize())[2]
    np.testing.assert_array_equal(found, codes[UP].astype(np.float32) * scales)


def test_fused_codes_are_split_with_their_scales(tmp_path):
    fused = {n: t for n, t in TENSORS.items() if not n.startswith(f"{PREFIX}experts.")}
    scales = {n.removesuffix("_scale_inv"): t for n, t in CODES.items() if "_scale_inv" in n}
    for suffix, tensors in (("", CODES), ("_scale_inv", scales)):
        gate, up, down = (stacked(matrix, tensors) for matrix in SHAPES)
        fused[f"{PREFIX}experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
        fused[f"{PREFIX}experts.down_proj{suffix}"] = down
    layer = load_moe(write(tmp_path, fused, **BLOCK_FP8), 1)
    for matrix in SHAPES:
        codes = getattr(layer.experts, matrix).get_value()
        assert np.asarray(codes.values).tobytes() == stacked(matrix, CODES).tobytes()
        np.testing.assert_array_equal(codes.scales, stacked(matrix, scales))
    np.testing.assert_array_equal(
        layer.shared.up[0], fused[f"{PREFIX}shared_expert.up_proj.weight"]
    )


def test_codes_are_never_quantized_again(tmp_path):
    write(tmp_path, CODES, **BLOCK_FP8)
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj\.weight' holds codes .* 'mxfp8'"):
        load_moe(tmp_path, 1, recipe="mxfp8")
    assert load_moe(tmp_path, 1, recipe="mxfp8", dequantize=True).experts.up.dtype == np.float32
