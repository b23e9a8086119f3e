"""The error that each kind of damaged or inconsistent checkpoint gets."""

import json
import pickle

import numpy as np
import pytest
from helpers import normal
from small_checkpoint import (
    BLOCK_FP8,
    CODES,
    CONFIG,
    INDEX,
    PREFIX,
    TENSORS,
    UP,
    E,
    without,
    write,
)

from jmoe.interop import load_moe

SCALE = f"{UP}_scale_inv"
CONTENTS = {
    "missing tensor": (without(TENSORS, UP), {}, f"no tensor '{UP}'"),
    "missing scale": (without(CODES, SCALE), BLOCK_FP8, f"no tensor '{SCALE}'"),
    "no scales": ({n: CODES[n] for n in TENSORS}, BLOCK_FP8, "float8_e4m3fn and no scale"),
    "unused scale": (TENSORS | {SCALE: normal(2, 1)}, {}, f"nothing uses its scale '{SCALE}'"),
    "second scale": (CODES | {f"{UP}_scale": normal(1)}, BLOCK_FP8, f"has '{UP}_scale' in an MoE"),
    "scale's shape": (CODES | {SCALE: normal(1, 2)}, BLOCK_FP8, rf"'{SCALE}' has shape \[1, 2\]"),
    "scale's dtype": (CODES | {SCALE: np.ones((2, 1), np.int32)}, BLOCK_FP8, f"'{SCALE}' is int32"),
    "one expert in FP8": (TENSORS | {UP: CODES[UP]}, {}, f"'{UP}' is float8_e4m3fn"),
    "unknown tensor": (TENSORS | {f"{PREFIX}gate.bias": normal(E)}, {}, "gate.bias' in an MoE"),
    "transposed": (TENSORS | {UP: TENSORS[UP].T}, {}, rf"'{UP}' has shape \[128, 256\], but"),
    "too few experts": (TENSORS, {"num_experts": 3}, "experts.3.down_proj"),
    "unknown family": (TENSORS, {"model_type": "llama"}, "unknown model_type 'llama'.*'mixtral'"),
    "aliases differ": (TENSORS, {"num_local_experts": 8}, "'num_local_experts': 8}, which must"),
    "missing key": (TENSORS, {"hidden_size": None}, "no 'hidden_size'"),
    "size as text": (TENSORS, {"hidden_size": "8"}, "hidden_size='8' must be an integer"),
    "flag as text": (TENSORS, {"norm_topk_prob": "false"}, "'false' must be True or False"),
    "activation": (TENSORS, {"hidden_act": "mish"}, "unknown hidden_act"),
    "dense layer": (TENSORS, {"mlp_only_layers": [0, 1]}, r"not an MoE layer; choose from \[2\]"),
    "layers": (TENSORS, {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000 is over"),
    "alias": (TENSORS, {"num_experts": None, "n_routed_experts": 10**6}, "n_routed_experts=1000"),
    "k": (TENSORS, {"num_experts_per_tok": 5}, "num_experts_per_tok=5 must be at most the 4"),
    "long list": (TENSORS, {"mlp_only_layers": [0] * 2000}, "mlp_only_layers=.* over the limit"),
    "blocks": (CODES, {"quantization_config": {"weight_block_size": 128}}, "state its blocks"),
}


@pytest.mark.parametrize("case", CONTENTS)
def test_contents_at_odds_with_the_config(tmp_path, case):
    tensors, settings, message = CONTENTS[case]
    with pytest.raises(ValueError, match=message):
        load_moe(write(tmp_path, tensors, **settings), 1)


POINTER, SHARD = b"version https://git-lfs.github.com/spec/v1", "a.safetensors"
EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}


def header(content):
    text = json.dumps(content).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda data: data[:-5], "ends before"),
        (SHARD, lambda data: b"", "header claims"),
        (SHARD, lambda data: b"\xff" * 8 + data[8:], "header claims"),
        (SHARD, lambda data: data[:8] + b"x" + data[9:], "header is not valid JSON"),
        (SHARD, lambda data: data.replace(b"[4,128]", b"[4,129]"), "cannot span bytes"),
        (SHARD, lambda data: data.replace(b"[0,131072]", b"[4,131076]"), "starts at byte 4"),
        (SHARD, lambda data: data.replace(b"1.mlp.gate.", b"1.mlp.late."), "lacks 'model"),
        (SHARD, lambda data: header({"x" * 1025: {}}), "limit of 1,024 characters"),
        (SHARD, lambda data: header({"x": EMPTY | {"shape": [0] * 33}}), "limit of 32"),
        (SHARD, lambda data: header({"x": EMPTY | {"shape": [0, 2**40, 2**40]}}), "cannot span"),
        (SHARD, lambda data: POINTER, "Git LFS"),
        (INDEX, lambda data: data.replace(b'"c.', b'"../c.'), "not a file within its folder"),
        (INDEX, lambda data: data.replace(b'"c.', b'"/c.'), "not a file within its folder"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: POINTER, "Git LFS"),
        ("config.json", lambda data: data + b" " * 32_000_000, "over the limit of 32 MB"),
        ("config.json", lambda data: b'{"a":' * 66 + b"1" + b"}" * 66, "limit of 64 levels"),
        (INDEX, lambda data: b"[" * 200_000, "limit of 64 levels"),
        (INDEX, lambda data: b"[" + b"0," * 2_000_000, "limit of 2,000,000 JSON values"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, damage, message):
    path = write(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        load_moe(tmp_path, 1)


def test_a_header_over_100_mb_is_not_read(tmp_path):
    with (write(tmp_path) / SHARD).open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(100_000_100)
    with pytest.raises(ValueError, match=f"{SHARD}.*over the limit of 100 MB"):
        load_moe(tmp_path, 1)


def test_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        load_moe(tmp_path / "absent", 1)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_moe(tmp_path, 1)
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        load_moe(write(tmp_path) / SHARD, 1)
    (tmp_path / "c.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no c\.safetensors"):
        load_moe(tmp_path, 2)


def test_pickled_weights_are_no_fallback(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(TENSORS))
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        load_moe(tmp_path, 1)
