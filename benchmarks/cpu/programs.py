"""Compiling the benchmarks' C++ programs, and talking to a program in a process of its own."""

import os
import select
import shlex
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
FLAGS = ("-std=c++20", "-O2", "-march=native", "-pthread", "-Wall", "-Wextra")


def num_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def build(name: str, *flags: str) -> Path:
    """Compiles `name`.cc into build/. It does so each time, as the machine may have changed."""
    program = ROOT / "build" / "benchmarks" / name
    program.parent.mkdir(parents=True, exist_ok=True)
    draft = program.with_suffix(f".{os.getpid()}")  # Another run may be using the program.
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    try:
        subprocess.run([*compiler, *FLAGS, FOLDER / f"{name}.cc", *flags, "-o", draft], check=True)
    except (OSError, subprocess.CalledProcessError) as cause:
        sys.exit(f"cannot compile {name}.cc: {cause}")
    return draft.replace(program)


class Program:
    """A process that prints a line when it is ready, and then answers each line with a number."""

    def __init__(self, *command: object, advice: str = "its own message is above") -> None:
        self._command, self._advice = [str(word) for word in command], advice
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> str:
        """Returns its first line, which says what it is."""
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT
        )
        return self._line()

    def ask(self, *words: object, patience: float | None = None) -> float:
        """Past `patience` seconds it raises `TimeoutError`, and the next call starts afresh."""
        if self._process is None:
            self.start()
        print(*words, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], patience)[0]:
            self.close()
            raise TimeoutError(patience)
        return float(self._line())

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    def _line(self) -> str:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{Path(self._command[0]).name} stopped; {self._advice}")
        return line.strip()
