"""One run: start the fleet, strike it while it works, let it finish, and gather the evidence.

A run opens with large values on slow links, and then with clock steps. No fault is struck until those are
over, so that none can be blamed for a lease that they cost.
"""

import contextlib
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dibs
from dibs.core.records import Kind
from tests.chaos import faults, fleet, history
from tests.chaos.causes import Causes
from tests.chaos.checker import Violation, check, leads
from tests.chaos.evidence import Evidence, kept_in
from tests.chaos.history import (
    BYSTANDERS,
    EPOCH,
    LEASE,
    SERVER,
    Fault,
    History,
    Logged,
    Published,
    Streamed,
    Wrote,
    now,
)
from tests.stores import sql
from tests.support.postgres_server import DURABLE, PostgresServer
from tests.support.redis_server import RedisServer
from tests.support.wall_clock import WallClock

STORES = ["sqlite", "redis", "postgres"]
_SECONDS_PER_FAULT = 0.55
# These come on top of the tasks that were asked for.
_UNPLANNED = ("tick", "errand", "reindex", "flooded", "alert", "branch", "reader", "announcer")


class ResolvedOptions(NamedTuple):
    store: str
    tasks: int
    faults: int
    seed: int
    credits: int  # of the tasks
    unguarded: bool = False


class Report(NamedTuple):
    tasks: int
    faults: Counter  # by kind, not counting the opening
    repeats: Counter  # starts after a task's first, by what ended the start before
    refused: int
    balance: int | None
    lead: float | None  # the most rounds by which one fair key led another
    violations: list[Violation]
    seconds: float

    def __str__(self):
        def parts(counts):
            return [f"  {name:<22}{count:>9,}" for name, count in counts.most_common()]

        def line(name, figure):
            return [] if figure is None else [f"{name:<24}{figure:>9,}"]

        return "\n".join(
            [
                *line("tasks", self.tasks),
                *line("faults", self.faults.total()),
                *parts(self.faults),
                *line("repeated starts", self.repeats.total()),
                *parts(self.repeats),
                *line("stale writes refused", self.refused),
                *line("balance", self.balance),
                *line("longest lead in rounds", self.lead and round(self.lead, 1)),
                *line("violations", len(self.violations)),
                *(f"  {rule}: {message}" for rule, message in self.violations[:20]),
                *line("seconds", round(self.seconds)),
            ]
        )


def run(options, folder):
    began, folder = time.monotonic(), Path(folder)
    with WallClock(cached=options.store == "redis") as clock, _server(options.store, folder, clock) as server:
        url = server.url if server else f"sqlite:///{folder}/queue.db"
        with dibs.Client(url, namespace="dibs", timeout=fleet.PATIENCE) as client:
            client.stats()
            if options.credits:
                _ask(url, "CREATE TABLE account AS SELECT 0 AS balance")
            violations, struck = [], []
            try:
                with contextlib.ExitStack() as stack:
                    _Conductor(options, folder, url, server, clock, client, stack).conduct(struck)
            except AssertionError as error:
                violations.append(Violation("the_fleet_keeps_working", str(error)))
            balance = _ask(url, "SELECT balance FROM account") if options.credits else None
            tasks, events = kept_in(client._session.store), history.read(folder)
            events += _read_logs(client, tasks, events)
    evidence = Evidence(tasks, events, balance, locks=options.store != "redis")
    return Report(
        tasks=len(tasks),
        faults=Counter(struck),
        repeats=_repeats(evidence),
        refused=sum(not write.accepted for write in evidence.events[Wrote]),
        balance=balance,
        lead=max(leads(evidence).values(), default=None),
        violations=violations + check(evidence),
        seconds=time.monotonic() - began,
    )


def _read_logs(client, tasks, events):
    """Return what each channel and each finished stream holds, as events."""
    channels = {event.channel for event in events if isinstance(event, Published)}
    narrators = [task for task in tasks if task.name == "narrator" and task.status.final]
    return [
        *(Logged(channel, [message.value for message in client.read(channel)]) for channel in channels),
        *(Streamed(t.id, [chunk.value for chunk in client.stream(t.id)], live=False) for t in narrators),
    ]


def _server(store, folder, clock):
    if store == "redis":
        return RedisServer(folder / "redis", "--appendonly", "yes", "--appendfsync", "always", clock=clock)
    if store == "postgres":
        return PostgresServer(folder / "postgres", *DURABLE, clock=clock)
    return contextlib.nullcontext()


