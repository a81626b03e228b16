"""PostgreSQL's errors, as dibs reports them."""

from __future__ import annotations

import re

import psycopg

from dibs.errors import ConfigError, DibsError, InvalidTask, StoreFull, StoreUnavailable, TooLarge

FAULTS = (psycopg.Error, OSError)

# libpq gives no code for a refused connection.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|(database|role) \".*\" does not exist|"
    r"no such (database|user)|permission denied|not permitted to log in|invalid \S+ value|"
    r"does not support SSL|certificate",
    re.IGNORECASE,
)
# These share a code with values that are too large, but say that transaction ids have run out until a vacuum.
_AWAITS_VACUUM = ("varsup.c", "multixact.c")


def code(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or ""


def lacks_namespace(error: BaseException) -> bool:
    return code(error) in ("42P01", "42883", "3F000")


def lost_a_wait(error: BaseException) -> bool:
    return code(error) in ("55P03", "40P01")


def cannot_notify(error: BaseException) -> bool:
    """The server's NOTIFY queue is full, and the transaction was rolled back."""
    return code(error) == "54000" and "NOTIFY" in _said(error)


def lacks_replica_identity(error: BaseException) -> bool:
    return code(error) == "55000" and _source(error) == "execReplication.c"


def unpublishable(remedy: str) -> str:
    return (
        "a publication includes tables of dibs that have no replica identity, so PostgreSQL refuses to "
        f"update them; as their owner, run: {' '.join(remedy.split())}"
    )


def translate(error: BaseException, where: str) -> DibsError:
    state, said = code(error), _said(error)
    if state == "53100":
        return StoreFull(f"the disk of {where} is full; free some space ({said})")
    if state == "42501":
        return ConfigError(
            f"url: {where}: {said}; give the role a schema that it owns, and name that with ?schema="
        )
    if state.startswith(("28", "3D")) or (state in ("", "08P01") and _REFUSED.search(said)):
        return ConfigError(f"url: {where} refused the connection: {said}")
    if state in ("42P07", "42710", "42723", "42703"):
        return ConfigError(f"url: not a dibs database: {where} has other objects with its names ({said})")
    if state.startswith("54") and not cannot_notify(error) and _source(error) not in _AWAITS_VACUUM:
        return TooLarge(f"PostgreSQL cannot hold this: {said}")
    if state.startswith("22"):
        return InvalidTask(f"PostgreSQL cannot hold this: {said}")
    return StoreUnavailable(f"PostgreSQL failed: {said}")


def _said(error: BaseException) -> str:
    # Only the first part: the details can quote a task's data.
    said = (error.diag.message_primary if isinstance(error, psycopg.Error) else None) or str(error)
    return " ".join(said.split())


def _source(error: BaseException) -> str | None:
    """The server's source file that raised the error. Unlike the message, it is never translated."""
    return error.diag.source_file if isinstance(error, psycopg.Error) else None
