"""Runs jobs, each in a process with a time limit, and enters their results in the record.

A job that is timed has two parts. The jobs of a wave compile side by side, and when all have done
so they are timed one at a time. So a job must hold little GPU memory until its second part.
"""

import dataclasses
import functools
import queue
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from benchmarks.common.worker import Worker
from benchmarks.gpu.record import Record
from benchmarks.gpu.results import Result, outcome

_COMPILE_SECONDS, _TIMING_SECONDS = 240, 90  # The limits of a job's two parts.
_USUAL_TIMING_SECONDS = 5  # Compiling must leave this much for each job of its wave.
_OUT_OF_TIME: Result = {"status": "skipped", "reason": "out of time"}


class Ready(NamedTuple):
    """What a job that is timed returns once it has compiled.

    Attributes:
      measure: The second part, which has the GPU to itself.
      program: A digest of what will run. Of the jobs with one digest, only the first is timed.
    """

    measure: Callable[[], Result]
    program: str | None = None


class Job(NamedTuple):
    """A name in the record, and the picklable function that gives its result."""

    name: str
    function: Callable[[], Result | Ready]


@dataclasses.dataclass
class Runner:
    """Runs the jobs that the record lacks. Call `close` to end its processes.

    Attributes:
      record: Takes each result as soon as it is known.
      deadline: The `time.monotonic` by which all jobs have ended. The rest are skipped.
      width: The number of processes that run side by side.
      only: A job runs only if its name holds this text.
      retry: Whether jobs that have failed run again.
      keep_processes: Whether a process serves the next job too. It keeps its GPU memory then.
    """

    record: Record
    deadline: float
    width: int
    only: str = ""
    retry: bool = False
    keep_processes: bool = False

    def __post_init__(self) -> None:
        self._workers = [Worker() for _ in range(self.width)]

    def close(self) -> None:
        self.deadline = 0  # So that no thread starts another job.
        for worker in self._workers:
            worker.stop()

    def run_untimed(self, jobs: Iterable[Job]) -> None:
        """Runs jobs that return a `Result`. Each starts as soon as a process is free."""
        free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            free.put(worker)

        def run(job: Job) -> Result:
            worker = free.get()
            result = self._call(worker, functools.partial(_begin, job.function), _COMPILE_SECONDS)
            self._release(worker)
            free.put(worker)
            return result

        pool = ThreadPoolExecutor(self.width)
        names = {pool.submit(run, job): job.name for job in self._missing(jobs)}
        pool.shutdown(wait=False)  # An interrupt must reach `close` without waiting for the jobs.
        for future in as_completed(names):
            self._enter(names[future], future.result())

    def run_timed(self, jobs: Iterable[Job]) -> None:
        """Runs jobs that return `Ready`, in waves."""
        jobs = list(jobs)
        missing = self._missing(jobs)
        done = (job.name for job in jobs if job not in missing)
        programs = {self.record.results.get(name, {}).get("program"): name for name in done}
        for start in range(0, len(missing), self.width):
            self._run_wave(missing[start : start + self.width], programs)

    def _run_wave(self, jobs: list[Job], programs: dict[str | None, str]) -> None:
        def begin(job: Job, worker: Worker) -> Result:
            function = functools.partial(_begin, job.function)
            return self._call(worker, function, _COMPILE_SECONDS, _USUAL_TIMING_SECONDS * len(jobs))

        pool = ThreadPoolExecutor(len(jobs))
        begun = pool.map(begin, jobs, self._workers)
        pool.shutdown(wait=False)
        for job, worker, result in zip(jobs, self._workers, list(begun), strict=False):
            if result["status"] == "ready":
                program = result["program"]
                if program and (first := programs.setdefault(program, job.name)) != job.name:
                    result = outcome(None, same_as=first)
                else:
                    result = self._call(worker, _finish, _TIMING_SECONDS) | {"program": program}
            self._release(worker)
            self._enter(job.name, result)

    def _missing(self, jobs: Iterable[Job]) -> list[Job]:
        wanted = ("skipped", "failed") if self.retry else ("skipped",)
        return [j for j in jobs if self.only in j.name and self.record.status(j.name) in wanted]

    def _call(
        self, worker: Worker, function: Callable[[], Result], limit: float, reserve: float = 0
    ) -> Result:
        """Calls `function` for at most `limit` seconds, and stops `reserve` before the end."""
        end = self.deadline - reserve
        if (left := end - time.monotonic()) <= 0:
            return _OUT_OF_TIME
        result = worker.call(function, min(limit, left))
        if not isinstance(result, str):
            return result
        return _OUT_OF_TIME if time.monotonic() >= end else outcome(result.removeprefix("FAILED: "))

    def _release(self, worker: Worker) -> None:
        if not self.keep_processes:
            worker.stop()

    def _enter(self, name: str, result: Result) -> None:
        self.record.add(name, result)
        if result is not _OUT_OF_TIME:
            figure = f"{1e3 * result['seconds']:.3f} ms" if "seconds" in result else ""
            print(f"{name}: {result['status']} {result.get('reason', figure)[:200]}", flush=True)


# In a worker's process, the second part of its job.
_waiting: list[Callable[[], Result]] = []


def _begin(function: Callable[[], Result | Ready]) -> Result:
    try:
        result = function()
    except Exception as error:  # Compilers, drivers and peers raise every type.
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return outcome(summary, traceback=traceback.format_exc()[-4000:])
    if not isinstance(result, Ready):
        return result
    _waiting[:] = [result.measure]
    return {"status": "ready", "program": result.program}


def _finish() -> Result:
    return _begin(_waiting.pop())