def _ask(url, statement):
    with contextlib.closing(sql.connect(url)) as connection, connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def _repeats(evidence):
    causes, counts = Causes(evidence), Counter()
    for task in evidence.tasks.values():
        started = [attempt for attempt in task.attempts if attempt.token in evidence.starts]
        counts.update(causes.of(a) or "unexplained" for a in started[:-1] if a.kind is not Kind.COMPLETED)
    return counts


class _Conductor:
    def __init__(self, options, folder, url, server, clock, client, stack):
        self._options = options
        self._folder = folder
        self._client = client
        self._history = stack.enter_context(contextlib.closing(History(folder)))
        self._blows = faults.choose(options.seed, options.faults, server is not None)
        self._striker = faults.Striker(self._history, server, clock)
        self._server_busy = threading.Lock()
        # SQLite's clock is that of each process that opens the file.
        environment = (os.environ if server else clock.env()) | {
            "PYTHONDONTWRITEBYTECODE": "",  # Members start often, and compiling would be most of a start.
            "DIBS_NAMESPACE": "dibs",
            "CHAOS_EPOCH": str(EPOCH),
            "CHAOS_UNGUARDED": "1" if options.unguarded else "",
        }
        commands = fleet.commands(
            options.seed, options.tasks, options.credits, options.faults * _SECONDS_PER_FAULT
        )
        self._seats = {
            title: stack.enter_context(
                contextlib.closing(fleet.Seat(title, command, folder, url, server, environment))
            )
            for title, command in commands.items()
        }
        self._pool = ThreadPoolExecutor(2 * len(self._seats))
        stack.callback(self._pool.shutdown, cancel_futures=True)
        self._strikes = []
        self._finished = self._unfinished = self._unfinished_planned = 0

    def conduct(self, struck):
        """Adds the kind of each fault to `struck`, which stands even if the run breaks off."""
        for seat in self._seats.values():
            seat.start()
        for seat in self._seats.values():
            seat.await_ready()
        self._open()
        opening = self._finished + BYSTANDERS
        (self._folder / "begun").touch()
        # Faults follow the work and not the clock, so a slow machine spreads them just as evenly.
        for number, blow in enumerate(self._blows):
            due = opening + self._options.tasks * number / len(self._blows)
            self._await(lambda due=due: self._finished >= due)
            self._strikes.append(self._pool.submit(self._strike, blow))
            struck.append(blow.kind)
            time.sleep(_SECONDS_PER_FAULT / 3)
        for strike in self._strikes:
            strike.result()
        self._await(lambda: all(seat.has("done") for seat in self._in("producer")))
        (self._folder / "closing").touch()
        self._await(lambda: all(seat.has("done") for seat in self._in("claimer")))
        self._await(lambda: not self._unfinished)
        for seat in self._in("supervisor", "inline"):
            seat.require_alive()
            offspring = seat.offspring()
            self._history.write(Fault("closing", seat.name, now(), now()))
            seat.process.send_signal(signal.SIGTERM)
            seat.await_clean_exit(offspring)

    def _open(self):
        with contextlib.ExitStack() as stack:
            for seat in self._in("supervisor", "inline"):
                if seat.relay:
                    stack.enter_context(self._striker.slowed(seat))
            (self._folder / "opening").touch()
            self._await(lambda: self._in("producer")[0].has("opened"))
            self._await(lambda: self._unfinished_planned == BYSTANDERS)
        self._strike(faults.Blow("step clock", SERVER, 0))
        time.sleep(LEASE / 2)  # A lease that the step has cost is taken back by now.

    def _in(self, *roles):
        return [self._seats[title] for role in roles for title in fleet.ROLES[role]]

    def _strike(self, blow):
        seat = self._seats.get(blow.seat)
        with seat.busy if seat else self._server_busy:
            self._striker.strike(blow, seat)

    def _await(self, condition):
        """For as long as the work moves on."""
        moved_at = time.monotonic()
        while True:
            for strike in self._strikes:
                if strike.done():
                    strike.result()
            before = self._finished
            self._count()
            if condition():
                return
            if self._finished != before:
                moved_at = time.monotonic()
            assert time.monotonic() - moved_at < fleet.PATIENCE, f"{self._unfinished} tasks are stuck"
            time.sleep(0.1)

    def _count(self):
        counts = [(lane.name, *item) for lane in self._client.stats().lanes for item in lane.counts.items()]
        self._finished = sum(n for name, status, n in counts if status.final and name not in _UNPLANNED)
        self._unfinished = sum(n for name, status, n in counts if not status.final and name != "tick")
        self._unfinished_planned = sum(
            n for name, status, n in counts if not status.final and name not in _UNPLANNED
        )
