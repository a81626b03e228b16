"""One run: set up the hosts and the store, conduct the fleet, keep the evidence and judge it."""

import contextlib
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import dibs
from tests.chaos import fleet, snapshot
from tests.chaos.clock import SharedClock
from tests.chaos.conductor import Conductor, Stage
from tests.chaos.history import SERVER, History
from tests.chaos.network import Network
from tests.chaos.report import judge
from tests.support.postgres_server import DURABLE, PostgresServer
from tests.support.redis_server import RedisServer
from tests.support.wall_clock import WallClock

STORES = ["sqlite", "redis", "postgres"]
# Each crash replays what was logged since the last rewrite, which by default may be as much as all before it.
_REDIS = ("--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "25")
_REDIS += ("--jemalloc-bg-thread", "no")  # It sleeps until a wall time, so it would spin after a step back.
# Each crash resets autovacuum's timer and its counts, and one comes more often than its default minute.
_POSTGRES = (*DURABLE, "autovacuum_naptime=10s")


class ResolvedOptions(NamedTuple):
    store: str
    tasks: int
    faults: int
    seed: int
    partitions: bool = True
    unguarded: bool = False
    batches: int | None = None


def run(options, folder, say=lambda line: None):
    """Return the `Report`. `say` is given a line of progress now and then."""
    began, folder = time.monotonic(), Path(folder)
    facts = snapshot.Facts(options.store)
    with _stage(options, folder) as stage:
        try:
            with contextlib.ExitStack() as stack:
                Conductor(options, stage, stack, say).conduct(facts.faults)
        except Exception as error:
            facts.failure = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
            say(f"The run broke off: {facts.failure}")
        facts.partitions = _describe_partitions(stage)
        say("Saving the store's tasks")
        _save(stage, facts, began)
    say("Checking")
    return judge(folder)


@contextlib.contextmanager
def _stage(options, folder):
    with contextlib.ExitStack() as stack:
        network = server = None
        if options.partitions and options.store != "sqlite":
            network = stack.enter_context(Network(fleet.SEATS))
            stack.enter_context(network.visiting(SERVER))
        clock = stack.enter_context(
            SharedClock() if sys.platform == "linux" else WallClock(options.store == "redis")
        )
        if options.store == "redis":
            server = stack.enter_context(RedisServer(folder / "redis", *_REDIS, clock=clock))
        elif options.store == "postgres":
            server = stack.enter_context(PostgresServer(folder / "postgres", *_POSTGRES, clock=clock))
        url = server.url if server else f"sqlite:///{folder}/queue.db"
        client = stack.enter_context(dibs.Client(url, namespace="dibs", timeout=fleet.PATIENCE))
        client.stats()
        if options.store != "redis":
            snapshot.make_tables(url)
        yield Stage(folder, url, server, clock, network, client)


def _describe_partitions(stage):
    if stage.network:
        return f"{stage.network.dropped:,} packets dropped between test hosts"
    return "NOT TESTED" if stage.server else "none, since SQLite has no network"


def _save(stage, facts, began):
    """The facts are written twice, so that the tasks can be checked even if a later read fails."""
    snapshot.save_facts(stage.folder, facts)
    if stage.server and (stage.server.process is None or stage.server.process.poll() is not None):
        stage.server.start()
    notable = snapshot.save_tasks(stage.folder, stage.client._session.store)
    with contextlib.closing(History(stage.folder)) as history:
        for event in snapshot.closing_events(stage.folder, stage.client, notable):
            history.write(event)
    facts.balance = None if facts.store == "redis" else snapshot.balance(stage.url)
    facts.seconds = time.monotonic() - began
    snapshot.save_facts(stage.folder, facts)
