"""What every handler does, and the settings that the harness passes down."""

import itertools
import json
import os
import time

SETTINGS = json.loads(os.environ["BENCHMARK"])
URL: str = SETTINGS["url"]
KEEP: bool = SETTINGS["keep"]
_TOTAL: int = SETTINGS.get("total", 0)
_starts = itertools.count(1)


def mark(kind: str, value: float) -> None:
    with open(SETTINGS["marks"], "a") as marks:
        marks.write(f"{kind} {value} {os.getpid()}\n")


def hit(sent: float) -> int:
    """Count a start, outside the queue. `sent` is when the enqueue began, or 0 if nobody asks."""
    if sent:
        mark("pickup", time.time() - sent)
    number = next(_starts)
    if number == 1:
        mark("first", time.time())
    if _TOTAL and number >= _TOTAL:
        mark("last" if number == _TOTAL else "extra", time.time())
    return 1
