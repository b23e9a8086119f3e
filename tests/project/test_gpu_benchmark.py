"""`python -m benchmarks.gpu`, which must work on the day that a GPU is at hand."""

import functools
import importlib.util
import itertools
import json
import math
import os
import subprocess
import sys
import time
import types
import zipfile

import jax
import numpy as np
import pytest
from helpers import PALLAS_BACKENDS, ROOT

from benchmarks.common.worker import Worker
from benchmarks.gpu import checks, inputs, machine
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Job, Ready, Runner
from benchmarks.gpu.kernel_times import times_in
from benchmarks.gpu.programs import Workload
from benchmarks.gpu.record import Record
from benchmarks.gpu.results import outcome
from jmoe.testing import Tolerance

MACHINE = {"dry_run": False, "device": "H100", "source": "abc"}


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, cwd=ROOT)


@PALLAS_BACKENDS[1].marks[0]
def test_dry_run_of_the_hopper_benchmark(tmp_path):
    case, path = "tiny-decode-4-bf16", tmp_path / "record.json"
    table = (ROOT / "pallas_kernels/tuned.json").read_bytes()
    options = "--dry-run", "--cases", case, "--record", path
    first = command("benchmark", "--only", "jmoe", *options)
    assert first.returncode == 0, first.stdout + first.stderr
    ((name, timed),) = Record.read(path).results.items()
    second = command(*options)
    assert second.returncode == 0, second.stdout + second.stderr

    results = Record.read(path).results
    assert results[name] == timed  # It resumed, and did not time this again.
    assert 0 < sum(timed["kernels"].values()) < math.inf
    assert f"| {case} | {1e3 * timed['seconds']:.3f} " in second.stdout
    for job in ("reference", "ragged", "ampere"):
        assert all(0 < e < 1e-2 for e in results[f"check/{case}/{job}"]["errors"].values())
    assert len(results[f"check/{case}/reference"]["errors"]) == len(inputs.LOADS)
    assert "test_backends.py::" in results["check/backend suite"]["output"]
    assert "it needs a Hopper GPU" in results[f"check/{case}/self-check"]["output"]
    # Liger cannot run on a CPU. It stops nothing, and only PyTorch's peers fail with it.
    failed = {name.split("/")[-1] for name, r in results.items() if r["status"] != "ok"}
    assert {"Liger"} <= failed <= {"Liger", "grouped_mm", "batched_mm"}
    assert results[f"tune/{case}/winner"]["table"].keys() == timed["choices"].keys()
    # An interpreted kernel is a callback without a name. `tests/compile` checks the real names.
    assert path.with_suffix(".tuned.json").exists() == bool(timed["choices"])
    assert (ROOT / "pallas_kernels/tuned.json").read_bytes() == table


def test_the_backend_suite_can_be_collected_for_one_device():
    arguments = ["tests/backends", "-q", "-k", "hopper", "--on-device", "--collect-only"]
    script = (
        f"import jax, pytest; jax.default_backend = lambda: 'gpu'; exit(pytest.main({arguments}))"
    )
    run = functools.partial(subprocess.run, capture_output=True, text=True, cwd=ROOT)
    result = run([sys.executable, "-c", script], env=os.environ | {"XLA_FLAGS": ""})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "test_backends.py::" in result.stdout
    assert "two_devices" not in result.stdout


def test_every_gradient_is_checked():
    """Interpreting a training step would double the dry run's time, so this takes `xla`."""
    result = checks.against_reference(Case.parse("tiny-train-16-bf16"), ["NaN tokens"], "xla", True)
    assert result["status"] == "ok", result
    gradients = "x", "router.weight", "experts.gate", "experts.up", "experts.down"
    names = {"output", *(f"gradient of {name}" for name in gradients)}
    assert {name for name, error in result["errors"].items() if error > 0} == {
        f"NaN tokens, {name}" for name in names
    }


@pytest.mark.parametrize(
    ("kind", "backend"), [("H100 PCIe", "hopper"), ("B200", "blackwell"), ("L4", "ampere")]
)
def test_the_command_takes_the_backend_of_the_device(kind, backend, monkeypatch):
    device = types.SimpleNamespace(platform="gpu", device_kind=f"NVIDIA {kind}")
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert machine.backend() == backend


def test_a_hang_or_a_crash_stops_only_its_case():
    worker = Worker()
    assert worker.call(functools.partial(time.sleep, 60), 0.1) == "FAILED: timed out"
    assert worker.call(functools.partial(os._exit, 1), 60) == "FAILED: its process died"
    assert worker.call(functools.partial(int, "7"), 60) == 7
    worker.stop()


def test_a_worker_takes_its_children_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    worker = Worker()
    worker.call(functools.partial(os.system, f"sleep 20 > '{pipe}' &"), 60)
    with pipe.open() as reader:
        start = time.monotonic()
        worker.stop()
        reader.read()  # This returns when `sleep` has ended.
    assert time.monotonic() - start < 10


class InThisProcess:
    """Stands in for `Worker`, whose processes take seconds to import jax."""

    def call(self, function, seconds):
        return function()

    def stop(self):
        pass


