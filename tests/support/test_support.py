"""Tests that step a clock or slow a link would pass for no reason if these tools did nothing."""

import subprocess
import sys
import time

import pytest
import redis

from tests.support.redis_server import RedisServer
from tests.support.relay import Relay
from tests.support.wall_clock import WallClock

READ_CLOCKS = """
import sys, time, dibs

with dibs.Client(sys.argv[1]) as client:
    for _ in sys.stdin:
        time.sleep(0.001)
        task = client.get(client.enqueue("probe").id)
        print(task.created_at.timestamp(), time.time(), time.monotonic(), flush=True)
"""


@pytest.mark.shared
def test_a_step_moves_wall_clocks_and_leaves_monotonic_ones(stepped_url, wall_clock):
    command = [sys.executable, "-c", READ_CLOCKS, stepped_url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=wall_clock.env(), text=True, **pipes) as process:
        for seconds in (0, 3600, -86400):
            wall_clock.step(seconds)
            wall_before, monotonic_before = wall_clock.time(), time.monotonic()
            print(file=process.stdin, flush=True)
            store, wall, monotonic = map(float, process.stdout.readline().split())
            assert wall_before <= store <= wall <= wall_clock.time()
            assert monotonic_before <= monotonic <= time.monotonic()


def test_a_cached_clock_has_stepped_when_step_returns(tmp_path):
    with (
        WallClock(cached=True) as clock,
        RedisServer(tmp_path, clock=clock) as server,
        redis.Redis("127.0.0.1", server.port) as connection,
    ):
        for seconds in (-3600, 7200):
            clock.step(seconds)
            assert int(clock.time()) <= connection.time()[0] <= clock.time()


def test_a_relay_counts_bytes_and_keeps_to_its_bandwidth(redis_server):
    with Relay(redis_server.port) as relay, redis.Redis("127.0.0.1", relay.port) as connection:
        relay.throttle(1_000_000)
        began = time.monotonic()
        connection.eval("return string.rep(ARGV[1], 2)", 0, "x" * 100_000)
        assert time.monotonic() - began >= 0.3
        assert 100_000 < relay.bytes_to_server < 105_000
        assert 200_000 < relay.bytes_to_clients < 205_000
