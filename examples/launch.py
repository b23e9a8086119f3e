"""Runs a script as several processes on this machine, as if each were a host.

    python examples/launch.py --processes 2 examples/train_hosts.py --steps 50

Each copy gets --coordinator, --processes and --process-id. On real hosts, start the script on each
with those three options yourself, and leave this launcher out.
"""

import argparse
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

LOOPBACK = "127.0.0.1"


def add_host_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `join` reads."""
    parser.add_argument("--coordinator", required=True, help="ADDRESS:PORT of process 0")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process-id", type=int, required=True)
    parser.add_argument("--address", help="this host's, if its name points elsewhere")


def join(options: argparse.Namespace, **keywords: Any) -> None:
    """Connects this process to the others. Call it before any other use of JAX's devices.

    `keywords` are passed on to `jax.distributed.initialize`.
    """
    import jax  # Imported here, since the launcher itself does not need JAX.
    from jaxlib import _jax

    if address := options.address or (options.coordinator.startswith(f"{LOOPBACK}:") and LOOPBACK):
        # Gloo, which joins CPU devices, listens wherever the host's name points, and JAX has no
        # option for that.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname=address
        )
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process_id,
        coordinator_bind_address=options.coordinator,  # The default is every interface.
        cluster_detection_method="deactivate",  # The default may ask a cloud's metadata server.
        **keywords,
    )


def launch(
    command: Sequence[str],
    *,
    processes: int,
    devices: int = 1,
    keep_going: bool = False,
    timeout: float = float("inf"),
) -> list[int]:
    """Runs copies of a script, and returns their exit statuses. No copy outlives the call.

    Args:
      command: A Python script and its arguments.
      processes: How many copies to run.
      devices: The number of simulated CPU devices in each process.
      keep_going: Whether the others may run on after one fails.
      timeout: The seconds after which all processes are ended and TimeoutError is raised.
    """
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        shared = [f"--coordinator={LOOPBACK}:{probe.getsockname()[1]}", f"--processes={processes}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    if any(name.lower().endswith("_proxy") for name in environment):
        environment["no_grpc_proxy"] = LOOPBACK
    children: list[subprocess.Popen[bytes]] = []
    deadline = time.monotonic() + timeout
    try:
        for index in range(processes):
            arguments = [sys.executable, *command, *shared, f"--process-id={index}"]
            children.append(subprocess.Popen(arguments, env=environment))
        while None in (statuses := [child.poll() for child in children]):
            if any(statuses) and not keep_going:
                break  # The others would wait for the failed one in their next collective.
            if time.monotonic() > deadline:
                raise TimeoutError(f"{command[0]} is still running after {timeout} s")
            time.sleep(0.1)
    finally:
        for child in children:
            child.kill()
            child.wait()
    return [child.returncode for child in children]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices for each process")
    parser.add_argument("--keep-going", action="store_true", help="let the others outlive one")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its arguments")
    options = parser.parse_args()
    if not options.command or min(options.processes, options.devices) < 1:
        parser.error("give a script, at least one process and at least one device")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the children are ended too.
    statuses = launch(**vars(options))
    if any(statuses):
        print(f"exit status of each process: {statuses}", file=sys.stderr)
    allowed = {0, -signal.SIGKILL} if options.keep_going else {0}
    sys.exit(statuses[0] != 0 or not allowed.issuperset(statuses))


if __name__ == "__main__":
    main()
