"""`Survivors`, which repeats a step on the remaining processes when one process dies.

When a process dies, a collective fails on some of the others and hangs on the rest. So each attempt
at a step runs in a thread that can be abandoned, while the caller's thread watches it. The watching
threads of all processes hold *meetings*: each publishes its attempt's status and calls JAX's
`live_devices`, which waits for all live processes and tells each the same set of dead ones.
"""

import atexit
import functools
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
from jax._src import distributed
from jax.experimental import multihost_utils

Result = TypeVar("Result")

_logger = logging.getLogger(__name__)
# Seconds between meetings during a long step. A step that ends is noticed at once.
_MEETING_INTERVAL = 1.0
# The statuses of an attempt. One that has succeeded publishes none.
_RUNNING, _LATE, _RAISED = "running", "late", "raised "
# Every process goes to the same meetings in the same order, so all number them alike.
_meetings = itertools.count()
# Set once `run` has raised with a step still running somewhere, whose collectives are then open.
_out_of_step = threading.Event()


class Survivors:
    """Runs each step on the devices of the live processes, and repeats it if one of them dies.

    Turn on `jax_enable_recoverability`, and then call `jax.distributed.initialize`, whose
    `heartbeat_timeout_seconds` is how long a death goes unnoticed. From then on, every process must
    make the same calls to this object in the same order, from one thread. Process 0 is the
    coordinator and must stay alive. A process that has died cannot rejoin.

    Args:
      timeout: The seconds that a step may take, compilation included, while no process has died.

    Raises:
      RuntimeError: If this process has not joined a job with recoverability turned on.
      ValueError: If `timeout` is not a positive number.

    Example:
      A step builds its own mesh from the devices that it is given.

      >>> def step(devices, tokens):
      ...     mesh = jax.sharding.Mesh(devices, ("expert",))
      ...     sharding = jax.NamedSharding(mesh, jax.P("expert"))
      ...     return jax.make_array_from_process_local_data(sharding, tokens).sum()
      >>> int(step(jax.devices(), np.ones(8)))
      8

      Each process of a job then runs it like this.

      >>> survivors = jmoe.parallel.Survivors(timeout=60)  # doctest: +SKIP
      >>> total = survivors.run(step, np.ones(8))  # doctest: +SKIP
      >>> survivors.exit()  # doctest: +SKIP
    """

    def __init__(self, *, timeout: float = 600.0) -> None:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout={timeout!r} must be a number of seconds above zero")
        is_recoverable = jax.config.jax_enable_recoverability  # type: ignore[attr-defined]
        if not (is_recoverable and jax.distributed.is_initialized()):
            raise RuntimeError(
                "Survivors needs a recoverable job; call jax.config.update("
                "'jax_enable_recoverability', True) and then jax.distributed.initialize"
            )
        self._timeout: float = timeout
        self._devices: tuple[jax.Device, ...] = tuple(jax.devices())
        # The coordinator's key-value store has no public name. Unlike a collective, it still works
        # when a peer is dead.
        self._store: Any = distributed.global_state.client
        self._last_key: str | None = None

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        """The devices of the processes that were alive at the end of the last step."""
        return self._devices

    def run(self, step: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls `step(devices, *args, **kwargs)`, and waits for it on every live process.

        If a process dies, all the others drop their attempt and call `step` again with fewer
        `devices`. The step runs in a new thread, outside contexts such as `jax.set_mesh`.

        Args:
          step: A function whose first argument is the tuple of live devices. It must build its own
            mesh and arrays from them, and must neither change nor donate its arguments.
          *args: Further arguments of `step`.
          **kwargs: Keyword arguments of `step`.

        Returns:
          What `step` returned on this process, with its arrays computed.

        Raises:
          TimeoutError: On every process, if none has died and the step outlasts the timeout.
          Exception: Whatever the step raised on this process, if no process has died.
          RuntimeError: If the step raised on another process, or if an earlier call raised while
            its step was still running somewhere.
        """
        if _out_of_step.is_set():
            raise RuntimeError(
                "an earlier step was left running, and a new one could pair up with its "
                "collectives; call survivors.exit(1), and start the job again"
            )
        while True:
            attempt = _Attempt(functools.partial(step, self._devices, *args, **kwargs))
            attempt.start()
            if self._watch(attempt):
                return attempt.result

    def exit(self, status: int = 0) -> NoReturn:
        """Leaves the job and ends this process. Every process calls it after its last step.

        Process 0 waits until the others have left. If a dropped attempt still hangs, the process
        ends without running its `atexit` handlers, so close your files first.

        Args:
          status: The exit status of the process.

        Raises:
          SystemExit: Always.
        """
        if jax.process_index() == 0:
            # The others abort if the coordinator exits first. A process that leaves counts as dead.
            while any(device.process_index for device in self._devices):
                self._devices = _live(self._devices)
        jax.distributed.shutdown()
        if any(isinstance(thread, _Attempt) for thread in threading.enumerate()):
            # A hung attempt wakes when a peer exits, and aborts a Python that is shutting down.
            atexit.register(_exit_now, status)
        sys.exit(status)

    def _watch(self, attempt: "_Attempt") -> bool:
        """Returns True once the attempt has finished everywhere, or False if a process died."""
        deadline = time.monotonic() + self._timeout
        while True:
            attempt.join(min(_MEETING_INTERVAL, self._timeout))
            if attempt.is_alive():
                status = _LATE if time.monotonic() > deadline else _RUNNING
            else:
                status = "" if attempt.error is None else f"{_RAISED}{attempt.error!r:.500}"
            if (statuses := self._meet(status)) is None:
                return False
            if not statuses:
                return True
            self._raise_failures(attempt, statuses)

    def _meet(self, status: str) -> dict[int, str] | None:
        """Publishes this process's `status`, and waits for the other live processes to do so.

        Returns the status of each process that has not succeeded, or `None` if a process has died.
        """
        folder = f"jmoe/survivors/{next(_meetings)}/"
        key = f"{folder}{jax.process_index()}" if status else None
        if key:
            self._store.key_value_set(key, status)
        before, self._devices = self._devices, _live(self._devices)
        if self._last_key:  # Whoever came to this meeting has read the last one's statuses.
            self._store.key_value_delete(self._last_key)
        self._last_key = key

        if dead := {device.process_index for device in set(before) - set(self._devices)}:
            _logger.warning(
                "lost process %s; repeating the step on %d devices",
                ", ".join(map(str, sorted(dead))),
                len(self._devices),
            )
            return None
        return {int(k.rsplit("/")[-1]): v for k, v in self._store.key_value_dir_get(folder)}

    def _raise_failures(self, attempt: "_Attempt", statuses: dict[int, str]) -> None:
        """Raises if the attempt has raised or timed out on any process."""
        raised = [item for item in sorted(statuses.items()) if item[1].startswith(_RAISED)]
        is_late = _LATE in statuses.values()
        if (raised or is_late) and len(raised) < len(statuses):
            _out_of_step.set()
        if raised:
            raise attempt.error or RuntimeError("the step of process {} {}".format(*raised[0]))
        if is_late:
            raise TimeoutError(
                f"no process has died, but the step is still running on {sorted(statuses)} after "
                f"{self._timeout} s; pass a longer timeout, or check that all processes run the "
                "same collectives"
            )


class _Attempt(threading.Thread):
    """Runs one call in a daemon thread, since nothing can interrupt a collective that hangs."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(name="jmoe step", daemon=True)
        self.call = call
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = jax.block_until_ready(self.call())
        except BaseException as error:
            self.error = error


def _exit_now(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _live(devices: tuple[jax.Device, ...]) -> tuple[jax.Device, ...]:
    """Returns the live `devices`, once each of their processes has called this too or died."""
    failed = set()
    try:
        with multihost_utils.live_devices(list(devices)) as live:
            pass
    except multihost_utils.ProcessFailureError as error:
        failed = error.failed_devices
    remaining = set(live) - failed
    return tuple(device for device in devices if device in remaining)
