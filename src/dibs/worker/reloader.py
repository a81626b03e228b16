"""Restarting a worker when its code changes, for development."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import time

log = logging.getLogger("dibs.worker")

RELOADED = "DIBS_RELOADED"  # set for the worker, which is given the same arguments


def run(command: list[str]) -> int:
    """Returns the worker's exit status, once it has been signalled or has ended well by itself."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda caught, _: signals.append(caught))
    # Without bytecode files, which miss an edit made in the same second as the last.
    environment = {**os.environ, RELOADED: "1", "PYTHONDONTWRITEBYTECODE": "1"}
    while True:
        seen = _sources()
        # In a group of its own, or Ctrl-C would reach it twice and so hurry it.
        worker = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=0)
        while not signals and worker.poll() != 0 and _sources() == seen:
            time.sleep(0.25)
        if worker.poll() == 0:
            return 0
        if not signals:
            log.info("the code has changed, so the worker restarts")
        sent = 0
        while worker.poll() is None:
            if sent < max(len(signals), 1):
                worker.terminate()
                sent += 1
            time.sleep(0.02)
        if signals:
            return max(worker.returncode, 0)


def _sources() -> dict[str, int]:
    found = {}
    for folder, inner, files in os.walk("."):
        inner[:] = [] if "pyvenv.cfg" in files else [n for n in inner if n[0] != "." and n != "node_modules"]
        for name in files:
            if name.endswith(".py"):
                with contextlib.suppress(OSError):
                    found[f"{folder}/{name}"] = os.stat(f"{folder}/{name}").st_mtime_ns
    return found
