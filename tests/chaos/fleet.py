"""The processes of a run, each in a seat that is filled again when it is killed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.chaos.history import GRACE, LEASE, SERVER, SIDE_QUEUE
from tests.support.relay import Relay
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
PATIENCE = 60
ROLES = {
    "supervisor": ["supervisor-a", "supervisor-b"],
    "inline": ["inline-a", "inline-b"],
    "claimer": ["claimer-a", "claimer-b"],
    "producer": ["producer-a", "producer-b"],
}
SEATS = [seat for seats in ROLES.values() for seat in seats]


def commands(seed, tasks, batches):
    """By seat, the arguments to Python."""

    def worker(processes, concurrency, *queues):
        options = {"processes": processes, "concurrency": concurrency, "lease": LEASE, "grace": GRACE}
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += (f"--queue={queue}" for queue in queues)
        return [
            "-m",
            "dibs",
            "worker",
            "tests.chaos.option_handlers:app",
            "--quiet",
            "--name={name}",
            *flags,
        ]

    def producer(share):
        return ["-m", "tests.chaos.producer", json.dumps([share, 2, seed, tasks, batches])]

    claimer = ["-m", "tests.chaos.claimer"]
    return {
        # Children have few slots, because each task of one that is killed then needs a process of its own.
        "supervisor-a": worker(1, 8),
        "supervisor-b": worker(2, 8),
        "inline-a": worker(0, 64),
        "inline-b": worker(0, 64, "default", SIDE_QUEUE),
        "claimer-a": claimer,
        "claimer-b": claimer,
        "producer-a": producer(0),
        "producer-b": producer(1),
    }


def living(pids=None):
    """(pid, parent's pid, command) of each process that has not ended, among `pids` if they are given."""
    if not Path("/proc/self").exists():
        listing = subprocess.check_output(["ps", "-Awwo", "pid=,ppid=,stat=,command="], text=True)
        rows = (line.split(None, 3) for line in listing.splitlines())
        found = [(int(pid), int(parent), command) for pid, parent, state, command in rows if state[0] != "Z"]
        return [row for row in found if pids is None or row[0] in pids]
    found = []
    for folder in Path("/proc").glob("[0-9]*") if pids is None else (Path(f"/proc/{pid}") for pid in pids):
        with contextlib.suppress(OSError):
            state, parent = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()[:2]
            if state != "Z":
                found.append(
                    (int(folder.name), int(parent), (folder / "cmdline").read_text(errors="replace"))
                )
    return found


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Seat:
    """With a server, it has a host and a relay of its own, so that a network fault has one victim.

    The relay is on the server's host, so a partition meets the client's own sockets.
    """

    def __init__(self, title, command, stage, environment):
        folder, url, server, network = stage.folder, stage.url, stage.server, stage.network
        address = network.address(SERVER) if network else "127.0.0.1"
        self.title = title
        self.busy = threading.Lock()  # held by the fault that is upon it
        self.relay = server and Relay(server.port, address)
        self.name = self.process = None
        self._command = [*(network.on(title) if network else ()), sys.executable, *command]
        self._folder = folder
        self._starts = 0
        if server:
            url = url.replace(f"127.0.0.1:{server.port}", f"{address}:{self.relay.port}")
        self._environment = {**environment, "DIBS_URL": url, "CHAOS_FOLDER": str(folder)}

    def start(self):
        self._starts += 1
        self.name = f"{self.title}{self._starts}"
        with (self._folder / f"{self.name}.log").open("w") as log:
            self.process = subprocess.Popen(
                [word.replace("{name}", self.name) for word in self._command],
                cwd=ROOT,
                env={**self._environment, "CHAOS_MEMBER": self.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def has(self, state):
        self.require_alive()
        return (self._folder / f"{self.name}.{state}").exists()

    def require_alive(self):
        code = self.process.poll()
        assert code is None, f"{self.name} ended by itself with {code}:\n{self._last_words()}"

    def await_ready(self):
        wait_until(lambda: self.has("ready"), PATIENCE, 0.02)

    def offspring(self, running=""):
        return sorted(
            pid for pid, parent, command in living() if parent == self.process.pid and running in command
        )

    def await_end(self, offspring):
        """Its children and its watchdog must go with it. Returns its exit code."""
        try:
            code = self.process.wait(PATIENCE)
            wait_until(lambda: not living(offspring), PATIENCE, 0.05)
        except (subprocess.TimeoutExpired, AssertionError):
            send(signal.SIGKILL, [pid for pid, _, _ in living(offspring)])
            raise AssertionError(f"{self.name} or its children will not end:\n{self._last_words()}") from None
        return code

    def await_clean_exit(self, offspring):
        code = self.await_end(offspring)
        assert code == 0, f"{self.name} answered SIGTERM with {code}:\n{self._last_words()}"

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
            offspring = self.offspring()
            send(signal.SIGKILL, [*offspring, self.process.pid])
            self.await_end(offspring)
        if self.relay:
            self.relay.close()

    def _last_words(self):
        return (self._folder / f"{self.name}.log").read_text(errors="replace")[-2_000:]
