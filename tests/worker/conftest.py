import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


class Fleet:
    """Starts `dibs worker` commands, and reads what their handlers have noted."""

    def __init__(self, folder, url, namespace):
        self.folder, self.url, self.namespace = folder, url, namespace
        self.events = folder / "events"
        self.events.touch()
        self.started = []

    def start(self, *arguments, url=None, target="tests.worker.handlers:app", cwd=ROOT, prefix=()):
        command = [*prefix, sys.executable, "-m", "dibs", "worker", target, *map(str, arguments)]
        environment = {
            "EVENTS": str(self.events),
            "DIBS_URL": url or self.url,
            "DIBS_NAMESPACE": self.namespace,
        }
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                command, cwd=cwd, env=os.environ | environment, stderr=log, start_new_session=True
            )
        self.started.append(process)
        return process

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def pids(self, event):
        lines = [line.split() for line in self.events.read_text().splitlines()]
        return [int(pid) for name, pid in lines if name == event]

    def wait(self, event, count=1):
        wait_until(lambda: len(self.pids(event)) >= count, timeout=60)
        return self.pids(event)[count - 1]

    def flag(self, name):
        Path(f"{self.events}{name}").touch()

    @staticmethod
    def alive(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        return bool(state.strip()) and not state.strip().startswith("Z")

    def close(self):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if self.started:
            print(self.log)


@pytest.fixture
def fleet(tmp_path, url, namespace, client):
    fleet = Fleet(tmp_path, url, namespace)
    yield fleet
    fleet.close()
