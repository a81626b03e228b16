"""A run with partitions would pass for no reason if they dropped nothing."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.fleet import ROOT, living
from tests.chaos.network import Network
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(bool(os.environ.get("CHAOS_NO_PARTITIONS")), reason="no test hosts here")

ABANDON = """
import subprocess, time
from tests.chaos.network import Network

with Network(["a"]) as network:
    member = subprocess.Popen([*network.on("a"), "sh", "-c", "echo $$; exec sleep 600"])
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def network():
    with Network(["a", "b"]) as network:
        yield network


def arrived(**sockets):
    """Send a datagram each way between each seat and the server, and return the ways that it passed."""
    server = sockets.pop("server")
    ways = {f"{name}>": (seat, server) for name, seat in sockets.items()}
    ways |= {f">{name}": (server, seat) for name, seat in sockets.items()}
    found = set()
    for way, (source, sink) in ways.items():
        source.sendto(way.encode(), sink.getsockname())
        with contextlib.suppress(TimeoutError):
            found.add(sink.recv(9).decode())
    return found


@pytest.mark.parametrize(
    ("host", "sides", "lost"),
    [
        ("a", {}, {"a>", ">a"}),
        ("a", {"received": False}, {"a>"}),
        ("a", {"sent": False}, {">a"}),
        ("server", {}, {"a>", ">a", "b>", ">b"}),
    ],
)
def test_a_partition_drops_only_what_it_names_and_then_heals(network, host, sides, lost):
    every, sockets, before = {"a>", ">a", "b>", ">b"}, {}, network.dropped
    with contextlib.ExitStack() as stack:
        for name in ("server", "a", "b"):
            with network.visiting(name):
                sockets[name] = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            sockets[name].bind((network.address(name), 0))
            sockets[name].settimeout(0.2)
        with network.dropping(host, **sides):
            assert arrived(**sockets) == every - lost
        assert network.dropped - before == len(lost)
        assert arrived(**sockets) == every


def test_a_host_has_no_route_out_and_the_machine_gains_no_interface():
    before = socket.if_nameindex()
    with Network([]) as network:
        with network.visiting("server"):
            _, *routes = Path("/proc/thread-self/net/route").read_text().splitlines()
        assert [route.split()[1] for route in routes] == ["000200C0"]  # 192.0.2.0, backwards
        assert socket.if_nameindex() == before


def test_nothing_is_left_on_the_hosts_of_a_run_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", ABANDON], cwd=ROOT, stdout=subprocess.PIPE) as run:
        member = int(run.stdout.readline())
        started = [pid for pid, parent, _ in living() if parent == run.pid]
        assert member in started
        run.kill()
    wait_until(lambda: not living(started))
