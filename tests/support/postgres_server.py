"""A real PostgreSQL server on a free loopback port."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import free_port, wait_until

DURABLE = ("fsync=on", "full_page_writes=on")
_DEFAULTS = (
    *("listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300"),
    *("fsync=off", "full_page_writes=off", "dynamic_shared_memory_type=mmap"),
)


def program(name):
    """Debian keeps these off PATH."""
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    found = found or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    if found is None:
        raise RuntimeError(f"{name} is not on PATH; scripts/test installs it")
    return str(found)


def unprivileged():
    """Options for `subprocess`, since PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}


def private_folder():
    """A new folder that the unprivileged user owns; it cannot enter root's temporary ones."""
    folder = Path(tempfile.mkdtemp(prefix="dibs-postgres-"))
    if user := unprivileged():
        os.chown(folder, user["user"], user["group"])
    return folder


class PostgresServer:
    """Never syncs to disk unless `settings`, such as `*DURABLE`, say so. Its log is kept in `folder`.

    The role `postgres` needs no password; all others do. Leaving the `with` block deletes the data.
    With a `WallClock` as `clock`, the server runs on that clock.
    """

    def __init__(self, folder, *settings, clock=None):
        self.clock = clock
        self.folder = Path(folder)
        self.settings = settings
        self.data = None
        self.port = None
        self.process = None

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.data, ignore_errors=True)

    def start(self):
        first = self.port is None
        if self.data is None:
            self._create()
        for _ in range(5):
            if first:
                self.port = free_port()
            if self._launch():
                return
        raise RuntimeError(f"postgres did not start:\n{self._log.read_text()[-2000:]}")

    def stop(self):
        """Shut down cleanly, ending every session."""
        self._end(signal.SIGINT)

    def kill(self):
        """Stop every process at once, with no checkpoint, so that the next start recovers from the log."""
        self._end(signal.SIGQUIT)

    def restart(self):
        """Crash, and come back on the same port and data."""
        self.kill()
        self.start()

    @property
    def _log(self):
        return self.folder / "postgres.log"

    def _end(self, how):
        if process := self.process:
            self.process = None
            process.send_signal(how)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            process.wait()

    def _create(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data = private_folder()
        initdb = Path(program("postgres")).resolve().with_name("initdb")
        options = ["-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        made = subprocess.run([initdb, *options], capture_output=True, text=True, **unprivileged())
        if made.returncode:
            raise RuntimeError(f"initdb failed:\n{made.stderr}")
        (self.data / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def _launch(self):
        options = [f"--{setting}" for setting in (*_DEFAULTS, f"port={self.port}", *self.settings)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [program("postgres"), "-D", self.data, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self.clock.env() if self.clock else None,
                **unprivileged(),
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self._ready(), 90)
        except BaseException:
            self.kill()
            raise
        return self.process.poll() is None

    def _ready(self):
        return "database system is ready to accept" in self._log.read_text(errors="replace")
