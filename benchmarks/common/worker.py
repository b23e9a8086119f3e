"""A second process, which is replaced if a function hangs, crashes or spoils the device."""

import contextlib
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Worker:
    """Runs functions in a process of its own."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """The function's result, or the text of its failure."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
            self._process.start()
            far_end.close()
        try:
            self._pipe.send(function)
            answered = self._pipe.poll(seconds)
            result, is_sound = self._pipe.recv() if answered else ("FAILED: timed out", False)
        except (EOFError, ConnectionError):
            result, is_sound = "FAILED: its process died", False
        if not is_sound:
            self.stop()
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection) -> None:
    while True:
        function = pipe.recv()
        try:
            pipe.send((function(), True))
        except Exception as cause:  # Compilers and drivers raise every type.
            summary = " ".join(str(cause).split())[:160]
            pipe.send((f"FAILED: {type(cause).__name__}: {summary}", _device_works()))


def _device_works() -> bool:
    """Whether the device still runs programs. A kernel's fault ends that for the whole process."""
    import jax.numpy as jnp

    with contextlib.suppress(Exception):
        return bool(jnp.ones(()) + 1 == 2)
    return False
