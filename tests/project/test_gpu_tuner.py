"""The tuner of `python -m benchmarks.gpu`, on made-up times whose winner is known."""

import json
import time

import pytest

from benchmarks.gpu import tuner
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Ready, Runner
from benchmarks.gpu.record import Record
from benchmarks.gpu.results import outcome
from jmoe.pallas_kernels.tuning import choices_for

TRAIN, FORWARD = Case.parse("tiny-train-8-bf16"), Case.parse("tiny-forward-8-bf16")


def made_up_trial(case, dry_run, tuning):
    """Gives each kernel 1 s, less for some choices. Multicast is the fastest, and is wrong."""
    names = ["up", "down"] if case == TRAIN else ["serving_up", "down"]
    up, down = choices = [choices_for(name, tuning) for name in names]
    times = [
        1 - 0.1 * (up.tile_n == 64) - 0.2 * (up.tile_n == 256) + 0.1 * up.gather,
        1 - 0.1 * (down.raster_m == (4 if case == TRAIN else 16)) - 0.01 * down.ping_pong,
    ]
    times[0] -= 0.2 * (up.max_stages == 3) if case == TRAIN else 0
    is_wrong = any(each.multicast for each in choices)
    result = outcome(
        "wrong" if is_wrong else None,
        seconds=0.1 if is_wrong else sum(times) + 0.5 * (not up.gather),
        kernels=dict.fromkeys(names, 0.05) if is_wrong else dict(zip(names, times, strict=True)),
        choices=dict.fromkeys(names),
    )
    return Ready(lambda: result, f"{case} {choices}")


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.common.worker.Worker.call", lambda _, function, __: function())
    monkeypatch.setattr(tuner, "time_jmoe", made_up_trial)
    return Record.resume(tmp_path / "record.json", {"dry_run": 0, "device": "H100", "source": ""})


def test_sound_gains_are_combined_and_entered(record, tmp_path):
    tuner.run(Runner(record, time.monotonic() + 60, 1), [FORWARD, TRAIN], dry_run=False)
    path, older = tmp_path / "tuned.json", {"tile_n": 128}
    path.write_text(json.dumps({"H100": {"down": older, "other": older}, "H200": {"up": older}}))
    assert tuner.enter_winners(record, path) == 3
    assert json.loads(path.read_text()) == {
        "H100": {
            "up": {"tile_n": 256, "max_stages": 3, "gather": True},
            "serving_up": {"tile_n": 256, "gather": True},
            "down": {"raster_m": 4, "gather": True},  # As in the larger case.
            "other": older,
        },
        "H200": {"up": older},
    }


def test_an_unfinished_search_enters_nothing(record, tmp_path):
    tuner.run(Runner(record, time.monotonic() + 60, 1, only="="), [TRAIN], dry_run=False)
    assert len(record.results) == len(tuner.CHANGES)
    assert tuner.enter_winners(record, tmp_path / "tuned.json") == 0
    assert not (tmp_path / "tuned.json").exists()


def test_a_finalist_must_be_right_and_faster_than_noise():
    finalists = {name: {"up": name} for name in ("untuned", "close", "wrong")}
    results = {
        "untuned": outcome(None, seconds=1),
        "close": outcome(None, seconds=0.99),
        "wrong": outcome("not repeatable", seconds=0.5),
    }
    assert tuner.find_winner(finalists, results)["table"] == finalists["untuned"]
