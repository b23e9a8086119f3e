"""Real processes, joined over the loopback interface."""

import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import train_hosts
from helpers import assert_close
from jax.sharding import Mesh
from launch import launch

from benchmarks.parallel import recovery
from jmoe.parallel import Survivors


def test_two_processes_train_as_one_does_while_experts_move_between_them(tmp_path):
    command = [train_hosts.__file__, "--steps=4", "--interval=1", f"--out={tmp_path / 'two.npz'}"]
    assert launch(command, processes=2, devices=2, timeout=400) == [0, 0]
    actual = dict(np.load(tmp_path / "two.npz"))
    one_device = Mesh(jax.devices()[:1], ("expert",))
    expected = train_hosts.train(one_device, steps=4, interval=1, recipe=None)
    assert actual.pop("moves") > expected.pop("moves") == 0
    assert expected["losses"][-1] < expected["losses"][0]
    assert_close(actual["losses"], expected["losses"])
    assert_close(actual, expected, 1e-4)  # Adam magnifies the rounding of a gradient near zero.


def test_survivors_finish_every_batch_when_a_worker_is_killed_mid_step():
    results = recovery.serve_through_a_death(victim=2, kill_at=0.5, heartbeat=10)
    assert list(results) == [0, 1, 3]
    assert recovery.worst_error(results) <= 1e-5


def test_processes_agree_on_slow_steps_faults_hangs_and_deaths(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(train_hosts.__file__).parent), prepend=os.pathsep)
    script = str(Path(__file__).with_name("survivors_script.py"))
    assert launch([script], processes=3, keep_going=True, timeout=300) == [40, 41, -signal.SIGKILL]


def test_survivors_needs_a_recoverable_job_and_a_timeout():
    with pytest.raises(RuntimeError, match="jax_enable_recoverability"):
        Survivors()
    with pytest.raises(ValueError, match="timeout=0"):
        Survivors(timeout=0)


def test_launcher_leaves_no_process_waiting():
    command = ["-c", "import sys, time; sys.argv[-1][-1] == '1' and sys.exit(3); time.sleep(600)"]
    assert launch(command, processes=2, timeout=60) == [-signal.SIGKILL, 3]
    with pytest.raises(TimeoutError, match="still running"):
        launch(command, processes=2, keep_going=True, timeout=0.5)
