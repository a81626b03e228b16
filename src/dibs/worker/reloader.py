"""Restarting a worker when its code changes, for development."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import time

from dibs.worker.worker import stop_signals

log = logging.getLogger("dibs.worker")

RELOADED = "DIBS_RELOADED"  # It tells the worker, which gets the same arguments, not to reload too.


def run(command: list[str], directory: str) -> int:
    """Returns the worker's exit status, once it has been signalled or has ended well by itself."""
    signals: list[int] = []

    def note(number: int, _: object) -> None:
        if number != signal.SIGHUP or not signals:  # SIGHUP never ends the grace.
            signals.append(number)

    for number in stop_signals():
        signal.signal(number, note)
    # Bytecode files are turned off, since they miss an edit made in the same second as the last.
    environment = {**os.environ, RELOADED: "1", "PYTHONDONTWRITEBYTECODE": "1"}
    while True:
        seen = _sources(directory)
        try:
            # In a session of its own, Ctrl-C does not reach it twice, and a debugger can read the terminal.
            worker = subprocess.Popen(command, env=environment, cwd=directory, start_new_session=True)
        except OSError as error:
            log.error("the worker could not be started in the working directory: %s", error)
            time.sleep(1)
            if signals:
                return 1
            continue
        while not signals and worker.poll() != 0 and _sources(directory) == seen:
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


def pass_hangups_on() -> None:
    """Have the worker leave SIGHUP to its reloader, so that one sent to both counts as one signal."""
    reloader = os.getppid()

    def pass_on(number: int, _: object) -> None:
        if os.getppid() == reloader:
            os.kill(reloader, number)
        else:
            signal.raise_signal(signal.SIGTERM)

    if signal.SIGHUP in stop_signals():
        signal.signal(signal.SIGHUP, pass_on)


def _sources(directory: str) -> dict[str, int]:
    found = {}
    for folder, inner, files in os.walk(directory):
        inner[:] = [] if "pyvenv.cfg" in files else [n for n in inner if n[0] != "." and n != "node_modules"]
        for name in files:
            if name.endswith(".py"):
                with contextlib.suppress(OSError):
                    found[f"{folder}/{name}"] = os.stat(f"{folder}/{name}").st_mtime_ns
    return found
