"""Reading checkpoints without torch, and what a damaged one gets."""

import json

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import normal
from safetensors.numpy import save_file

import jmoe
from jmoe.interop import load_moe, moe_layers

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 8,
    "moe_intermediate_size": 6,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
}
BLOCK, INDEX = "model.layers.1.mlp.", "model.safetensors.index.json"
TENSORS = {f"{BLOCK}gate.weight": normal(4, 8)} | {
    f"{BLOCK}experts.{e}.{name}_proj.weight": normal(*shape, seed=4 * e + len(name))
    for e in range(4)
    for name, shape in (("gate", (6, 8)), ("up", (6, 8)), ("down", (8, 6)))
}
UP = f"{BLOCK}experts.2.up_proj.weight"


def write(folder, tensors=TENSORS, **settings):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file(tensors, folder / "a.safetensors")
    files = dict.fromkeys(tensors, "a.safetensors") | {
        "model.layers.3.mlp.gate.weight": "b.safetensors"
    }
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def test_config_with_a_byte_order_mark(tmp_path):
    (write(tmp_path) / "config.json").write_text(
        json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert moe_layers(tmp_path) == [1, 3]
    assert load_moe(str(tmp_path), layer=1).config.routing == jmoe.routing.TopK(2, normalize=False)


def test_each_device_gets_its_own_experts(tmp_path):
    parallel = jmoe.parallel.ExpertParallel(jax.make_mesh((4,), ("expert",)))
    layer = load_moe(write(tmp_path), 1, parallel=parallel)
    np.testing.assert_array_equal(
        layer.experts.up[...].addressable_shards[2].data, TENSORS[UP][None]
    )


def test_a_model_id_downloads_only_the_shard_that_is_needed(tmp_path, monkeypatch):
    requests = []

    def download(repository, file, revision):
        requests.append((repository, file, revision))
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    write(tmp_path)
    np.testing.assert_array_equal(
        load_moe("org/model", 1, revision="v2").experts.up[2], TENSORS[UP]
    )
    assert requests == [
        ("org/model", file, "v2") for file in ("config.json", INDEX, "a.safetensors")
    ]


def test_a_model_id_that_cannot_be_had(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(
        FileNotFoundError, match="'org/model' is not a folder, and the Hugging Face Hub"
    ):
        moe_layers("org/model")


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({n: t for n, t in TENSORS.items() if n != UP}, {}, f"no tensor '{UP}'"),
        (TENSORS | {f"{UP}_scale_inv": normal(1, 1)}, {}, f"has '{UP}_scale_inv' in an MoE block"),
        (TENSORS | {UP: TENSORS[UP].astype(ml_dtypes.float8_e4m3fn)}, {}, "dtype float8_e4m3fn"),
        (TENSORS | {UP: normal(8, 6)}, {}, r"shape \[8, 6\], but config.json calls for \[6, 8\]"),
        (TENSORS, {"num_experts": 3}, "experts.3.down_proj"),
        (TENSORS, {"model_type": "llama"}, "unknown model_type 'llama'.*'mixtral'"),
        (TENSORS, {"hidden_size": None}, "no 'hidden_size'"),
        (TENSORS, {"hidden_size": "8"}, "hidden_size='8' must be an integer"),
        (TENSORS, {"norm_topk_prob": "false"}, "normalize='false' must be True or False"),
        (TENSORS, {"hidden_act": "mish"}, "unknown hidden_act"),
        (TENSORS, {"mlp_only_layers": [1]}, r"layer 1 .* is not an MoE layer; choose from \[3\]"),
    ],
)
def test_contents_at_odds_with_the_config(tmp_path, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        load_moe(write(tmp_path, tensors, **settings), 1)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("a.safetensors", lambda data: data[:-5], "ends before"),
        ("a.safetensors", lambda data: b"", "header claims"),
        ("a.safetensors", lambda data: b"\xff" * 8 + data[8:], "header claims"),
        ("a.safetensors", lambda data: data[:8] + b"x" + data[9:], "no JSON object"),
        ("a.safetensors", lambda data: data.replace(b"[4,8]", b"[4,9]"), "cannot span bytes"),
        ("a.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (INDEX, lambda data: data.replace(b'"a.', b'"../a.'), "not a file within its folder"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, damage, message):
    path = write(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        load_moe(tmp_path, 1)


def test_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        load_moe(tmp_path / "absent", 1)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_moe(tmp_path, 1)
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        load_moe(write(tmp_path) / "a.safetensors", 1)
    with pytest.raises(FileNotFoundError, match=r"no b\.safetensors"):
        load_moe(tmp_path, 3)
