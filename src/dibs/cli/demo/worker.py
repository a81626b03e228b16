"""One of the demo's worker processes. The store comes from the environment, where `ps` does not show it."""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path

import dibs
from dibs.cli.demo.event_log import FREED, HELD, READY, RUN, Entry, EventLog, hold_file

HANDLER = "charge"
LEASE = 1.5
SLOTS = 8
_WORK = 0.04


def serve(folder: Path, worker: int, held_from: int) -> None:
    app, event_log, hold = dibs.App(), EventLog(folder), hold_file(folder, worker)

    @app.task(name=HANDLER)
    def charge(number: int) -> int:
        """Returns the claim's fence, so that the stored result tells which run it came from."""
        fence = dibs.context().fence
        event_log.write(Entry(RUN, worker, number, fence))
        time.sleep(_WORK)
        if number >= held_from and hold.exists():
            event_log.write(Entry(HELD, worker, number, fence))
            while hold.exists():
                time.sleep(0.005)
            event_log.write(Entry(FREED, worker, number, fence))
        return fence

    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    event_log.write(Entry(READY, worker))
    dibs.Worker(app, concurrency=SLOTS, lease=LEASE).run()


def _end_with_the_demo() -> None:
    # Only the demo holds the other end of this pipe, so it closes however the demo ends.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
