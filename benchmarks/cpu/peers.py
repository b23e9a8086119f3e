"""The contenders of `layer.py` that run in processes of their own: transformers and ggml.

A peer's arguments are `FOLDER HIDDEN WIDTH EXPERTS K COPIES TYPE`, and any of its own. Arrays
travel in the folder as files of bare float32. `router` is `[E, H]`. `gate`, `up` and `down` hold a
few matrices `[out, in]`, which the peer repeats up to E, in each of its copies of the layer.

A request is the line `TOKENS SAVE`, and any words of the peer's own. The peer calls the next copy
on each batch of so many tokens in `x`, writes the results to `y` if SAVE is 1, and answers with the
seconds for a call.
"""

import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cpu.programs import Program, build, num_cores
from benchmarks.cpu.workload import Workload

# ggml's type beside each of jmoe's. It has no FP8.
GGML_TYPES = {"bfloat16": "bf16", "fp8": "q8_0", "mxfp4": "mxfp4", "int4": "q4_0"}
TRANSFORMERS_PATHS = ("eager", "grouped_mm")


@dataclasses.dataclass
class Peer:
    """A contender that asks a program."""

    program: Program
    folder: Path
    words: tuple[str, ...] = ()

    def warm_up(self, batches: np.ndarray, patience: float | None) -> tuple[float, np.ndarray]:
        batches.astype(np.float32).tofile(self.folder / "x")
        self._tokens = batches.shape[1]
        seconds = self.program.ask(self._tokens, 1, *self.words, patience=patience)
        return seconds, np.fromfile(self.folder / "y", np.float32).reshape(batches.shape)

    def run(self) -> float:
        return self.program.ask(self._tokens, 0, *self.words)


class Peers(contextlib.ExitStack):
    """Starts peers on a workload, and ends them on leaving its context."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        config = workload.config
        sizes = config.hidden_size, config.intermediate_size, config.num_experts, config.routing.k
        self._arguments = self._folder, *sizes
        for name, array in {"router": workload.router, **workload.matrices}.items():
            np.asarray(array, np.float32).tofile(self._folder / name)
        self.versions: list[str] = []

    def transformers(self, python: str, dtype: str, copies: int, train: bool) -> dict[str, Peer]:
        """Its paths, by name."""
        command = python, "-m", "benchmarks.cpu.torch_peer", *self._arguments, copies, dtype
        program = self._start(*command, advice="--peer-python must have torch and transformers")
        # In training, eager makes a gradient of all experts for each expert, and takes minutes.
        paths = ("grouped_mm",) if train else TRANSFORMERS_PATHS
        mode = "training" if train else "forward"
        return {path: Peer(program, self._folder, (path, mode)) for path in paths}

    def ggml(self, prefix: Path, storage: str, copies: int) -> Peer:
        """The ggml that is installed under `prefix`, with its counterpart of jmoe's storage."""
        command = _ggml_program(prefix), *self._arguments, copies, GGML_TYPES[storage], num_cores()
        return Peer(self._start(*command), self._folder)

    def _start(self, *command: object, **options: str) -> Program:
        program = Program(*command, **options)
        self.callback(program.close)
        self.versions.append(program.start())
        return program


@functools.cache
def _ggml_program(prefix: Path) -> Path:
    include, lib = prefix.resolve() / "include", prefix.resolve() / "lib"
    libraries = f"-L{lib}", f"-Wl,-rpath,{lib}", "-lggml-cpu", "-lggml-base"
    return build("ggml_peer", "-isystem", str(include), *libraries)
