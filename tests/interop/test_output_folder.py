"""Writing never harms the source or another folder, and a failure leaves nothing behind."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_checkpoint import CONFIG, TENSORS, UP, contents, quantize, read, write

from jmoe.interop import save_checkpoint
from jmoe.interop.files import staging


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source")


WRITERS = {
    "save": lambda source, out, **keywords: save_checkpoint(source, out, {}, **keywords),
    "quantize": quantize,
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_nothing_is_overwritten_unasked_and_the_source_never(writer, source, tmp_path):
    old = write(tmp_path / "old", {UP: TENSORS[UP], "stale": TENSORS[UP]})
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/file").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for out in (source, source / "inside", tmp_path, tmp_path / "link"):
        with pytest.raises(ValueError, match="overlaps the source"):
            writer(source, out, overwrite=True)
    for out, overwrite, message in [
        (old, False, "is not empty"),
        (tmp_path / "notes", True, "something other than a checkpoint"),
        (tmp_path / "notes/file", True, "is a file"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            writer(source, out, overwrite=overwrite)
    assert contents(tmp_path) == before
    writer(source, old, overwrite=True)
    assert TENSORS.keys() <= read(old).keys()
    assert "stale" not in read(old)


def test_a_late_failure_leaves_the_old_checkpoint(source, tmp_path, monkeypatch):
    last, old = "model.layers.2.mlp.experts.3.up_proj.weight", write(tmp_path / "old")
    broken = write(tmp_path / "broken", TENSORS | {last: np.inf * TENSORS[last]})
    before, replace = contents(tmp_path), Path.replace
    with pytest.raises(ValueError, match=f"'{last}' holds NaN or inf"):
        quantize(broken, old, overwrite=True)
    assert contents(tmp_path) == before

    def interrupted(path, target):
        if target.name == "current":  # The last step before the new files show.
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, old, overwrite=True)
    assert contents(tmp_path) == before


def tiny(folder, *names, **settings):
    """Writes a checkpoint with one number in each of the shards `names`."""
    folder.parent.mkdir(exist_ok=True)
    return write(folder, {name: np.float32([len(folder.name)]) for name in names}, **settings)


def add_files(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(f"{file} of {folder.name}")


def visible(folder):
    """Returns what a reader finds in a folder: the content of each file, through any link."""
    return {file: data for file, data in contents(folder).items() if data}


def test_overwriting_replaces_the_checkpoint_and_nothing_else(tmp_path):
    source, out = tiny(tmp_path / "source", "a"), tiny(tmp_path / "out", "a", UP)
    add_files(source, "tokenizer.json")
    theirs = [".git/HEAD", "notes.txt", "optimizer.pt", "ema.safetensors"]
    theirs += ["checkpoint-500/model.safetensors"]
    add_files(out, *theirs, "hf_quant_config.json", "tokenizer.json", "added_tokens.json")
    out.chmod(0o750)
    (out / "config.json").chmod(0o600)
    before, identity = visible(out), out.stat()[:2]
    save_checkpoint(source, out, {}, overwrite=True)
    assert visible(out) == visible(source) | {file: before[file] for file in theirs}
    assert out.stat()[:2] == identity
    assert (out / "config.json").stat().st_mode & 0o777 == 0o600


def test_overwriting_reaches_nothing_through_a_link(tmp_path):
    source, out = tiny(tmp_path / "source", "a"), tiny(tmp_path / "out", "a")
    add_files(tmp_path / "elsewhere", "template.jinja", "tokenizer.json")
    add_files(source, "tokenizer.json")
    (out / "tokenizer.json").symlink_to("../elsewhere/tokenizer.json")
    before = contents(tmp_path / "elsewhere")
    save_checkpoint(source, out, {}, overwrite=True)
    add_files(source, "templates/template.jinja")
    (out / "templates").symlink_to("../elsewhere")
    with pytest.raises(FileExistsError, match=r"templates/template\.jinja, and .* in its way"):
        save_checkpoint(source, out, {}, overwrite=True)
    assert contents(tmp_path / "elsewhere") == before


def states_at_each_step(root, monkeypatch, run):
    """Calls `run`, and returns copies of `root` as a kill before each change would leave it."""
    copies, is_copying = [], []

    def recording(function):
        def call(*arguments, **keywords):
            if not is_copying:
                is_copying.append(True)
                copies.append(root.with_name(f"killed-{len(copies)}"))
                shutil.copytree(root, copies[-1], symlinks=True)
                is_copying.clear()
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "symlink", "link", "unlink", "rmdir"):
            patch.setattr(os, name, recording(getattr(os, name)))
        run()
    return copies


@pytest.mark.parametrize("case", ["absent", "empty", "checkpoint", "mount point", "no links"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_a_rerun_tidies_up(
    case, tmp_path, monkeypatch
):
    source, out = tiny(tmp_path / "source", "a", UP, note="new"), tmp_path / "root/out"
    (out if case == "empty" else out.parent).mkdir(parents=True)
    if case not in ("absent", "empty"):
        add_files(tiny(out, "a", "model.layers.2.b"), "notes.txt")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(os.path, "ismount", lambda _: case == "mount point")
    if case == "no links":
        monkeypatch.setattr(Path, "symlink_to", lambda *_: os.symlink("", ""))

    def save(root):
        save_checkpoint(source, root / "out", {}, overwrite=True)

    old = visible(out)
    copies = states_at_each_step(out.parent, monkeypatch, lambda: save(out.parent))
    new, seen = visible(out), []
    assert new == visible(source) | {file: old[file] for file in old.keys() & {"notes.txt"}}
    for root in copies:
        seen.append({f: data for f, data in visible(root / "out").items() if f[0] != "."})
        assert seen[-1] in (old, new) or (case == "no links" and "config.json" not in seen[-1])
        save(root)
        assert contents(root) == contents(out.parent)
        assert not any(path.is_symlink() for path in root.rglob("*"))
    assert (seen[0], seen[-1]) == (old, new)


def test_a_second_writer_leaves_the_first_alone(tmp_path):
    source, out = tiny(tmp_path / "source", "a"), tmp_path / "out"
    with staging.staged(out, set) as folder:
        add_files(folder, "first")
        with pytest.raises(FileExistsError, match="another process is writing"):
            save_checkpoint(source, out, {})
    assert contents(out).keys() == {"first"}


def test_a_copy_has_the_models_files_and_no_other_weights(tmp_path):
    source = tiny(tmp_path / "source", "a")
    own = ["tokenizer.json", "modeling.py", "assets/logo.png", "encoder/model.safetensors"]
    add_files(source, *own, "optimizer.pt", "runs/events", "assets/.cache/x", "last.ckpt")
    (source / "encoder/config.json").write_text(json.dumps(CONFIG | {"model_type": "siglip"}))
    for nested in ("checkpoint-500", "best"):
        tiny(source / nested, "a")
    save_file({"a": np.ones(1)}, source / "ema.safetensors")
    save_file({"head": np.ones(1)}, source / "head.safetensors")
    (source / "assets/loop").symlink_to(source)
    (source / "dangling").symlink_to("nowhere")
    left_out = r"\['best/', 'dangling', 'ema\.safetensors', 'last\.ckpt'\]"
    with pytest.warns(UserWarning, match=f"leaves out {left_out}"):
        save_checkpoint(source, tmp_path / "out", {})
    own += ["config.json", "model.safetensors.index.json", "a.safetensors", "head.safetensors"]
    assert visible(tmp_path / "out").keys() == {*own, "encoder/config.json"}
