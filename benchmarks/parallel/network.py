"""A network of hosts on one Linux machine, with delay, packet loss, slow links and partitions.

Each host is a private network namespace, whose only interfaces are loopback and a TUN device. A
thread of this process is the switch between those devices, so the kernel needs no netem. No host
has a route out, and the machine's own network is left alone.
"""

import collections
import contextlib
import fcntl
import functools
import heapq
import itertools
import os
import random
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

MTU = 9000  # Jumbo frames, as in a data center. The switch pays for each packet, not each byte.
_SUBNET = "10.77.0"
_SUBNET_BYTES = bytes(map(int, _SUBNET.split(".")))

# From linux/if_tun.h, linux/if.h and linux/sockios.h.
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI, _IFF_UP = 0x400454CA, 0x1, 0x1000, 0x1
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _SIOCSIFMTU = 0x8914, 0x8916, 0x891C, 0x8922


class Network:
    """Hosts around one switch, which exist inside a `with` block.

    The end of the block kills every process that is still running on one of the hosts.

    Args:
      hosts: How many hosts there are. They are numbered from 0.
      delay: The seconds that a packet takes from one host to another.
      loss: The fraction of packets that are dropped at random.
      rate: The bits a second of each host's link in each direction, or None for no limit. Packets
        queue for a busy link, and none is dropped there.
      seed: Decides which packets are lost.
    """

    def __init__(
        self,
        hosts: int,
        *,
        delay: float = 0.0,
        loss: float = 0.0,
        rate: float | None = None,
        seed: int = 0,
    ) -> None:
        if not 1 <= hosts <= 254:
            raise ValueError(f"hosts={hosts} does not fit the subnet; pass 1 to 254")
        if not delay >= 0:
            raise ValueError(f"delay={delay} is not a time; pass seconds, 0 or more")
        if not 0 <= loss <= 1:
            raise ValueError(f"loss={loss} is not a fraction; pass 0 to 1")
        if rate is not None and not rate > 0:
            raise ValueError(f"rate={rate} carries nothing; pass bits a second, or None")
        self.hosts = hosts
        self._switch = _Switch(delay, loss, 8 / rate if rate else 0.0, seed)
        self._holders: list[int] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            started = [_start_host(self.address(host), stack) for host in range(self.hosts)]
            self._holders, devices = map(list, zip(*started, strict=True))
            stack.callback(self._holders.clear)
            stop, stopped = map(stack.enter_context, socket.socketpair())
            thread = stack.enter_context(ThreadPoolExecutor(1, "switch"))
            stack.callback(thread.submit(self._switch.run, devices, stopped.fileno()).result)
            stack.callback(stop.shutdown, socket.SHUT_WR)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, host: int) -> str:
        """Returns a host's IPv4 address."""
        return f"{_SUBNET}.{self._checked(host) + 1}"

    def enter(self, host: int) -> list[str]:
        """Returns the words that make the command after them run on a host, with the same pid."""
        if not self._holders:
            raise RuntimeError("the hosts exist only inside `with Network(...) as network:`")
        target = f"--target={self._holders[self._checked(host)]}"
        return ["nsenter", target, "--user", "--net", "--preserve-credentials", "--"]

    def cut(self, some: Collection[int], others: Collection[int]) -> None:
        """Drops every packet between two groups of hosts, also those on their way, until `heal`."""
        pairs = set(itertools.product(map(self._checked, some), map(self._checked, others)))
        self._switch.cuts = self._switch.cuts | pairs | {(b, a) for a, b in pairs}

    def heal(self) -> None:
        """Undoes every cut."""
        self._switch.cuts = frozenset()

    def bytes_sent(self, host: int) -> int:
        """Returns the bytes of all IP packets that a host has sent to others, lost ones too."""
        return self._switch.bytes_sent[self._checked(host)]

    def _checked(self, host: int) -> int:
        if host not in range(self.hosts):
            raise ValueError(f"there is no host {host!r}; pass 0 to {self.hosts - 1}")
        return host


@functools.cache
def unavailable_reason() -> str | None:
    """Returns why this machine cannot run a `Network`, or None if it can."""
    try:
        with Network(hosts=1) as network:
            entered = subprocess.run([*network.enter(0), "true"], capture_output=True, text=True)
    except OSError as error:
        return f"cannot make a network namespace with a TUN device: {error}"
    return f"cannot enter a network namespace: {entered.stderr}" if entered.returncode else None


class _Packet(NamedTuple):
    due: float
    number: int  # Keeps packets that are due together in order.
    source: int
    destination: int
    data: bytes
    has_queued: bool = False  # For the destination's link.


class _Switch:
    """Forwards IP packets. Each queues for its source's link, travels, and queues for the other."""

    def __init__(self, delay: float, loss: float, seconds_per_byte: float, seed: int) -> None:
        self.cuts: frozenset[tuple[int, int]] = frozenset()
        self.bytes_sent: collections.Counter[int] = collections.Counter()
        self._delay, self._loss, self._seconds_per_byte = delay, loss, seconds_per_byte
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._in_flight: list[_Packet] = []  # A heap.
        self._sending_until: dict[int, float] = collections.defaultdict(float)
        self._receiving_until: dict[int, float] = collections.defaultdict(float)

    def run(self, devices: list[int], stopped: int) -> None:
        """Serves the hosts' TUN descriptors until the descriptor `stopped` can be read."""
        while True:
            wait = max(0, self._in_flight[0].due - time.monotonic()) if self._in_flight else None
            # poll and epoll would round the wait up to a millisecond.
            readable = select.select([stopped, *devices], [], [], wait)[0]
            if stopped in readable:
                return
            for device in readable:
                self._accept(devices.index(device), os.read(device, MTU), len(devices))
            while self._in_flight and self._in_flight[0].due <= time.monotonic():
                self._deliver(heapq.heappop(self._in_flight), devices)

    def _accept(self, source: int, data: bytes, hosts: int) -> None:
        is_ipv4, destination = data[0] >> 4 == 4, data[19] - 1
        if not is_ipv4 or data[16:19] != _SUBNET_BYTES or destination not in range(hosts):
            return
        self.bytes_sent[source] += len(data)
        start = max(time.monotonic(), self._sending_until[source])
        self._sending_until[source] = start + len(data) * self._seconds_per_byte
        if (source, destination) not in self.cuts and self._random.random() >= self._loss:
            due = self._sending_until[source] + self._delay
            packet = _Packet(due, next(self._numbers), source, destination, data)
            heapq.heappush(self._in_flight, packet)

    def _deliver(self, packet: _Packet, devices: list[int]) -> None:
        if not packet.has_queued:
            # An idle link receives a packet while it is being sent, and so adds no time.
            duration = len(packet.data) * self._seconds_per_byte
            due = max(packet.due, self._receiving_until[packet.destination] + duration)
            self._receiving_until[packet.destination] = due
            heapq.heappush(self._in_flight, packet._replace(due=due, has_queued=True))
        elif (packet.source, packet.destination) not in self.cuts:
            os.write(devices[packet.destination], packet.data)


def _start_host(address: str, stack: contextlib.ExitStack) -> tuple[int, int]:
    """Returns the pid that holds a new namespace, and its TUN descriptor. `stack` ends both."""
    ours, theirs = map(stack.enter_context, socket.socketpair())
    script = [sys.executable, "-I", "-S", __file__, address]
    holder = subprocess.Popen(
        ["unshare", "--net", "--map-root-user", *script],
        stdin=theirs,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the parent, which then cleans up.
    )
    stack.enter_context(holder)
    stack.callback(holder.kill)
    theirs.close()
    ours.settimeout(60)
    devices = socket.recv_fds(ours, 1, 1)[1]
    if not devices:
        raise OSError(holder.communicate()[1].strip().rpartition("\n")[2])
    stack.callback(os.close, devices[0])
    os.set_inheritable(devices[0], False)
    # While it is open, no other namespace can get the inode by which its processes are found.
    namespace = os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY)
    stack.callback(os.close, namespace)
    stack.callback(_kill_processes, namespace)
    return holder.pid, devices[0]


def _kill_processes(namespace: int) -> None:
    """Kills the processes in the network namespace that a descriptor refers to."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            if os.path.samestat(os.stat(process / "ns/net"), os.fstat(namespace)):
                os.kill(int(process.name), signal.SIGKILL)


def _configure(target: int, request: int, layout: str, *values: object, name: str = "tun0") -> None:
    """Makes an ioctl whose `struct ifreq` holds an interface's name, and then `values`."""
    ifreq = struct.pack(f"16s{layout}", name.encode(), *values)
    fcntl.ioctl(target, request, ifreq.ljust(40, b"\0"))


def _hold_namespace(address: str) -> None:
    """Sets up a new namespace, sends its TUN descriptor to the parent, and ends when that does."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    _configure(device, _TUNSETIFF, "H", _IFF_TUN | _IFF_NO_PI)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        set_option = functools.partial(_configure, control.fileno())
        set_option(_SIOCSIFADDR, "H2x4s", socket.AF_INET, socket.inet_aton(address))
        set_option(_SIOCSIFNETMASK, "H2x4s", socket.AF_INET, socket.inet_aton("255.255.255.0"))
        set_option(_SIOCSIFMTU, "i", MTU)
        set_option(_SIOCSIFFLAGS, "H", _IFF_UP)
        set_option(_SIOCSIFFLAGS, "H", _IFF_UP, name="lo")
    with socket.socket(fileno=sys.stdin.fileno()) as parent:
        socket.send_fds(parent, [b"\0"], [device])
        parent.recv(1)


if __name__ == "__main__":
    _hold_namespace(sys.argv[1])
