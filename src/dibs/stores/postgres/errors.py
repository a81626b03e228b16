"""PostgreSQL's errors, as dibs reports them."""

from __future__ import annotations

import re

import psycopg

from dibs.errors import ConfigError, DibsError, InvalidTask, StoreFull, StoreUnavailable, TooLarge

DRIVER_ERRORS = (psycopg.Error, OSError)

# libpq gives no code for a refused connection.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|(database|role) \".*\" does not exist|"
    r"no such (database|user)|permission denied|not permitted to log in|invalid \S+ value|"
    r"does not support SSL|certificate",
    re.IGNORECASE,
)
# Errors from these files of the server share a code with values that are too large, but they pass:
# transaction ids have run out until a vacuum, or the NOTIFY queue is full.
_PASSING_LIMITS = ("varsup.c", "multixact.c", "async.c")


def code(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or ""


def lacks_namespace(error: BaseException) -> bool:
    return code(error) in ("42P01", "42883", "3F000")


def is_lock_timeout(error: BaseException) -> bool:
    return code(error) in ("55P03", "40P01")


def translate(error: BaseException, where: str) -> DibsError:
    state, message = code(error), _message(error)
    if state == "53100":
        return StoreFull(f"the disk of {where} is full; free some space ({message})")
    if state == "42501":
        return ConfigError(
            f"url: {where}: {message}; give the role a schema that it owns, and name that with ?schema="
        )
    if state.startswith(("28", "3D")) or (state in ("", "08P01") and _REFUSED.search(message)):
        return ConfigError(f"url: {where} refused the connection: {message}")
    if state in ("42P07", "42710", "42723", "42703"):
        return ConfigError(f"url: not a dibs database: {where} has other objects with its names ({message})")
    if state.startswith("54") and _source(error) not in _PASSING_LIMITS:
        return TooLarge(f"PostgreSQL cannot hold this: {message}")
    if state.startswith("22"):
        return InvalidTask(f"PostgreSQL cannot hold this: {message}")
    return StoreUnavailable(f"PostgreSQL failed: {message}")


def _message(error: BaseException) -> str:
    # Only the first part: the details can quote a task's data.
    message = (error.diag.message_primary if isinstance(error, psycopg.Error) else None) or str(error)
    return " ".join(message.split())


def _source(error: BaseException) -> str | None:
    """The server's source file that raised the error. Unlike the message, it is never translated."""
    return error.diag.source_file if isinstance(error, psycopg.Error) else None
