"""An empty store for each measurement."""

import contextlib
import re
import secrets
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.environments import Failed, output, program
from benchmarks.processes import server_cpu
from benchmarks.resp import Counter
from tests.support.postgres_server import DURABLE, PostgresServer
from tests.support.redis_server import RedisServer, locate

# Takes back what the tests' server changes.
_STOCK = (*DURABLE, "max_connections=100", "dynamic_shared_memory_type=posix")


class Place(NamedTuple):
    url: str
    size: Callable[[], int]  # bytes in use
    rest: Callable[[], object] = lambda: None  # does now what the server would soon do after a large fill
    cpu: Callable[[], float] = lambda: 0  # seconds that the server has used
    pid: int | None = None  # the server's
    disk: Callable[[], int] | None = None  # bytes that it takes up, if that is more than `size`


class Servers:
    """Starts each server when it is first wanted, and adds its version to `versions`."""

    def __init__(self, versions: dict[str, str]) -> None:
        self._versions = versions
        self._undo = contextlib.ExitStack()
        self._templates: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def fresh(self, store: str, template: str = "template1") -> Iterator[Place]:
        if store == "postgres":
            with self._postgres(template) as place:
                yield place
        else:
            kind = self._redis if store == "redis" else self._sqlite
            with tempfile.TemporaryDirectory(prefix="dibs-store-") as folder, kind(Path(folder)) as place:
                yield place

    def template(self, name: str, prepare: Callable[[str], object]) -> str:
        """A PostgreSQL database to copy, prepared once, since some schemas take seconds to install."""
        if name not in self._templates:
            _sql(self._cluster.url, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)", f"CREATE DATABASE {name}")
            prepare(self._url(name))
            self._templates.add(name)
        return name

    @contextlib.contextmanager
    def _redis(self, folder: Path) -> Iterator[Place]:
        if "Redis" not in self._versions:
            program("redis-server", "redis-server")
            self._note("Redis", locate("redis-server"))
        with RedisServer(folder) as server, contextlib.closing(Counter(server.url)) as counter:
            pid = server.process.pid
            yield Place(server.url, counter.memory, cpu=lambda: server_cpu(pid), pid=pid)

    @contextlib.contextmanager
    def _sqlite(self, folder: Path) -> Iterator[Place]:
        path = folder / "queue.db"

        def size() -> int:
            pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
            with contextlib.closing(sqlite3.connect(path)) as db:
                return db.execute(
                    f"SELECT (page_count - freelist_count) * page_size FROM {pages}"
                ).fetchone()[0]

        yield Place(
            f"sqlite:///{path}", size, disk=lambda: sum(file.stat().st_size for file in folder.iterdir())
        )

    @contextlib.contextmanager
    def _postgres(self, template: str) -> Iterator[Place]:
        name, admin = f"b{secrets.token_hex(6)}", self._cluster.url
        url = self._url(name)
        # The checkpoint keeps one contender's unwritten pages from being paid for by the next.
        _sql(admin, f"CREATE DATABASE {name} TEMPLATE {template}", "CHECKPOINT")
        try:
            yield Place(
                url,
                lambda: int(_sql(url, "SELECT pg_database_size(current_database())")),
                lambda: _sql(url, "VACUUM ANALYZE", "CHECKPOINT"),
                lambda: server_cpu(self._cluster.process.pid),
                self._cluster.process.pid,
            )
        finally:
            _sql(admin, f"DROP DATABASE {name} WITH (FORCE)")

    @cached_property
    def _cluster(self) -> PostgresServer:
        self._note("PostgreSQL", program("postgres", "postgresql"))
        folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="dibs-log-"))
        return self._undo.enter_context(PostgresServer(folder, *_STOCK))

    def _url(self, database: str) -> str:
        return f"{self._cluster.url.rpartition('/')[0]}/{database}"

    def _note(self, name: str, path: str) -> None:
        self._versions[name] = re.findall(r"\d+(?:\.\d+)+", output(path, "--version"))[0]


@contextlib.contextmanager
def long_transaction(url: str) -> Iterator[None]:
    """Hold a snapshot and a transaction id in a PostgreSQL database, as a slow report or migration does."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*_psql(), url], text=True, **pipes) as session:
        print(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id();",
            file=session.stdin,
            flush=True,
        )
        if not session.stdout.readline():
            raise Failed("the long transaction did not begin")
        yield
        session.communicate("COMMIT;")
        if session.returncode:
            raise Failed("the long transaction ended early")


def _psql() -> list[str]:
    path = Path(program("postgres", "postgresql")).resolve().with_name("psql")
    return [str(path), "-XAtq", "--set=ON_ERROR_STOP=1"]


def _sql(url: str, *statements: str) -> str:
    return output(*_psql(), *(f"--command={text}" for text in statements), url)
