import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from dibs.core.exchange import Exchange
from dibs.core.writes import Write, WriteBatch
from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.postgres import scripts, wire
from dibs.stores.postgres.scripts import Statements
from dibs.stores.urls import prefix
from tests.stores.driver import Driver, token
from tests.support.postgres_server import private_folder, program, unprivileged
from tests.support.waiting import free_port, wait_until

PGBOUNCER = """
[databases]
postgres = host=127.0.0.1 port={server} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


@pytest.fixture
def admin(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def brief_generations(request):
    """Has all maintenance begin a generation, unless a parameter gives other constants."""
    brief = {"GENERATION_TIME": 0, "GENERATION_STARTS": 0}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in getattr(request, "param", brief).items():
            patch.setattr(scripts, name, value)
        scripts.functions.cache_clear()
        yield
    scripts.functions.cache_clear()


@pytest.fixture
def reach(namespace, clock):
    """Opens the test's namespace through any URL."""
    with ExitStack() as stack:

        def reach(url, timeout=30):
            store = open_store(Settings(url, namespace, timeout, clock))
            return Driver(stack.enter_context(closing(store)), clock)

        yield reach


@pytest.fixture
def named(namespace):
    """Fills in "@" as the store does."""
    return Statements("public", prefix(namespace)).fill


@pytest.fixture
def call(named, clock):
    """Makes one of the store's calls on a connection of the test's, and returns the reply as JSON text."""

    def call(connection, operation, lock_timeout=30_000, **args):
        params = operation, clock.now, lock_timeout, wire.encode(args).decode()
        return connection.execute(named("SELECT @call(%s, %s, %s, %s::jsonb)::text"), params).fetchone()[0]

    return call


@pytest.fixture
def uncommitted(q, url, call, background):
    """Makes one of the store's calls on a new connection, and returns that just short of its commit."""
    q.store.queue_counts()
    with ExitStack() as stack:

        def uncommitted(*inserts, operation=None, **args):
            """It is an enqueue if there are `inserts`, and an exchange if no `operation` is named."""
            if inserts:
                operation, args = operation or "enqueue", {"inserts": wire.inserts(inserts)}
            elif not operation:
                operation, args = "exchange", wire.exchange(Exchange(**args))
            connection = stack.enter_context(closing(psycopg.connect(url)))
            assert call(connection, operation, **args).startswith("[null")
            return connection

        yield uncommitted


@pytest.fixture
def holding(uncommitted):
    """Locks a task, as any call that is at work on it would, by adding a line to its history."""
    return lambda task_id: uncommitted(
        operation="write", batch=WriteBatch(token(), 1, [Write(task_id, None, lines=[b"line"])])
    )


@pytest.fixture
def overlap(background, until_blocked):
    """Starts a call while an `uncommitted` one is open, commits that, and returns the call's result."""

    def overlap(connection, function, *args, **options):
        until_blocked(started := background(function, *args, **options))
        connection.commit()
        return started.result()

    return overlap


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def together(background):
    def together(size, call):
        barrier = threading.Barrier(size, timeout=60)

        def race(n):
            barrier.wait()
            return call(n)

        return [future.result() for future in [background(race, n) for n in range(size)]]

    return together


@pytest.fixture
def until_blocked(admin):
    """Waits until a session waits for a lock, or the call has ended without doing so."""
    return lambda call: wait_until(
        lambda: call.done() or admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount
    )


@pytest.fixture
def role(admin, namespace, url):
    """The URL of a role that may log in, and no more."""
    admin.execute(f"CREATE ROLE {namespace} LOGIN PASSWORD 'hunter2'")
    admin.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    yield url.replace("postgres@", f"{namespace}:hunter2@")
    admin.execute(f"DROP OWNED BY {namespace} CASCADE; DROP ROLE {namespace}")


@pytest.fixture
def pooled(postgres_server):
    """The URL of a PgBouncer in transaction mode, with three connections to the server."""
    folder, port = private_folder(), free_port()
    (folder / "pgbouncer.ini").write_text(PGBOUNCER.format(server=postgres_server.port, port=port))
    process = subprocess.Popen([program("pgbouncer"), "-q", folder / "pgbouncer.ini"], **unprivileged())

    def ready():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(ready)
        yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)
