"""Kills a supervisor's children if it dies, or if their leases are about to end.

A child that holds the GIL can do neither for itself, so this runs as a small program of its own. Each line
that it reads gives a deadline on the monotonic clock, and then the process groups.
"""

import contextlib
import os
import select
import signal
import time


def main() -> None:
    deadline, unread = float("inf"), b""
    groups: list[int] = []
    while True:
        if select.select([0], [], [], min(max(deadline - time.monotonic(), 0), 3600))[0]:
            chunk = os.read(0, 1 << 16)
            if not chunk:
                return kill(groups)
            *lines, unread = (unread + chunk).split(b"\n")
            for line in lines[-1:]:
                when, *listed = line.split()
                deadline, groups = float(when), [int(group) for group in listed]
        elif time.monotonic() >= deadline:
            kill(groups)
            deadline, groups = float("inf"), []


def kill(groups: list[int]) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
