"""Checks, times and tunes jmoe on an NVIDIA GPU, and keeps every result in one JSON record.

Run it in a clone. It needs no installation and no network. It stops in time, and the same command
then resumes from the record. It exits with 1 if a check or a time of jmoe's own has failed.
"""

import argparse
import functools
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.worker import Worker
from benchmarks.gpu import benchmark, checks, machine, tables, tuner
from benchmarks.gpu.case import CASES_HELP, Case, parse_cases
from benchmarks.gpu.jobs import Runner
from benchmarks.gpu.record import Record

_ON_DEVICE = {"check": checks.run, "benchmark": benchmark.run, "tune": tuner.run}
_STAGES = [*_ON_DEVICE, "record"]
_DRY_RUN_CASES = ["tiny-decode-4-bf16", "tiny-train-16-fp8_block"]
_SPARE_SECONDS = 20  # For starting Python, ending the jobs' processes, and the tables.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "stages",
        nargs="*",
        help=f"any of {', '.join(_STAGES)}; default: all. The last needs no GPU",
    )
    add("--record", type=Path, help="the JSON file; default: build/gpu/record.json")
    add("--cases", nargs="+", help=CASES_HELP)
    add("--minutes", type=float, default=9, help="the time by which it has ended; default: 9")
    add("--only", default="", metavar="TEXT", help="runs only the jobs whose name holds this")
    add("--retry", action="store_true", help="runs the jobs that have failed again")
    add("--dry-run", action="store_true", help="tiny layers, in the interpreter on a CPU")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes - _SPARE_SECONDS
    stages = args.stages or _STAGES
    if unknown := [stage for stage in stages if stage not in _STAGES]:
        parser.error(f"{unknown[0]!r} is not a stage; choose from {', '.join(_STAGES)}")
    if not 60 * args.minutes > _SPARE_SECONDS:
        parser.error(f"--minutes {args.minutes} leaves no time for a job; pass 1 or more")
    try:
        cases = parse_cases(args.cases or (_DRY_RUN_CASES if args.dry_run else ["qwen3"]))
        if args.record is None:
            folder = Path(tempfile.mkdtemp()) if args.dry_run else machine.ROOT / "build/gpu"
            args.record = folder / "record.json"
        if on_device := [stage for stage in _ON_DEVICE if stage in stages]:
            _measure(on_device, cases, args, deadline)
        record = Record.read(args.record)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    if "record" in stages:
        tables.print_tables(record)
        _enter_winners(record)
    print(f"The record is {record.path}.")
    is_ours = (name for name in record.results if name.startswith("check") or "/jmoe" in name)
    return int(any(record.status(name) == "failed" for name in is_ours))


def _measure(stages: list[str], cases: list[Case], args: argparse.Namespace, end: float) -> None:
    """Runs stages on the device. This process never starts jax, so no fault can reach it."""
    with tempfile.TemporaryDirectory() as scratch:
        machine.set_up(Path(scratch), args.dry_run)
        worker = Worker()
        seconds = min(120, end - time.monotonic())
        description = worker.call(functools.partial(machine.describe, args.dry_run), seconds)
        worker.stop()
        if isinstance(description, str):
            raise OSError(f"cannot use the device: {description.removeprefix('FAILED: ')}")
        record = Record.resume(args.record, description)
        width = 1 if args.dry_run else min(len(os.sched_getaffinity(0)), 16)
        runner = Runner(record, end, width, args.only, args.retry, keep_processes=args.dry_run)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            for stage in stages:
                _ON_DEVICE[stage](runner, cases, args.dry_run)
        finally:
            runner.close()


def _enter_winners(record: Record) -> None:
    if record.machine["source"] != machine.source_digest():
        print("The layer's code has changed since this record, so no tuned choice is entered.")
        return
    path = machine.ROOT / "pallas_kernels/tuned.json"
    if record.machine["dry_run"]:
        path = record.path.with_suffix(".tuned.json")
    if count := tuner.enter_winners(record, path):
        print(f"The choices of {count} kernels are in {path}.")


if __name__ == "__main__":
    sys.exit(main())
