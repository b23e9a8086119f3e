"""Checkpoints that are named by a model id, on a mock of the Hugging Face Hub."""

import huggingface_hub
import numpy as np
import pytest
from small_checkpoint import INDEX, TENSORS, mock_hub, shard_of, stacked

import jmoe
from jmoe.interop import load_moe, moe_layers


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return mock_hub(tmp_path, monkeypatch)


@pytest.mark.parametrize(("layer", "shards"), [(1, "ab"), (2, "c")])
def test_a_model_id_downloads_only_the_shards_that_are_needed(hub, layer, shards):
    loaded = load_moe("org/model", layer, revision="v2")
    expected = stacked("up", prefix=f"model.layers.{layer}.mlp.")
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
