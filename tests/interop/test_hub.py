"""Checkpoints that are named by a model id, on a mock of the Hugging Face Hub."""

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file
from small_checkpoint import (
    FIRST_COMMIT,
    INDEX,
    TENSORS,
    contents,
    mock_hub,
    shard_of,
    stacked,
    write,
)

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
    files = [INDEX, *(f"{shard}.safetensors" for shard in shards)]
    assert hub[0] == ("org/model", "config.json", "v2")
    assert sorted(hub[1:]) == sorted(("org/model", file, FIRST_COMMIT) for file in files)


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


def test_a_push_during_a_download_changes_nothing(hub, tmp_path, monkeypatch):
    (tmp_path / "remote/tokenizer.json").write_text("{}")
    download = huggingface_hub.hf_hub_download

    def download_and_push(*arguments, **keywords):
        path = download(*arguments, **keywords)
        if not (tmp_path / "pushed").exists():
            write(tmp_path / "pushed", {name: -w for name, w in TENSORS.items()})
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_and_push)
    jmoe.interop.save_checkpoint("org/model", tmp_path / "out", {})
    assert contents(tmp_path / "out") == contents(tmp_path / "remote")


def test_a_single_shard_wins_over_a_leftover_index_on_the_hub_as_in_a_folder(hub, tmp_path):
    save_file({name: -w for name, w in TENSORS.items()}, tmp_path / "remote/model.safetensors")
    for source in ("org/model", tmp_path / "remote"):
        np.testing.assert_array_equal(load_moe(source, 1).experts.up[...], -stacked("up"))
        with pytest.warns(UserWarning, match=r"leaves out \['a\.safetensors', 'b\.s"):
            jmoe.interop.save_checkpoint(source, tmp_path / "out", {}, overwrite=True)
        assert contents(tmp_path / "out").keys() == {"config.json", "model.safetensors"}


def test_a_copy_from_the_cache_says_that_it_may_lack_files(hub, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    with pytest.warns(UserWarning, match=r"cache may lack some.* has \['config\.json'"):
        jmoe.interop.save_checkpoint("org/model", tmp_path / "out", {})


def test_a_model_id_that_cannot_be_had(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(FileNotFoundError, match="'org/model' is not a folder, and the Hugging"):
        moe_layers("org/model")
