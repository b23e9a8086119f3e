"""`Placement` as a value, and its file format."""

import copy
import json
import os
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.parallel import Placement, plan_placement

TABLE = [0, 1, -1, -1, 0, 3]


@pytest.fixture
def placement():
    return Placement(TABLE, num_experts=4, num_ranks=3)


def test_reads_its_table(placement):
    assert placement.slot_experts.dtype == np.int32
    assert placement.slot_experts.tolist() == TABLE
    assert (placement.num_experts, placement.num_ranks, placement.num_slots) == (4, 3, 6)
    assert placement.alive.tolist() == [True, False, True]
    assert placement.missing == (2,)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.bfloat16])
def test_replicas_share_a_load_and_a_missing_experts_falls_nowhere(placement, dtype):
    assert placement.rank_load(jnp.array([10, 1, 100, 2], dtype)).tolist() == [6, 0, 7]


def test_is_a_value(placement):
    source = np.array(TABLE, np.int32)
    twin = Placement(source, num_experts=np.int64(4), num_ranks=3)
    source[0] = 2
    assert len({placement, twin, eval(repr(placement))}) == 1
    assert placement != Placement(source, num_experts=4, num_ranks=3)
    assert placement != Placement(TABLE, num_experts=5, num_ranks=3)
    with pytest.raises(AttributeError):
        placement.num_ranks = 6
    for same in (placement, copy.deepcopy(placement), pickle.loads(pickle.dumps(placement))):
        assert same == placement
        with pytest.raises(ValueError, match="read-only"):
            same.slot_experts[0] = 2


@pytest.mark.parametrize(
    ("table", "num_ranks", "message"),
    [
        ([0, 1, 2], 2, "equally many slots"),
        ([[0, 1], [2, 3]], 2, "flat list"),
        ([], 2, "flat list"),
        ([0.0, 1.0], 2, "integer dtype"),
        ([0, 4], 2, "holds 4"),
        ([0, -2], 2, "holds -2"),
        ([0, 1, 2, -1], 2, "rank 1 has -1 in only some"),
        ([-1, -1], 2, "every rank is dead"),
        ([0, 1], 0, "num_ranks=0"),
    ],
)
def test_refuses_a_bad_table(table, num_ranks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Placement(table, num_experts=4, num_ranks=num_ranks)


def test_saves_and_loads(placement, tmp_path):
    placement.save(str(tmp_path / "layer.json"))
    assert Placement.load(tmp_path / "layer.json") == placement
    assert json.loads((tmp_path / "layer.json").read_text()) == {
        "format": "jmoe.placement",
        "version": 1,
        "num_experts": 4,
        "num_ranks": 3,
        "slot_experts": TABLE,
    }
    with pytest.raises(FileNotFoundError, match="create the folder"):
        placement.save(tmp_path / "absent" / "layer.json")


def test_a_failed_save_leaves_the_old_file_and_no_other(placement, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space")

    placement.save(path := tmp_path / "layer.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        Placement([0], num_experts=1, num_ranks=1).save(path)
    assert Placement.load(path) == placement
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"]}", b"", "damaged"),
        (b"format", b"\xff", "damaged"),
        (b"jmoe.placement", b"other", "is not a placement"),
        (b'"version": 1', b'"version": 2', "version 2.*upgrade jmoe"),
        (b'"version": 1', b'"version": "1"', "damaged .its version"),
        (b"num_ranks", b"ranks", "damaged .it has no 'num_ranks'"),
        (b"0, 3]", b"0, 9]", "damaged .slot_experts holds 9"),
        (b"0, 3]", b"0, null]", "damaged .slot_experts has dtype"),
    ],
)
def test_refuses_a_damaged_or_newer_file(placement, tmp_path, old, new, message):
    placement.save(path := tmp_path / "layer.json")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=f"layer.json.*{message}"):
        Placement.load(path)


def test_sizes_past_the_limits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="num_experts is over the limit of 1,048,576"):
        Placement([0], num_experts=10**12, num_ranks=1)
    with pytest.raises(ValueError, match="num_slots=8192 is over the planner's limit of 4,096"):
        plan_placement([1, 2], num_ranks=2, num_slots=8192)
    for text, limit in (("[" * 10**5, "64 lists"), (" " * (16 * 10**6 + 1), "16,000,000 bytes")):
        (tmp_path / "file").write_text(text)
        with pytest.raises(ValueError, match=f"over the limit of {limit}"):
            Placement.load(tmp_path / "file")


def test_saving_removes_the_draft_of_a_writer_that_died_long_ago(tmp_path):
    old, recent = (tmp_path / f".file.{digit * 32}" for digit in "01")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    Placement([0], num_experts=1, num_ranks=1).save(tmp_path / "file")
    assert set(tmp_path.iterdir()) == {recent, tmp_path / "file"}
