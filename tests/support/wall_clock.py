"""A wall clock that a test can step, for the servers and processes that it starts.

libfaketime does the work. Monotonic clocks, the test's own process and the machine are not affected.
"""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

# Where apt, conda-forge (through scripts/test), `make install` and Homebrew put the library.
_PREFIXES = ["/usr", Path(__file__).parents[2] / ".tools/libfaketime", "/usr/local", "/opt/homebrew"]
_LIBRARIES = [
    "lib/*/faketime/libfaketimeMT.so.1",
    "lib*/faketime/libfaketimeMT.so.1",
    "lib/faketime/*.1.dylib",
]

# Python sleeps until a monotonic deadline, which libfaketime 0.9.10 mistakes for a wall time: the call
# fails with EINVAL. A wait on no files is given as a duration, so it is safe.
_SITECUSTOMIZE = """
import select, time

def sleep(seconds, select=select.select):
    select([], [], [], seconds)

time.sleep = sleep
"""


def library():
    for prefix in _PREFIXES:
        for pattern in _LIBRARIES:
            for path in Path(prefix).glob(pattern):
                return path
    raise RuntimeError("libfaketime is not installed; scripts/test installs it")


class WallClock:
    """Runs with the machine's clock, `offset` seconds ahead of it.

    Pass it as `clock` to `RedisServer` or `PostgresServer`, or start a process with `env=clock.env()`.

    Each reading of the clock opens a file, which slows a busy Redis several times over. With `cached`, it
    is opened once a second, and `step` waits for that. Use it for one process only: several would not all
    see a step at the same instant.
    """

    def __init__(self, cached=False):
        self.offset = 0
        self._cached = cached
        # PostgreSQL may run as another user, who cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="dibs-clock-"))
        self._folder.chmod(0o755)
        (self._folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._write_offset()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._folder, ignore_errors=True)
        # A process that is killed leaves these behind, and they would stop a later one with the same id.
        for path in Path("/dev/shm").glob("*faketime_s[eh]m_*"):
            if not Path("/proc", path.name.rpartition("_")[2]).exists():
                with contextlib.suppress(OSError):
                    path.unlink()

    def step(self, seconds):
        """Jump forward, or back if `seconds` is negative. Every process sees it at its next reading."""
        self.offset += seconds
        self._write_offset()
        if self._cached:
            time.sleep(1.001 - time.time() % 1)  # The cache lasts until the next whole second.

    def _write_offset(self):
        # The file is replaced whole, so that no process reads half of it.
        insert_params = self._folder / "offset.new"
        insert_params.write_text(f"{self.offset:+f}\n")
        insert_params.chmod(0o644)
        insert_params.replace(self._folder / "offset")

    def time(self):
        """What `time.time()` returns now in a process on this clock."""
        return time.time() + self.offset

    def env(self, base=None):
        """Return `base`, or this process's environment, with what puts a process tree on this clock."""
        env = dict(os.environ if base is None else base)
        if sys.platform == "darwin":
            env |= {"DYLD_INSERT_LIBRARIES": str(library()), "DYLD_FORCE_FLAT_NAMESPACE": "1"}
        else:
            # Debian's Redis links jemalloc, which reads the clock as it starts, while libfaketime allocates
            # as it starts: the two deadlock. Loading libc next makes its allocator the one in use.
            env["LD_PRELOAD"] = f"{library()}:libc.so.6"
        env |= {"FAKETIME_CACHE_DURATION": "0"} if self._cached else {"FAKETIME_NO_CACHE": "1"}
        return env | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self._folder), env.get("PYTHONPATH")])),
            "FAKETIME_TIMESTAMP_FILE": str(self._folder / "offset"),
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "DONT_FAKE_MONOTONIC": "1",  # The setting's name in older versions.
            # With this workaround on, timed waits end at once, and threads spin as they wait for the GIL.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }
