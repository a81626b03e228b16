"""A real Redis server on a free loopback port."""

import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.waiting import free_port, wait_until


class RedisServer:
    """Keeps nothing on disk unless `extra_args`, which win over the defaults, say so."""

    def __init__(self, folder, *extra_args):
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
        raise RuntimeError(f"redis-server did not start:\n{self._log.read_text()[-2000:]}")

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

    def _launch(self):
        binary = shutil.which("redis-server")
        if binary is None:
            raise RuntimeError("redis-server is not on PATH; scripts/test installs it")
        self.folder.mkdir(parents=True, exist_ok=True)
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", str(self.folder)]
        options += ["--save", "", "--appendonly", "no", *self.extra_args]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [binary, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self._ready())
        except BaseException:
            self.kill()
            raise
        return self.process.poll() is None

    def _ready(self):
        # Its own log is asked first, because whoever won a race for the port would answer too.
        if "ready to accept connections" not in self._log.read_text(errors="replace").lower():
            return False
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
