"""Starts the fleet, strikes it while it works, and lets it finish.

A run opens with large values on slow links, and with clock steps. No fault is struck until those are over,
so that none can be blamed for a lease that they cost. From then on the work and the faults keep pace with
each other, so that a machine of any speed spreads the faults evenly and builds no great backlog.
"""

import contextlib
import math
import os
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from tests.chaos import faults, fleet
from tests.chaos.history import BYSTANDERS, EPOCH, LEASE, MIXED, SERVER, Fault, History, now

_FEWEST_BATCHES = 40  # enough for each kind of work that comes only now and then
_LARGEST_BATCH = 10 * MIXED
_BACKLOG = 4_000  # The most tasks that may be unfinished when another batch is let in.
_AT_ONCE = 8  # The most faults that may be under way, or waiting for a victim that has another upon it.
_GAP = 0.2  # Seconds before each fault, in which the latest batch gets to the workers.
_PROGRESS_EVERY = 15
_ENDLESS = ("tick", "tock")
# These come on top of the tasks that were asked for.
_UNPLANNED = (*_ENDLESS, "errand", "reindex", "flooded", "alert", "branch", "reader", "announcer", "sole")


class Stage(NamedTuple):
    """What a run is set on. SQLite has no `server` and no `network`."""

    folder: Path
    url: str
    server: Any
    clock: Any
    network: Any
    client: Any


def count_batches(tasks, fault_count):
    """A batch has `MIXED` tasks of every shape, and plain ones for the rest. Each fault gets one."""
    return min(max(fault_count, math.ceil(tasks / _LARGEST_BATCH), _FEWEST_BATCHES), math.ceil(tasks / MIXED))


class Conductor:
    def __init__(self, options, stage, stack, say):
        self._options = options
        self._stage = stage
        self._say = say
        self._history = stack.enter_context(contextlib.closing(History(stage.folder)))
        self._blows = faults.choose(options.seed, options.faults, bool(stage.server), bool(stage.network))
        self._batches = options.batches or count_batches(options.tasks, options.faults)
        self._striker = faults.Striker(self._history, stage)
        self._server_busy = threading.Lock()
        # SQLite's clock is that of each process that opens the file.
        environment = (os.environ if stage.server else stage.clock.env()) | {
            "PYTHONDONTWRITEBYTECODE": "",  # Members start often, and compiling would be most of a start.
            "DIBS_NAMESPACE": "dibs",
            "CHAOS_EPOCH": str(EPOCH),
            "CHAOS_UNGUARDED": "1" if options.unguarded else "",
        }
        self._seats = {
            title: stack.enter_context(contextlib.closing(fleet.Seat(title, command, stage, environment)))
            for title, command in fleet.commands(options.seed, options.tasks, self._batches).items()
        }
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        stack.callback(self._pool.shutdown, cancel_futures=True)
        self._strikes = set()
        self._struck = []
        self._finished = self._unfinished_planned = self._done = 0
        self._unfinished = {}  # by name
        self._began = self._said_at = time.monotonic()

    def conduct(self, struck):
        """Adds the kind of each fault to `struck`, which stands even if the run breaks off."""
        self._struck = struck
        for seat in self._seats.values():
            seat.start()
        for seat in self._seats.values():
            seat.await_ready()
        self._open()
        self._tell("the opening is over")
        for batch in range(self._batches):
            needed = batch * self._options.tasks / self._batches - _BACKLOG
            if self._done < needed:
                self._await(lambda needed=needed: self._done >= needed)
            # The length of this file is the number of batches that the producers may send.
            with (self._stage.folder / "begun").open("ab") as gate:
                gate.write(b".")
            while len(struck) < len(self._blows) * (batch + 1) // self._batches:
                self._begin(self._blows[len(struck)])
            if time.monotonic() > self._said_at + _PROGRESS_EVERY:
                self._count()
        self._await_strikes(0)
        self._tell("the faults are over")
        self._close()

    def _open(self):
        with contextlib.ExitStack() as stack:
            for seat in self._in("supervisor", "inline"):
                if seat.relay:
                    stack.enter_context(self._striker.slowed(seat))
            (self._stage.folder / "opening").touch()
            self._await(lambda: self._in("producer")[0].has("opened"))
            self._strike(faults.Blow("step clock", SERVER, 0))
            time.sleep(LEASE / 2)  # A lease that the step has cost is taken back by now.
            self._await(lambda: self._unfinished_planned == BYSTANDERS)

    def _close(self):
        self._await(lambda: all(seat.has("done") for seat in self._in("producer")))
        (self._stage.folder / "closing").touch()
        self._await(lambda: all(seat.has("done") for seat in self._in("claimer")))
        self._await(lambda: not self._unfinished)
        workers = {seat: seat.offspring() for seat in self._in("supervisor", "inline")}
        for seat in workers:
            seat.require_alive()
            self._history.write(Fault("closing", seat.name, now(), now()))
            seat.process.send_signal(signal.SIGTERM)
        for seat, offspring in workers.items():
            seat.await_clean_exit(offspring)

    def _in(self, *roles):
        return [self._seats[title] for role in roles for title in fleet.ROLES[role]]

    def _begin(self, blow):
        time.sleep(_GAP)
        self._await_strikes(_AT_ONCE - 1)
        self._strikes.add(self._pool.submit(self._strike, blow))
        self._struck.append(blow.kind)

    def _strike(self, blow):
        seat = self._seats.get(blow.seat)
        with seat.busy if seat else self._server_busy:
            self._striker.strike(blow, seat)

    def _await_strikes(self, most):
        """Wait until no more than this many are left, and raise what those that have ended raised."""
        while True:
            ended, self._strikes = wait(
                self._strikes, None if len(self._strikes) > most else 0, FIRST_COMPLETED
            )
            for strike in ended:
                strike.result()
            if len(self._strikes) <= most:
                return

    def _await(self, condition):
        """For as long as the work moves on."""
        moved_at = time.monotonic()
        while True:
            self._await_strikes(_AT_ONCE)
            before = self._finished
            self._count()
            if condition():
                return
            if self._finished != before:
                moved_at = time.monotonic()
            assert time.monotonic() - moved_at < fleet.PATIENCE, f"these tasks are stuck: {self._unfinished}"
            time.sleep(0.25)

    def _count(self):
        # The length of a producer's cursor is the number of batches that it has sent.
        sent = sum(cursor.stat().st_size for cursor in self._stage.folder.glob("cursors/*"))
        self._finished, self._unfinished = 0, {}
        for lane in self._stage.client.stats().lanes:
            for status, count in lane.counts.items():
                # A fleeting task is not done with until it has been deleted.
                if status.final and lane.name != "fleeting":
                    self._finished += count * (lane.name not in _UNPLANNED)
                elif count and lane.name not in _ENDLESS:
                    self._unfinished[lane.name] = self._unfinished.get(lane.name, 0) + count
        self._unfinished_planned = sum(n for name, n in self._unfinished.items() if name not in _UNPLANNED)
        self._done = sent * self._options.tasks // self._batches - self._unfinished_planned
        if time.monotonic() > self._said_at + _PROGRESS_EVERY:
            self._tell(f"{sum(self._unfinished.values()):,} unfinished")

    def _tell(self, news):
        self._said_at = time.monotonic()
        tasks = f"{max(self._done, 0):,} of {self._options.tasks:,} tasks"
        struck = f"{len(self._struck):,} of {len(self._blows):,} faults"
        self._say(f"{self._said_at - self._began:5.0f} s: {tasks}, {struck}; {news}")
