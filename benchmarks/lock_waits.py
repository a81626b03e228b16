"""Sample what PostgreSQL's sessions wait for while four workers drain it, for each version of dibs.

Each worker has its own queue and its own limits, so a wait for another worker is one that it need not have.
A version is a git revision, or a folder that holds the package, such as src.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import psycopg
from psycopg import sql

from benchmarks.compare import source_of
from benchmarks.rig import Options, Rig
from benchmarks.scheduling import contender, template
from benchmarks.servers import Servers
from tests.support.format_one import COMMIT

WORKERS = 4
ROWS = ["plain", "retries", "timers", "tenants", "full-tenants", "parents"]
KINDS = ["the namespace's lock", "another advisory lock", "a row or a key", "another lock"]

# One row for each session that is in a call, with the lock that it waits for, if any.
_SESSIONS = """
SELECT wanted.locktype, wanted.classid::bigint << 32 | wanted.objid::bigint
FROM pg_stat_activity AS session
LEFT JOIN pg_locks AS wanted ON wanted.pid = session.pid AND NOT wanted.granted
WHERE session.datname = current_database() AND session.backend_type = 'client backend'
    AND session.state = 'active' AND session.pid <> pg_backend_pid()
"""
_KEY_FUNCTION = """
SELECT nspname, proname FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
WHERE proname ~ 'lock_key' AND prorettype = 'bigint'::regtype
"""


def namespace_key(connection: psycopg.Connection) -> int:
    """Ask the installed version for the key that an advisory lock on the whole namespace would have."""
    [function] = connection.execute(_KEY_FUNCTION).fetchall()
    return connection.execute(sql.SQL("SELECT {}('namespace')").format(sql.Identifier(*function))).fetchone()[
        0
    ]


def kind_of(lock_type: str | None, is_namespace: bool) -> str | None:
    if lock_type == "advisory":
        return KINDS[0] if is_namespace else KINDS[1]
    return lock_type and (KINDS[2] if lock_type in ("transactionid", "tuple") else KINDS[3])


def sample(workload: str, url: str, options: Options, size: int, shared: bool) -> tuple[float, Counter]:
    """Return the tasks a second, and how often a busy session was seen waiting for each kind, or for None."""
    seen: Counter[str | None] = Counter()
    with (
        Rig(contender("postgres", workload), url, options) as rig,
        psycopg.connect(url, autocommit=True) as db,
    ):
        total = 0
        for number in range(WORKERS):
            queue = None if shared else f"own{number}"
            rig.start_worker("--queue", queue or "default")
            total += rig.ask("store", size, queue)[0]
        rig.await_marks("ready", WORKERS)
        key = namespace_key(db)

        def look() -> bool:
            for _ in range(20):
                time.sleep(0.005)
                seen.update(kind_of(lock_type, wanted == key) for lock_type, wanted in db.execute(_SESSIONS))
            return rig.ask("completed") == total

        began = rig.ask("go")
        rig.until(look, f"the wait for {total:,} completed tasks", 0)
        return total / (time.time() - began), seen


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lock_waits", description=__doc__)
    parser.add_argument("versions", nargs="*", default=[COMMIT, "src"], help=f"({COMMIT} src)")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, help="rows")
    parser.add_argument("--size", type=int, default=4_000, help="tasks for each worker (4,000)")
    parser.add_argument("--shared", action="store_true", help="give all workers the same queue and limits")
    arguments = parser.parse_args()

    print("The share of samples in which a session that was in a call waited for each kind of lock.\n")
    print(f"| workload | version | tasks/s | samples | {' | '.join(KINDS)} |")
    print("| --- " * (4 + len(KINDS)) + "|")
    with tempfile.TemporaryDirectory(prefix="dibs-versions-") as folder, Servers({}) as servers:
        sources = [source_of(one, Path(folder, str(n))) for n, one in enumerate(arguments.versions)]
        for row in arguments.only:
            for n, version in enumerate(arguments.versions):
                options = Options(1, scale=1, timeout=300, here=True, source=sources[n])
                with servers.fresh(
                    "postgres", template(servers, "postgres", options, f"version{n}")
                ) as place:
                    rate, seen = sample(row, place.url, options, arguments.size, arguments.shared)
                shares = " | ".join(f"{seen[kind] / max(seen.total(), 1):.1%}" for kind in KINDS)
                print(f"| {row} | {version} | {rate:,.0f} | {seen.total():,} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
