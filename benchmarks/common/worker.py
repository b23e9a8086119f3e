"""Runs functions in a second process, so that a faulty kernel cannot end a whole benchmark."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

Result = TypeVar("Result")


class Worker:
    """A process that is replaced when a function hangs, crashes or leaves the device unusable."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def call(self, function: Callable[[], Result], seconds: float) -> Result | str:
        """Returns the result of `function`, or a text that starts with "FAILED" and says why.

        The function and its result must be picklable. The call times out after `seconds`.
        """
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
        """Kills the process and those that it started. The next call starts a new one."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):  # It may not have made its group yet.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    """Answers each function with its result, and with whether this process can be used again."""
    os.setpgid(0, 0)
    while True:
        function = pipe.recv()
        try:
            pipe.send((function(), True))
        except Exception as cause:  # Compilers and drivers raise every type.
            summary = " ".join(str(cause).split())[:160]
            pipe.send((f"FAILED: {type(cause).__name__}: {summary}", _device_works()))


def _device_works() -> bool:
    """Returns whether the device still runs programs, which it may not after a kernel's fault."""
    import jax.numpy as jnp

    with contextlib.suppress(Exception):
        return bool(jnp.ones(()) + 1 == 2)
    return False
