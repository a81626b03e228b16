"""A real Redis server on a free loopback port."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.waiting import free_port, wait_until


def locate(program):
    """Valkey's packages also answer to the name redis-server, so a real one further down PATH wins."""
    found = [path for folder in os.get_exec_path() if (path := shutil.which(program, path=folder))]
    if not found:
        raise RuntimeError(f"{program} is not on PATH; scripts/test installs it")
    return min(found, key=lambda path: "valkey" in Path(path).resolve().name)


class RedisServer:
    """Keeps nothing on disk unless `extra_args`, which win over the defaults, say so.

    With a `WallClock` as `clock`, the server runs on that clock.
    """

    READY = "ready to accept connections"

    def __init__(self, folder, *extra_args, program="redis-server", clock=None):
        self.clock = clock
        self.program = program
        self.folder = Path(folder)
        self.extra_args = [str(arg) for arg in extra_args]
        self.port = None
        self.process = None

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        first = self.port is None
        for _ in range(5):
            if first:
                self.port = free_port()
            if self._launch():
                return
        raise RuntimeError(f"{self.program} did not start:\n{self._log.read_text()[-2000:]}")

    def stop(self):
        """Shut down cleanly, saving whatever persistence is set to save."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                self.kill()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self):
        """Crash, and come back on the same port and folder."""
        self.kill()
        self.start()

    @property
    def _log(self):
        return self.folder / "redis.log"

    def _options(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", str(self.folder)]
        return [*options, "--save", "", "--appendonly", "no", *self.extra_args]

    def _launch(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [locate(self.program), *self._options()]
        env = self.clock.env() if self.clock else None
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, env=env
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self._ready(), 90)
        except BaseException:
            self.kill()
            raise
        return self.process.poll() is None

    def _ready(self):
        # Its own log is asked first, because whoever won a race for the port would answer too.
        if self.READY not in self._log.read_text(errors="replace").lower():
            return False
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
