"""The demo's worker processes, and the means to kill and freeze them."""

from __future__ import annotations

import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from dibs.cli.demo.event_log import hold_file


class DemoFailed(click.ClickException):
    pass


class WorkerProcesses:
    def __init__(self, folder: Path, url: str, namespace: str) -> None:
        self._folder = folder
        self._environment = {**os.environ, "DIBS_URL": url, "DIBS_NAMESPACE": namespace}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, worker: int, held_from: int | None = None) -> None:
        if held_from is not None:
            hold_file(self._folder, worker).touch()
        arguments = [str(self._folder), str(worker), str(held_from or 0)]
        with self._log(worker).open("wb") as log:
            # In its own process group it misses Ctrl-C, and gets SIGHUP if the demo dies while it is frozen.
            self._processes[worker] = subprocess.Popen(
                [sys.executable, "-P", "-m", "dibs.cli.demo.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                process_group=0,
            )

    def check(self) -> None:
        for worker, process in self._processes.items():
            if process.poll() is not None:
                output = self._log(worker).read_text(errors="replace")[-2_000:]
                raise DemoFailed(f"worker {worker} ended by itself ({process.returncode})\n{output}")

    def resume_handlers(self, worker: int) -> None:
        hold_file(self._folder, worker).unlink(missing_ok=True)

    def freeze(self, worker: int) -> None:
        """Send SIGSTOP, and wait until all of the worker's threads have stopped."""
        self.check()
        pid = self._processes[worker].pid
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)

    def unfreeze(self, worker: int) -> None:
        self._processes[worker].send_signal(signal.SIGCONT)

    def kill(self, worker: int) -> None:
        self._processes[worker].kill()
        self._processes.pop(worker).communicate()

    def close(self) -> None:
        for worker in list(self._processes):
            self.kill(worker)

    def _log(self, worker: int) -> Path:
        return self._folder / f"worker-{worker}.log"


@contextmanager
def write_lock(path: str | None, timeout: float) -> Iterator[None]:
    """Hold a SQLite file's write lock, so that no process which is frozen meanwhile can have it."""
    if path is None:
        yield
        return
    deadline = time.monotonic() + timeout
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        # SQLite's own busy handler backs off, and so loses to the workers' steady polling.
        while not connection.in_transaction:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if time.monotonic() > deadline:
                    raise DemoFailed(f"cannot take the write lock of {path}: {error}") from None
                time.sleep(0.0005)
        # A reader locks a mark briefly after each commit. Let those pass too.
        time.sleep(0.05)
        yield
