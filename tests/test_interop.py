"""Reading checkpoints without torch, and what a damaged one gets. Also the bridge's test model."""

import json
import pickle
import subprocess
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors
from helpers import normal
from safetensors.numpy import save_file

import jmoe
from jmoe.interop import load_moe, moe_layers

H, WIDTH, E, FP8 = 128, 256, 4, ml_dtypes.float8_e4m3fn
CONFIG = {"model_type": "qwen2_moe", "hidden_size": H, "moe_intermediate_size": WIDTH}
CONFIG |= {"num_experts": E, "num_experts_per_tok": 2, "shared_expert_intermediate_size": WIDTH}
CONFIG |= {"num_hidden_layers": 3, "mlp_only_layers": [0]}
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}
BLOCK, INDEX = "model.layers.1.mlp.", "model.safetensors.index.json"
UP = f"{BLOCK}experts.2.up_proj.weight"


def _tensors():
    shapes = {"model.embed_tokens": (WIDTH, H), "lm_head": (WIDTH, H), "model.norm": (H,)}
    mlps = ["model.layers.0.mlp"]
    for block in ("model.layers.1.mlp", "model.layers.2.mlp"):
        shapes |= {f"{block}.gate": (E, H), f"{block}.shared_expert_gate": (1, H)}
        mlps += [f"{block}.shared_expert", *(f"{block}.experts.{e}" for e in range(E))]
    shapes |= {f"{mlp}.{name}_proj": shape for mlp in mlps for name, shape in SHAPES.items()}
    shapes |= {f"model.layers.{i}.self_attn.q_proj": (WIDTH, H) for i in range(3)}
    named = enumerate(shapes.items())
    return {f"{name}.weight": normal(*shape, seed=i, scale=0.1) for i, (name, shape) in named}


TENSORS = _tensors()


def shard_of(name):
    """Layer 1 straddles two shards, and layer 2 has one of its own."""
    if name.startswith("model.layers.2."):
        return "c.safetensors"
    return "b.safetensors" if name.startswith(BLOCK) and "up_proj" in name else "a.safetensors"


