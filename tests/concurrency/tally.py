"""Every run, counted in a plain file that the queue knows nothing of."""

import os
from collections import Counter
from pathlib import Path

from tests.support.waiting import wait_until

_LINE = "{:07d}\n"


class Tally:
    def __init__(self, path):
        self.path = Path(path)

    def count(self, n):
        # One write in append mode, so no thread or process can overwrite another's.
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(file, _LINE.format(n).encode())
        finally:
            os.close(file)

    def wait_for(self, runs):
        wait_until(lambda: self.path.stat().st_size >= runs * len(_LINE.format(0)), timeout=90)

    def assert_exactly_once(self, total):
        runs = Counter(map(int, self.path.read_text().split()))
        repeated = sorted(n for n in runs if runs[n] > 1)
        assert not repeated, f"{len(repeated)} of {total} tasks ran more than once: {repeated[:10]}"
        strays = sorted(runs.keys() ^ set(range(total)))
        assert not strays, f"{len(strays)} tasks never ran, or were never enqueued: {strays[:10]}"
