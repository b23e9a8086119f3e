"""Writing never harms the source or another folder, and a failure leaves nothing behind."""

from pathlib import Path

import numpy as np
import pytest
from small_checkpoint import TENSORS, UP, contents, quantize, read, write

from jmoe.interop import save_checkpoint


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
    before, rename = contents(tmp_path), Path.rename
    with pytest.raises(ValueError, match=f"'{last}' holds NaN or inf"):
        quantize(broken, old, overwrite=True)
    assert contents(tmp_path) == before

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, old, overwrite=True)
    assert contents(tmp_path) == before
