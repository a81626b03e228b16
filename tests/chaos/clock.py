"""A wall clock that a run can step for as long as it likes, on Linux.

Other tests use libfaketime, which opens a file at each reading. PostgreSQL also reads the clock in a signal
handler, where that now and then corrupts the heap, and a long run would meet crashes that it never struck.
Here a reading only adds a number from shared memory, so every process sees a step at the same instant.
"""

import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


class SharedClock:
    """Has the `step` and `env` of a `WallClock`, for whole seconds."""

    def __enter__(self):
        # PostgreSQL may run as another user, who cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="dibs-clock-"))
        self._library, offset = self._folder / "clock.so", self._folder / "offset"
        offset.write_bytes(bytes(8))
        with offset.open("r+b") as file:
            self._offset = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        options = ["-shared", "-fPIC", "-O2", f'-DOFFSET_FILE="{offset}"', "-o", self._library]
        subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
        for path in (self._folder, self._library, offset):
            path.chmod(0o755)
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._folder, ignore_errors=True)

    def step(self, seconds):
        self._offset[0] += seconds

    def env(self):
        return {**os.environ, "LD_PRELOAD": str(self._library)}
