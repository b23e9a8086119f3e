"""The network of namespaces that tests and benchmarks of several hosts run on."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from benchmarks.parallel.network import Network, unavailable_reason

PORT = 7000
HEADERS = 28  # IPv4 and UDP.
# A socket stays in the namespace where it was made, so a test can use a host's socket directly.
SEND_SOCKET = """import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
socket.send_fds(socket.socket(fileno=0), [b"0"], [udp.fileno()])"""


@pytest.fixture(autouse=True)
def _needs_namespaces():
    if reason := unavailable_reason():
        pytest.skip(reason)


def python(network, host, code):
    return [*network.enter(host), sys.executable, "-I", "-S", "-c", code]


@contextlib.contextmanager
def hosts_with_sockets(hosts, **options):
    """Yields a network, and a UDP socket on each of its hosts."""
    with Network(hosts, **options) as network, contextlib.ExitStack() as stack:
        sockets = []
        for host in range(hosts):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            subprocess.run(python(network, host, SEND_SOCKET), stdin=theirs, check=True)
            udp = stack.enter_context(socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]))
            udp.bind((network.address(host), PORT))
            udp.settimeout(30)
            sockets.append(udp)
        yield network, sockets


def test_a_cut_parts_only_its_hosts_until_it_is_healed():
    with hosts_with_sockets(3) as (network, sockets):

        def send(source, destination, data):
            sockets[source].sendto(data, (network.address(destination), PORT))

        network.cut([0], [1])
        for source, destination in (0, 1), (1, 0):
            send(source, destination, b"lost")
            send(source, 2, b"kept")  # Once this has arrived, the switch has seen the other.
            assert sockets[2].recvfrom(16) == (b"kept", (network.address(source), PORT))
        network.heal()
        for source, destination in (0, 1), (1, 0):
            send(source, destination, b"back")
            assert sockets[destination].recv(16) == b"back"
        assert [network.bytes_sent(host) for host in range(3)] == [3 * (HEADERS + 4)] * 2 + [0]


@pytest.mark.parametrize("pairs", [[(0, 1), (0, 2)], [(1, 0), (2, 0)]], ids=["sends", "receives"])
def test_nothing_arrives_sooner_than_the_delay_and_a_shared_link_allow(pairs):
    delay, rate, data = 0.05, 1e6, bytes(6000)
    with hosts_with_sockets(3, delay=delay, rate=rate) as (network, sockets):
        start = time.monotonic()
        for source, destination in pairs:
            sockets[source].sendto(data, (network.address(destination), PORT))
        for _, destination in pairs:
            assert sockets[destination].recv(8000) == data
        assert time.monotonic() - start >= delay + 2 * 8 * len(data) / rate


def test_the_seed_decides_which_packets_are_lost():
    def arrivals(seed):
        with hosts_with_sockets(2, loss=0.25, seed=seed) as (network, sockets):
            for number in [*range(100), *[255] * 20]:
                sockets[0].sendto(bytes([number]), (network.address(1), PORT))
            return list(iter(lambda: sockets[1].recv(1)[0], 255))

    first = arrivals(seed=0)
    assert 60 < len(first) < 90
    assert first == sorted(first) == arrivals(seed=0) != arrivals(seed=1)


def test_a_host_has_one_route_and_nothing_outlives_the_network():
    before = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    with Network(hosts=1) as network:
        child = subprocess.Popen(python(network, 0, code), stdout=subprocess.PIPE)
        with child.stdout:
            assert int(child.stdout.readline()) == child.pid
        routes = Path(f"/proc/{child.pid}/net/route").read_text().splitlines()[1:]
        subnet = int.from_bytes(socket.inet_aton("10.77.0.0"), sys.byteorder)
        assert [route.split()[:2] for route in routes] == [["tun0", f"{subnet:08X}"]]
    assert child.wait(timeout=30) == -signal.SIGKILL
    assert set(os.listdir("/proc/self/fd")) <= before[0]
    assert set(threading.enumerate()) <= before[1]
    with pytest.raises(RuntimeError, match="only inside"):
        network.enter(0)


def test_a_machine_without_unshare_gives_its_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "unshare" in unavailable_reason.__wrapped__()


@pytest.mark.parametrize("wrong", [{"hosts": 0}, {"delay": -1}, {"loss": 5}, {"rate": 0}])
def test_an_impossible_network_is_refused(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}=.*; pass"):
        Network(**{"hosts": 2} | wrong)
