"""Waiting on conditions, and a clock that moves only when told."""

import socket
import time
from collections import deque

_recent_ports = deque(maxlen=100)


def wait_until(condition, timeout=30, interval=0.01):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
            raise AssertionError(f"still false after {timeout} s: {where}")
        time.sleep(interval)
    return value


def free_port():
    """The system may offer a port again before its last taker has bound it, so recent ones are skipped."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _recent_ports:
            _recent_ports.append(port)
            return port


class Clock:
    """Stands in for the store's clock, in microseconds."""

    def __init__(self):
        self.now = int(time.time()) * 1_000_000

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += round(seconds * 1_000_000)
