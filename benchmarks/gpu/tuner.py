"""The stage `tune`: finds the fastest `Choices` for each expert GEMM, and enters them in the table.

Each case takes two rounds. The first tries one change at a time, on all kernels at once. The second
combines each kernel's gains, and times a few such finalists again beside the defaults. A finalist
is judged by the whole layer's time, since a choice such as `gather` also changes other launches.
Every trial is checked as the benchmark's are, and one that is wrong or not repeatable cannot win.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Job, Runner
from benchmarks.gpu.programs import time_jmoe
from benchmarks.gpu.record import Record, write_json
from benchmarks.gpu.results import Result, outcome
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices

Table = dict[str, dict[str, Any]]  # For each kernel, the fields that differ from `Choices()`.

CHANGES: list[tuple[str, Any]] = [
    *(("tile_n", n) for n in (64, 128, 256)),
    *(("max_stages", n) for n in (3, 4)),
    *(("raster_m", n) for n in (1, 4, 16)),
    *((switch, True) for switch in ("gather", "multicast", "ping_pong")),
]
_LEAST_GAIN = 0.02  # A smaller share of a time is taken to be noise.


def run(runner: Runner, cases: Sequence[Case], dry_run: bool) -> None:
    """Tunes the largest case first. A kernel that two cases share keeps the first one's choices."""
    changes = [("max_stages", 2)] if dry_run else CHANGES
    settled: Table = {}
    for case in sorted(cases, key=lambda case: -case.flops):
        trials = functools.partial(_run_trials, runner, case, dry_run)
        tables = {f"{field}={value}": {EVERY_KERNEL: {field: value}} for field, value in changes}
        first = trials({"default": {}} | tables)
        if first is None or first["default"]["status"] != "ok":
            continue
        tried = dict(zip(changes, (first[name] for name in tables), strict=True))
        finalists = find_finalists(first["default"], tried, settled)
        if (second := trials(finalists)) is not None:
            verdict = find_winner(finalists, second)
            runner.record.add(f"tune/{case}/winner", verdict)
            settled |= verdict.get("table", {})


def _run_trials(
    runner: Runner, case: Case, dry_run: bool, tables: dict[str, Table]
) -> dict[str, Result] | None:
    """Returns each table's result, or `None` if one is still missing."""
    jobs = {}
    for name, table in tables.items():
        tuning = tuple((kernel, Choices(**fields)) for kernel, fields in table.items())
        # A retried trial can change the finalists, and a result holds only for its own table.
        digest = hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:6]
        function = functools.partial(time_jmoe, case, dry_run, tuning)
        jobs[name] = Job(f"tune/{case}/{name} {digest}", function)
    runner.run_timed(jobs.values())
    record = runner.record
    timed = {n: record.results.get(j.name, {}).get("same_as", j.name) for n, j in jobs.items()}
    if any(record.status(job) == "skipped" for job in timed.values()):
        return None
    return {name: record.results[job] for name, job in timed.items()}


def find_finalists(
    default: Result, tried: dict[tuple[str, Any], Result], settled: Table
) -> dict[str, Table]:
    """Returns the tables for the second round by name, with `"untuned"` first.

    Args:
      default: The result without a change.
      tried: The result of each change, which is a field of `Choices` with a value.
      settled: The kernels that an earlier case has tuned.
    """
    sound = {change: result for change, result in tried.items() if result["status"] == "ok"}

    def gains(kernel: str) -> dict[str, Any]:
        limit = (1 - _LEAST_GAIN) * default["kernels"].get(kernel, 0)
        times = {change: result["kernels"].get(kernel, limit) for change, result in sound.items()}
        faster = (change for change, seconds in times.items() if seconds < limit)
        return dict(sorted(faster, key=lambda change: -times[change]))  # The fastest value stays.

    options = {"untuned": lambda _: {}, "combined": gains}
    if ("gather", True) in sound:
        options["combined, with gather"] = lambda kernel: gains(kernel) | {"gather": True}
    if sound:  # Changes that gain alone may lose together.
        best = min(sound, key=lambda change: sound[change]["seconds"])
        options["best change"] = lambda _: dict([best])
    finalists: dict[str, Table] = {}
    for name, fields in options.items():
        table = {kernel: settled.get(kernel, fields(kernel)) for kernel in default["choices"]}
        if table not in finalists.values():
            finalists[name] = table
    return finalists


def find_winner(finalists: dict[str, Table], results: dict[str, Result]) -> Result:
    """Returns the fastest sound finalist's table, or the untuned one if that is about as fast."""
    if results["untuned"]["status"] != "ok":
        return outcome(f"the untuned layer failed: {results['untuned'].get('reason')}")
    times = {
        name: result["seconds"] for name, result in results.items() if result["status"] == "ok"
    }
    best = min(times, key=times.__getitem__)
    winner = best if times[best] < (1 - _LEAST_GAIN) * times["untuned"] else "untuned"
    return outcome(None, table=finalists[winner], seconds=times[winner], untuned=times["untuned"])


def enter_winners(record: Record, path: Path) -> int:
    """Writes a record's winners into the table at `path`, and returns how many kernels they cover.

    The entries of other devices and kernels stay. A kernel whose defaults won loses its entry.
    """
    winners: Table = {}
    for name, result in record.results.items():
        if name.startswith("tune/") and name.endswith("/winner"):
            winners = result.get("table", {}) | winners
    if winners:
        devices = json.loads(path.read_bytes()) if path.exists() else {}
        kernels = devices.get(record.machine["device"], {}) | winners
        devices[record.machine["device"]] = {k: v for k, v in sorted(kernels.items()) if v}
        write_json(path, devices)
    return len(winners)