def test_jobs_are_skipped_resumed_and_retried(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.jobs.Worker", InThisProcess)
    calls, path = [], tmp_path / "record.json"

    def job(name, program, result):
        return Job(name, lambda: Ready(lambda: calls.append(name) or result(), program))

    def run(seconds, **options):
        calls.clear()
        runner = Runner(Record.resume(path, MACHINE), time.monotonic() + seconds, 1, **options)
        runner.run_timed(jobs)
        return [result["status"] for result in Record.read(path).results.values()], calls

    ok = functools.partial(outcome, None)
    jobs = [job("raises", None, lambda: 1 / 0), job("first", "p", ok), job("again", "p", ok)]
    assert run(0) == (["skipped"] * 3, [])
    assert run(60, only="first") == (["skipped", "ok", "skipped"], ["first"])
    assert run(60) == (["failed", "ok", "ok"], ["raises"])
    assert Record.read(path).results["again"]["same_as"] == "first"
    assert "ZeroDivisionError" in Record.read(path).results["raises"]["traceback"]
    assert run(60)[1] == []
    assert run(60, retry=True)[1] == ["raises"]


def test_a_record_is_whole_and_of_one_machine(tmp_path):
    record = Record.resume(tmp_path / "record.json", MACHINE)
    with pytest.raises(ValueError, match="JSON"):
        record.add("job", {"seconds": math.nan})
    assert json.loads(record.path.read_text()) == {"machine": MACHINE, "results": {}}
    with pytest.raises(ValueError, match=r"device='H100'.*'H200'; name a new file"):
        Record.resume(record.path, MACHINE | {"device": "H200"})
    record.path.write_text("[]")
    with pytest.raises(ValueError, match="is not a record"):
        Record.resume(record.path, MACHINE)


def test_the_loads_are_what_they_are_called():
    case = Case("granite", "forward", 512, None)
    router = inputs.weights(case)["router"].astype(np.float32)

    def experts(load, dtype=np.float32):
        logits = (inputs.tokens(case, load).astype(np.float32) @ router.T).astype(dtype)
        return np.sort(np.argsort(logits.astype(np.float32))[:, -8:])

    even, skewed, empty = (np.bincount(experts(load).ravel()) for load in inputs.LOADS[:3])
    assert even.max() < 1.5 * even.mean() < 3 * even.min()
    assert skewed.max() > 3 * even.mean()
    assert np.count_nonzero(empty) == 24
    np.testing.assert_array_equal(experts("even"), experts("even", jax.numpy.bfloat16))
    assert 0 < np.isnan(inputs.tokens(case, "NaN tokens")).any(axis=1).mean() < 0.2


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [
        ([[1, np.nan]], None),
        ([[1.5, np.nan]], "even, output: the error is 5.0e-01, and the bound 1e-02"),
        ([[1, 0]], "even, output: the error is nan, and the bound 1e-02"),
        ([[1, np.nan], [1.0001, np.nan]], "even: the same call gives different results"),
    ],
)
def test_a_wrong_or_unrepeatable_result_fails(outputs, reason, monkeypatch):
    monkeypatch.setattr(Workload, "arguments", lambda *_: None)
    program = itertools.cycle([{"output": np.float32(each)}] for each in outputs)
    result = Workload(Case.parse("tiny-forward-1-bf16"), dry_run=False).check(
        lambda _: next(program),
        lambda _: [{"output": np.float32([1, np.nan])}],
        ["even"],
        Tolerance(1e-2, 1),
    )
    assert result.get("reason") == reason


def test_the_self_check_and_the_doctor_report_failures(monkeypatch):
    result = checks.self_check(Case.parse("tiny-train-4-bf16"), dry_run=False)
    assert "it needs a Hopper GPU" in result["reason"]
    monkeypatch.setattr("jmoe.cli.doctor", lambda: print("xla ok\nhopper FAILED: why") or 1)
    assert checks.doctor()["reason"] == "hopper FAILED: why"


def test_kernel_times_count_only_a_gpus_streams():
    profile = jax.profiler.ProfileData.from_text_proto("""planes {
      name: "/device:GPU:0"
      lines {
        name: "Stream #7(Compute)"
        events { metadata_id: 1 duration_ps: 3000000 }
        events { metadata_id: 2 duration_ps: 1000000 }
        events { metadata_id: 1 duration_ps: 5000000 }
      }
      lines { name: "XLA Ops" events { metadata_id: 2 duration_ps: 1000000 } }
      event_metadata { key: 1 value { id: 1 name: "jmoe_fp8_gemm_m128_mosaic_gpu_kernel" } }
      event_metadata { key: 2 value { id: 2 name: "loop_fusion" } }
    }""")
    expected = {"jmoe_fp8_gemm_m128": 4e-6, "loop_fusion": 5e-7}
    assert times_in(profile, "HloModule jit_layers", 2) == pytest.approx(expected)


def test_only_the_wheels_of_missing_packages_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for package in ("numpy", "a_peer"):
        with zipfile.ZipFile(tmp_path / f"{package}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}.py", "")
    machine.unpack_wheels(tmp_path, tmp_path / "site")
    assert os.listdir(tmp_path / "site") == ["a_peer.py"]
    assert importlib.util.find_spec("a_peer")