def write(folder, tensors=TENSORS, config=CONFIG, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    files = {name: shard_of(name) for name in tensors}
    for file in set(files.values()):
        held = {name: np.array(t, order="C") for name, t in tensors.items() if files[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def read(folder):
    """All tensors, through the safetensors package and not through jmoe."""
    dtypes = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F8_E4M3": FP8, "U8": np.uint8}
    dtypes |= {"I32": np.int32, "I64": np.int64}
    return {
        name: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for file in folder.glob("*.safetensors")
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def stacked(matrix, tensors=TENSORS, block=BLOCK):
    return np.stack([tensors[f"{block}experts.{e}.{matrix}_proj.weight"] for e in range(E)])


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def block_fp8(tensors=TENSORS):
    """Layer 1's routed experts as arbitrary codes and scales."""
    result = dict(tensors)
    for i, (name, w) in enumerate(tensors.items()):
        if name.startswith(f"{BLOCK}experts."):
            grid = [-(-size // 128) for size in w.shape]
            result[name] = (100 * w).astype(FP8)
            result[f"{name}_scale_inv"] = 0.01 + np.abs(normal(*grid, seed=i, scale=0.01))
    return result


BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CODES = block_fp8()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub with one model, and lists the requests for single files."""
    remote, cache, requests = write(tmp_path / "remote"), tmp_path / "cache", []
    cache.mkdir()

    def download(repository, file, revision):
        requests.append((repository, file, revision))
        if not (remote / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        if not (cache / file).exists():
            (cache / file).symlink_to(remote / file)  # The real cache also holds links.
        return str(cache / file)

    def snapshot(repository, revision, ignore_patterns):
        files = [path.name for path in remote.iterdir()]
        for file in huggingface_hub.utils.filter_repo_objects(
            files, ignore_patterns=ignore_patterns
        ):
            download(repository, file, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return requests


@pytest.mark.parametrize(("layer", "shards"), [(1, "ab"), (2, "c")])
def test_a_model_id_downloads_only_the_shards_that_are_needed(hub, layer, shards):
    loaded = load_moe("org/model", layer, revision="v2")
    expected = stacked("up", block=f"model.layers.{layer}.mlp.")
    np.testing.assert_array_equal(loaded.experts.up[...], expected)
    files = ["config.json", INDEX, *(f"{shard}.safetensors" for shard in shards)]
    assert sorted(hub) == sorted(("org/model", file, "v2") for file in files)


def test_listing_layers_downloads_no_shard(hub):
    assert moe_layers("org/model") == [1, 2]
    assert not any(file.endswith(".safetensors") for _, file, _ in hub)


def test_a_copy_of_a_model_id_has_real_files_and_no_stale_weights(hub, tmp_path):
    for file in ("tokenizer.json", "pytorch_model.bin"):
        (tmp_path / "remote" / file).write_text(file)
    jmoe.interop.save_checkpoint("org/model", tmp_path / "out", {2: load_moe("org/model", 2)})
    files = {path.name: path for path in (tmp_path / "out").iterdir()}
    assert set(files) == {"config.json", INDEX, "tokenizer.json", *map(shard_of, TENSORS)}
    assert not any(path.is_symlink() for path in files.values())
    assert "pytorch_model.bin" not in {file for _, file, _ in hub}


def test_a_model_id_that_cannot_be_had(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(FileNotFoundError, match="'org/model' is not a folder, and the Hugging"):
        moe_layers("org/model")


def test_loading_imports_no_torch(tmp_path):
    code = "import sys, jmoe; jmoe.interop.load_moe(sys.argv[1], 1); print('torch' in sys.modules)"
    folder = write(tmp_path, CODES, **BLOCK_FP8)
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "False\n"


NAMELESS = without(CONFIG, "num_experts")
SPELLED = {
    "byte order mark and CRLF": "\ufeff" + json.dumps(CONFIG, indent=1).replace("\n", "\r\n"),
    "num_local_experts": json.dumps(NAMELESS | {"num_local_experts": E}),
    "an alias beside a null": json.dumps(CONFIG | {"num_experts": None, "n_routed_experts": E}),
    "text_config": json.dumps({"model_type": "wrapper", "hidden_size": 7, "text_config": CONFIG}),
}


@pytest.mark.parametrize("spelling", SPELLED)
def test_an_untidy_config_reads_like_a_clean_one(tmp_path, spelling):
    clean = load_moe(write(tmp_path), 1).config
    (tmp_path / "config.json").write_bytes(SPELLED[spelling].encode())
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
    fused = {n: t for n, t in TENSORS.items() if not n.startswith(f"{BLOCK}experts.")}
    scales = {n.removesuffix("_scale_inv"): t for n, t in CODES.items() if "_scale_inv" in n}
    for suffix, tensors in (("", CODES), ("_scale_inv", scales)):
        gate, up, down = (stacked(matrix, tensors) for matrix in SHAPES)
        fused[f"{BLOCK}experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
        fused[f"{BLOCK}experts.down_proj{suffix}"] = down
    layer = load_moe(write(tmp_path, fused, **BLOCK_FP8), 1)
    for matrix in SHAPES:
        codes = getattr(layer.experts, matrix).get_value()
        assert np.asarray(codes.values).tobytes() == stacked(matrix, CODES).tobytes()
        np.testing.assert_array_equal(codes.scales, stacked(matrix, scales))
    np.testing.assert_array_equal(layer.shared.up[0], fused[f"{BLOCK}shared_expert.up_proj.weight"])


def test_codes_are_never_quantized_again(tmp_path):
    write(tmp_path, CODES, **BLOCK_FP8)
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj\.weight' holds codes .* 'mxfp8'"):
        load_moe(tmp_path, 1, recipe="mxfp8")
    assert load_moe(tmp_path, 1, recipe="mxfp8", dequantize=True).experts.up.dtype == np.float32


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
    "unknown tensor": (TENSORS | {f"{BLOCK}gate.bias": normal(E)}, {}, "gate.bias' in an MoE"),
    "transposed": (TENSORS | {UP: TENSORS[UP].T}, {}, rf"'{UP}' has shape \[128, 256\], but"),
    "too few experts": (TENSORS, {"num_experts": 3}, "experts.3.down_proj"),
    "unknown family": (TENSORS, {"model_type": "llama"}, "unknown model_type 'llama'.*'mixtral'"),
    "aliases differ": (TENSORS, {"num_local_experts": 8}, "'num_local_experts': 8}, which must"),
    "missing key": (TENSORS, {"hidden_size": None}, "no 'hidden_size'"),
    "size as text": (TENSORS, {"hidden_size": "8"}, "hidden_size='8' must be an integer"),
    "flag as text": (TENSORS, {"norm_topk_prob": "false"}, "'false' must be True or False"),
    "activation": (TENSORS, {"hidden_act": "mish"}, "unknown hidden_act"),
    "dense layer": (TENSORS, {"mlp_only_layers": [0, 1]}, r"not an MoE layer; choose from \[2\]"),
    "blocks": (CODES, {"quantization_config": {"weight_block_size": 128}}, "state its blocks"),
}


@pytest.mark.parametrize("case", CONTENTS)
def test_contents_at_odds_with_the_config(tmp_path, case):
    tensors, settings, message = CONTENTS[case]
    with pytest.raises(ValueError, match=message):
        load_moe(write(tmp_path, tensors, **settings), 1)


POINTER, SHARD = b"version https://git-lfs.github.com/spec/v1", "a.safetensors"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda data: data[:-5], "ends before"),
        (SHARD, lambda data: b"", "header claims"),
        (SHARD, lambda data: b"\xff" * 8 + data[8:], "header claims"),
        (SHARD, lambda data: data[:8] + b"x" + data[9:], "no JSON object"),
        (SHARD, lambda data: data.replace(b"[4,128]", b"[4,129]"), "cannot span bytes"),
        (SHARD, lambda data: data.replace(b"[0,131072]", b"[4,131076]"), "starts at byte 4"),
        (SHARD, lambda data: data.replace(b"1.mlp.gate.", b"1.mlp.late."), "lacks 'model"),
        (SHARD, lambda data: POINTER, "Git LFS"),
        (INDEX, lambda data: data.replace(b'"c.', b'"../c.'), "not a file within its folder"),
        (INDEX, lambda data: data.replace(b'"c.', b'"/c.'), "not a file within its folder"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: POINTER, "Git LFS"),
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
