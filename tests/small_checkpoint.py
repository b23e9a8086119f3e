"""A small Qwen2-MoE checkpoint that the tests write, read and damage without torch.

It has three layers. Layer 0 is dense, and layers 1 and 2 have four routed experts and a shared one.
"""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors
from helpers import normal
from safetensors.numpy import save_file

import jmoe

H, WIDTH, E, FP8 = 128, 256, 4, ml_dtypes.float8_e4m3fn
CONFIG = {"model_type": "qwen2_moe", "hidden_size": H, "moe_intermediate_size": WIDTH}
CONFIG |= {"num_experts": E, "num_experts_per_tok": 2, "shared_expert_intermediate_size": WIDTH}
CONFIG |= {"num_hidden_layers": 3, "mlp_only_layers": [0]}
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}
PREFIX, INDEX = "model.layers.1.mlp.", "model.safetensors.index.json"
UP = f"{PREFIX}experts.2.up_proj.weight"


def _tensors():
    shapes = {"model.embed_tokens": (WIDTH, H), "lm_head": (WIDTH, H), "model.norm": (H,)}
    mlps = ["model.layers.0.mlp"]
    for prefix in ("model.layers.1.mlp", "model.layers.2.mlp"):
        shapes |= {f"{prefix}.gate": (E, H), f"{prefix}.shared_expert_gate": (1, H)}
        mlps += [f"{prefix}.shared_expert", *(f"{prefix}.experts.{e}" for e in range(E))]
    shapes |= {f"{mlp}.{name}_proj": shape for mlp in mlps for name, shape in SHAPES.items()}
    shapes |= {f"model.layers.{i}.self_attn.q_proj": (WIDTH, H) for i in range(3)}
    named = enumerate(shapes.items())
    return {f"{name}.weight": normal(*shape, seed=i, scale=0.1) for i, (name, shape) in named}


TENSORS = _tensors()
EXPERTS = {name for name in TENSORS if ".experts." in name or ".shared_expert." in name}


def shard_of(name):
    """Returns a tensor's file. Layer 1 straddles two shards, and layer 2 has one of its own."""
    if name.startswith("model.layers.2."):
        return "c.safetensors"
    return "b.safetensors" if name.startswith(PREFIX) and "up_proj" in name else "a.safetensors"


def write(folder, tensors=TENSORS, config=CONFIG, **settings):
    """Writes a sharded checkpoint, with `settings` added to its config, and returns `folder`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    files = {name: shard_of(name) for name in tensors}
    for file in set(files.values()):
        held = {name: np.array(t, order="C") for name, t in tensors.items() if files[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def read(folder):
    """Returns all tensors of a folder, read by the safetensors package and not by jmoe."""
    dtypes = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F8_E4M3": FP8, "U8": np.uint8}
    dtypes |= {"I32": np.int32, "I64": np.int64}
    return {
        name: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for file in folder.glob("*.safetensors")
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def stacked(matrix, tensors=TENSORS, prefix=PREFIX):
    """Returns "gate", "up" or "down" of all routed experts, as `[E, out, in]`."""
    return np.stack([tensors[f"{prefix}experts.{e}.{matrix}_proj.weight"] for e in range(E)])


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def block_fp8(tensors=TENSORS):
    """Returns `tensors` with layer 1's routed experts as arbitrary FP8 codes and block scales."""
    result = dict(tensors)
    for i, (name, w) in enumerate(tensors.items()):
        if name.startswith(f"{PREFIX}experts."):
            grid = [-(-size // 128) for size in w.shape]
            result[name] = (100 * w).astype(FP8)
            result[f"{name}_scale_inv"] = 0.01 + np.abs(normal(*grid, seed=i, scale=0.01))
    return result


BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CODES = block_fp8()


def contents(folder):
    """Returns the bytes of every file under a folder, by path."""
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def quantize(source, out, format="fp8_block", **keywords):
    """Quantizes a checkpoint, and returns the tensors that were written."""
    jmoe.interop.quantize_checkpoint(source, out, format=format, progress=False, **keywords)
    return read(out)


def changed(tensors, before=TENSORS):
    """Returns the names of the tensors whose bytes differ from those in `before`."""
    return {n for n, t in before.items() if tensors[n].tobytes() != t.tobytes()}


FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40


def mock_hub(tmp_path, monkeypatch):
    """Replaces the Hub with the checkpoint in `tmp_path / "remote"`, which is `FIRST_COMMIT`.

    Once `tmp_path / "pushed"` exists, it is `SECOND_COMMIT`, and every branch points to it.
    Returns a list, to which each download of a file adds `(repository, file, revision)`.
    """
    folders = {FIRST_COMMIT: write(tmp_path / "remote"), SECOND_COMMIT: tmp_path / "pushed"}
    requests = []

    def resolve(revision):
        head = SECOND_COMMIT if folders[SECOND_COMMIT].exists() else FIRST_COMMIT
        return revision if revision in folders else head

    def download(repository, file, revision):
        commit = resolve(revision)
        remote, cached = folders[commit] / file, tmp_path / "cache" / commit / file
        if not remote.exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        requests.append((repository, file, revision))
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.symlink_to(remote)  # The real cache also holds links.
        return str(cached)

    def list_files(repository, revision):
        return [file for file, data in contents(folders[resolve(revision)]).items() if data]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    return requests
