"""One of the demo's worker processes. The store comes from the environment, where `ps` does not show it."""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path

import dibs
from dibs.cli.demo.ledger import FREED, HELD, READY, RUN, Entry, Ledger, gate

HANDLER = "charge"
LEASE = 1.5
SLOTS = 8
_WORK = 0.04


def serve(folder: Path, worker: int, held_from: int) -> None:
    app, ledger, closed = dibs.App(), Ledger(folder), gate(folder, worker)

    @app.task(name=HANDLER)
    def charge(number: int) -> int:
        """Returns the claim's fence, so that the stored result tells which run it came from."""
        fence = dibs.context().fence
        ledger.write(Entry(RUN, worker, number, fence))
        time.sleep(_WORK)
        if number >= held_from and closed.exists():
            ledger.write(Entry(HELD, worker, number, fence))
            while closed.exists():
                time.sleep(0.005)
            ledger.write(Entry(FREED, worker, number, fence))
        return fence

    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    ledger.write(Entry(READY, worker))
    dibs.Worker(app, concurrency=SLOTS, lease=LEASE).run()


def _end_with_the_demo() -> None:
    # Only the demo holds the other end of this pipe, so it closes however the demo ends.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
