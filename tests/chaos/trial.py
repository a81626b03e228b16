"""A run in one process and a moment, with the handlers, the witness and the checker of a real one."""

import contextlib
import itertools
import os
import random
import time
from types import SimpleNamespace

import dibs
from dibs.client import session
from dibs.core.records import SECOND
from dibs.stores import open_store
from dibs.worker import ManualWorker
from tests.chaos import member, producer, shapes, snapshot
from tests.chaos.history import LEASE, Fault, Started, now
from tests.chaos.option_handlers import app
from tests.chaos.report import judge
from tests.chaos.witness import Witness

_ROUNDS = 30  # A broken store may never finish its work.


class Trial:
    """Its clock runs slowly, so that load changes no verdict, and skips the time in which nothing is due."""

    def __init__(self, folder, monkeypatch, breakage):
        self.url = f"sqlite:///{folder}/queue.db"
        self.client = app.client
        self._folder = folder
        self.slowness = 20
        self._began = self._skipped_to = time.time_ns()
        self._readings = itertools.count()
        self._worker = ManualWorker(app, concurrency=16)
        monkeypatch.setattr("tests.chaos.history.time", SimpleNamespace(time_ns=self._time_ns))
        monkeypatch.setattr(app._session, "clock", now)
        member.history.open(folder)
        with monkeypatch.context() as patch:
            patch.setattr(
                session, "open_store", lambda s: Witness(breakage(open_store(s)), member.history, "-")
            )
            app.configure(f"{self.url}?sync=normal", namespace="dibs")
            self.client.stats()
        snapshot.make_tables(self.url)

    def close(self):
        self._worker.close()
        app._session.close()
        member.history.close()

    def _time_ns(self):
        # Each reading adds a microsecond, since the checker cannot order two events that have the same time.
        elapsed = (time.time_ns() - self._began) // self.slowness
        return self._skipped_to + elapsed + 1_000 * next(self._readings)

    def skip(self, seconds):
        self._skipped_to += round(seconds * 1e9)

    def send(self, *names):
        """Enqueue one batch of these shapes, and return its tasks."""
        with producer.batch(None, f"batch-{now()}") as (add, refs):
            for name in names:
                shapes.enqueue_shape(name, random.Random(1), add, "line")
        return list(refs.values())

    def step(self):
        """Run all that is due, and skip to when more is."""
        self.skip(min(self._worker.run_due().total_seconds(), 1))

    def work(self, operate=lambda: None):
        for _ in range(_ROUNDS):
            self.step()
            operate()
            lanes = (lane for lane in self.client.stats().lanes if lane.name not in ("tick", "tock"))
            if all(status.final or not count for lane in lanes for status, count in lane.counts.items()):
                return

    def claim(self, worker):
        """Claim as claimer.py does."""
        if claim := self.client.claim(worker, LEASE):
            member.history.write(Started(claim.task.id, claim.token, os.getpid(), now()))
        return claim

    def complete(self, *claims):
        for claim in filter(None, claims):
            with contextlib.suppress(dibs.LeaseLost):
                self.client.complete(claim.task.id, claim.token, [claim.fence])

    def freeze(self, worker):
        self.skip(2 * LEASE)
        member.history.write(Fault("freeze claimer", worker, now() - round(2 * LEASE * SECOND), now()))

    def verdict(self):
        notable = snapshot.save_tasks(self._folder, app._session.store)
        # What the store holds at the end is read past the breakage, which may lie only to readers.
        with dibs.Client(self.url, namespace="dibs") as client:
            member.history.write(*snapshot.closing_events(self._folder, client, notable))
        snapshot.save_facts(self._folder, snapshot.Facts("sqlite", balance=snapshot.balance(self.url)))
        return judge(self._folder).violations
