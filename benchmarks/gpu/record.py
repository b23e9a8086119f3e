"""The record of a run: one JSON file with the machine's description and each job's result."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import Result


@dataclasses.dataclass
class Record:
    """A record and its file.

    Attributes:
      path: The file.
      machine: What `machine.describe` gave when the record was begun.
      results: Each job's result by its name, which is like `benchmark/qwen3-train-8192-bf16/jmoe`.
    """

    path: Path
    machine: dict[str, Any]
    results: dict[str, Result]

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Opens a record, or raises `ValueError`."""
        try:
            stored = json.loads(path.read_bytes())
            return cls(path, dict(stored["machine"]), dict(stored["results"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a record ({type(error).__name__}: {error}); name another file "
                "with --record"
            ) from error

    @classmethod
    def resume(cls, path: Path, machine: dict[str, Any]) -> "Record":
        """Opens the record of an earlier run on such a machine, or begins one if there is none."""
        if not path.exists():
            write_json(path, {"machine": machine, "results": {}})
        record = cls.read(path)
        for key in ("dry_run", "device", "source"):
            if record.machine.get(key) != machine[key]:
                raise ValueError(
                    f"{path} was begun with {key}={record.machine.get(key)!r}, and this run has "
                    f"{machine[key]!r}; name a new file with --record"
                )
        return record

    def add(self, name: str, result: Result) -> None:
        """Enters a result, and writes the file."""
        self.results[name] = result
        write_json(self.path, {"machine": self.machine, "results": self.results})

    def status(self, name: str) -> str:
        """Returns a job's status. A job that is not in the record counts as skipped."""
        return self.results.get(name, {}).get("status", "skipped")


def write_json(path: Path, value: object) -> None:
    """Replaces a file in one step, so that it is never half written."""
    text = json.dumps(value, indent=1, allow_nan=False) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
