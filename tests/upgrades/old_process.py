"""Runs on the dibs of format 1. Each line of standard input names a method of `Commands`, with its arguments.

That code will never change, so its private names are safe to use here.
"""

import json
import sqlite3
import sys
import time
import traceback
from pathlib import Path

import psycopg
from dibs.records import Action, Bundle, Change, Exchange
from dibs.worker.ticker import Ticker
from msgspec.structs import replace

import dibs
from dibs.client import archive, moving
from tests.upgrades import program


class Commands:
    def __init__(self):
        self.apps, self.workers, self.idle = [], [], []

    def open(self, url, namespace, folder):
        self.place = url, namespace, folder
        self.app = self._new_app()

    def _new_app(self):
        self.apps.append(program.make_app(*self.place))
        return self.apps[-1]

    def close(self):
        self.stop_workers()
        while self.apps:
            self.apps.pop().close()

    def fill(self):
        self.filled = program.fill(self.app)
        return self.filled

    def suspend_trip(self):
        return program.suspend_trip(self.app)

    def fill_limits(self):
        return program.fill_limits(self.app)

    def report(self):
        return program.report(self.app.client, self.filled["ids"])

    def fire_schedule(self, days_ago):
        app = self._new_app()
        app._link.clock = lambda: round((time.time() - days_ago * program.DAY) * 1e6)
        Ticker(app).fire()

    def enqueue(self, name, labels):
        self.app.client.enqueue_many(dibs.NewTask(name, {"label": label}) for label in labels)

    def claim(self):
        claim = self.app.client.claim("a script", lease=program.DAY)
        return claim.task.id, claim.token

    def start_worker(self, name):
        self.workers.append(dibs.Worker(self.app, concurrency=4, name=name).__enter__())

    def begin_stopping_workers(self):
        for worker in self.workers:
            worker.stop()

    def stop_workers(self):
        while self.workers:
            self.workers.pop().__exit__()

    def die_as_a_worker(self, seconds):
        """Leave what a killed worker leaves: an announcement that nobody withdraws."""
        self.app._link.store.put_cell("worker", "killed 1", b'{"name":"killed"}', round(seconds * 1e6))

    def export(self, path):
        Path(path).write_text("".join(map(archive.write, moving.export(self.app._link))))

    def connect_idle_clients(self):
        """Each write gets a client of its own, so that none learns of the upgrade from another's error."""
        (self.record,) = self.app._link.store.get([self.filled["ids"]["last"]])
        self.idle.append({name: self._new_app().client for name in self._writes()})
        for client in self.idle[-1].values():
            client.count()
            client._link.timeout = 0.05

    def try_every_write(self):
        """Uses up one set of idle clients. Returns what happened to each write that dibs did not refuse."""
        clients, unrefused = self.idle.pop(), {}
        for name, write in self._writes().items():
            try:
                unrefused[name] = f"returned {write(clients[name])!r}"
            except dibs.DibsError:
                continue
            except Exception as error:
                unrefused[name] = f"raised {error!r}"
        return unrefused

    def _writes(self):
        ids = self.filled["ids"]
        held = ids["running"], self.filled["claims"]["running"]["token"]

        def change(action, label):
            return lambda c: c._link.store.change(Change(f"late{action}", action, [ids[label]]))

        writes = {
            "enqueue": lambda c: c.enqueue("late"),
            "enqueue with a key": lambda c: c.enqueue("late", key="late"),
            "enqueue with options": lambda c: c.enqueue("late", after=held[0], limit=program.PARTNER),
            "enqueue many": lambda c: c.enqueue_many(dibs.NewTask("late") for _ in range(200)),
            "claim": lambda c: c.claim(),
            "renew": lambda c: c.renew(*held, 5),
            "complete": lambda c: c.complete(*held),
            "fail": lambda c: c.fail(*held, "late"),
            "release": lambda c: c.release(*held),
            "maintain": lambda c: c._link.store.exchange(Exchange(upkeep=True, recover=True)),
            "cancel": change(Action.CANCEL, "delayed"),
            "replay": change(Action.REPLAY, "dead letter"),
            "purge": change(Action.DELETE, "cancelled"),
            "pause": lambda c: c.pause(),
            "resume": lambda c: c._link.store.pause("paused", "", False),
            "signal": lambda c: c.signal(ids["order"], "approval", "late"),
            "log": lambda c: c.log(held[0], "late"),
            "progress": lambda c: c._link.store.progress(*held, b"[1,2]"),
            "step": lambda c: c._link.store.save_step(*held, "step:late", b"1"),
            "gather": lambda c: c._link.store.watch(*held, [ids["delayed"]]),
            "announce": lambda c: c._link.store.put_cell("worker", "late", b'{"name":"late"}', 10**9),
            "import": lambda c: c._link.store.load([Bundle(replace(self.record, id="late"))]),
        }
        if not self.place[0].startswith("redis"):
            writes["atomic"] = lambda c: c._link.store.atomic(*held, "step:late", lambda _: (b"1", []), 5)
            writes["enqueue in a transaction"] = self._enqueue_in_a_transaction
        return writes

    def _enqueue_in_a_transaction(self, client):
        url = self.place[0]
        is_sqlite = url.startswith("sqlite")
        connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)
        try:
            with connection:
                return client.enqueue("late", connection=connection)
        finally:
            connection.close()


if __name__ == "__main__":
    commands = Commands()
    print(json.dumps({"value": dibs.__file__}), flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(commands, name)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), flush=True)
