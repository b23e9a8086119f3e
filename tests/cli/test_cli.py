"""`jmoe inspect`, `jmoe quantize` and the exit codes. `oracles/test_parity.py` has the rest."""

import re
import sys
from importlib.metadata import entry_points

import numpy as np
import pytest
from small_checkpoint import CODES, FIRST_COMMIT, PREFIX, TENSORS, UP, mock_hub, read, write

from jmoe import __version__, cli


@pytest.fixture
def run(capsys):
    """A function that runs the command, and returns its status, its output and its errors."""

    def main(*arguments):
        status = cli.main(list(map(str, arguments)))
        out, errors = capsys.readouterr()
        return status, re.sub(" +", " ", out), errors

    return main


def test_the_command_is_installed():
    assert entry_points(group="console_scripts")["jmoe"].load() is cli.main


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"jmoe {__version__}\n"


def test_the_home_of_an_unknown_user_is_bad_input(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, path = write(tmp_path / "source"), "~no-such-user/x"
    for command in (
        ["inspect", path],
        ["quantize", source, path, "--format", "fp8_block"],
        ["parity", source, "--text", path],
    ):
        status, _, errors = run(*command)
        assert (status, "no user of that name" in errors) == (2, True), errors
    assert list(tmp_path.iterdir()) == [source]


def test_inspect_groups_layers_and_lists_exports(run, tmp_path):
    status, out, _ = run("inspect", write(tmp_path))
    size = sum(w.nbytes for name, w in TENSORS.items() if name.startswith(PREFIX))
    assert status == 0
    assert "qwen2_moe, with MoE in layers 1-2\n\nLayers 1-2\n" in out
    assert "experts.up [4, 256, 128] float32, from experts.{expert}.up_proj.weight\n" in out
    assert f"bytes in a layer {size:,}\n" in out
    assert "vllm-ascend mxfp8\n" in out


def test_inspect_shows_formats(run, tmp_path):
    _, out, _ = run("inspect", write(tmp_path, CODES))
    first, second = out.split("Layers 2\n")
    assert "experts.up [4, 256, 128] e4m3 128x128" in first
    assert "e4m3" not in second
    assert "vllm-ascend mxfp8\n" in second
    assert "Layers 1" not in run("inspect", tmp_path, "--layers", 2)[1]


def test_inspect_does_not_download_a_whole_model(run, tmp_path, monkeypatch):
    hub = mock_hub(tmp_path, monkeypatch)
    status, out, _ = run("inspect", "org/model", "--revision", "v2")
    assert (status, "Only layer 1 is downloaded" in out) == (0, True)
    assert hub[0] == ("org/model", "config.json", "v2")
    assert ("org/model", "b.safetensors", FIRST_COMMIT) in hub
    assert "c.safetensors" not in {file for _, file, _ in hub}


def test_quantize_passes_on_every_option(run, tmp_path):
    command = "quantize", write(tmp_path / "source"), tmp_path / "out", "--format"
    status, _, errors = run(*command, "fp8_block")
    assert (status, "100%" in errors) == (0, True)
    assert read(tmp_path / "out")[f"{UP}_scale_inv"].dtype == np.float32

    status, _, errors = run(*command, "mxfp8")
    assert (status, "--overwrite" in errors) == (2, True)
    options = "--target", "vllm", "--dense", "--overwrite", "--quiet"
    options += "--exclude", "model.layers.2", "--exclude", "*.mlp"
    assert run(*command, "mxfp8", *options, "--exclude", "model.layers.1") == (0, "", "")
    scales = [name for name in read(tmp_path / "out") if "_scale" in name]
    assert scales == ["model.layers.0.self_attn.q_proj.weight_scale"]


@pytest.mark.parametrize("command", ["inspect", "quantize", "parity"])
def test_bad_input_gets_one_line_and_status_2(command, run, tmp_path):
    source = write(tmp_path / "source")
    (source / "c.safetensors").write_bytes((source / "c.safetensors").read_bytes()[:-1])
    rest = [tmp_path / "out", "--format", "fp8_block"] if command == "quantize" else []
    for path, message in ((source, "c.safetensors is not a whole"), (source / "x", "no folder")):
        status, _, errors = run(command, path, *rest)
        assert status == 2
        assert re.fullmatch(f"jmoe {command}: .*{message}.*\n", errors)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", 0], "runs MoE in layers [1, 2]"),
        (["--tokens", 0], "tokens=0"),
        (["--text", "absent.txt"], "absent.txt"),
        ([], "pip install 'jmoe[torch]'"),
    ],
)
def test_parity_with_bad_options_or_no_torch(options, message, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, errors = run("parity", write(tmp_path), *options)
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize("arguments", [[], ["convert"], ["quantize", "a", "b", "--format", "fp9"]])
def test_bad_usage_gets_status_2(arguments, run):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
