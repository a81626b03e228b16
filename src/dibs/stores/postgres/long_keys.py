"""Limit keys and unique strings that are too long for an entry of a PostgreSQL index.

An entry holds about 2,700 bytes after compression, so only the server can say whether a long text fits. A
limit key reaches its index when the task comes due, inside a worker's exchange, which would fail as a whole.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

import msgspec

from dibs.core import codec
from dibs.core.model import TaskError
from dibs.core.records import InsertParams, Kind, Outcome, Record, Rule, Status
from dibs.core.validation import shown
from dibs.errors import TooLarge
from dibs.stores.postgres import failures, wire
from dibs.stores.postgres.database import Database

log = logging.getLogger("dibs.store")

# This many bytes of text fit in an entry of any index, without compression.
_ALWAYS_FITS = 2_600
_Group = tuple[list[str], str, str, list[Rule], str | None]


def check(db: Database, inserts: Sequence[InsertParams]) -> None:
    """Raise `TooLarge` if a draft has a text that will not fit."""
    for queue, name, limits, unique in {
        (
            insert_params.queue,
            insert_params.name,
            tuple(rule.key for rule in insert_params.limits or ()),
            insert_params.unique,
        )
        for insert_params in inserts
        if insert_params.limits or insert_params.unique
    }:
        if problem := _problem(db, queue, name, limits, unique):
            raise TooLarge(problem)


def storable(db: Database, outcome: Outcome) -> Outcome:
    """The outcome, or a dead letter in its place if it names a limit whose key will not fit."""
    keys = [rule.key for rule in outcome.limits or ()] + ([outcome.hold] if outcome.hold else [])
    task = db.call("get", ([outcome.id], True), list[Record | None])[0] if keys else None
    if not task or not (problem := _problem(db, task.queue, task.name, keys, None)):
        return outcome
    return Outcome(task.id, outcome.token, Kind.FAILED, Status.DEAD_LETTER, _report([task.id], problem))


def dead_letter_stored(db: Database) -> None:
    """End the stored tasks that have such a text. This reads every task, so call it only after a failure."""
    sql, deadline = db.sql(), db.deadline(10 * db.timeout)
    with db.connection(deadline) as connection:
        (found,) = connection.texts(deadline, sql["find_long_keys"], [b"%d" % _ALWAYS_FITS])
    for ids, queue, name, rules, unique in msgspec.json.decode(found, type=list[_Group]):
        if problem := _problem(db, queue, name, [rule.key for rule in rules], unique):
            request = wire.encode((db.now(), _report(ids, problem), ids))
            with db.connection(deadline) as connection:
                connection.run(deadline, sql["dead_letter"] % connection.literal(request))


def _problem(db: Database, queue: str, name: str, keys: Iterable[str], unique: str | None) -> str | None:
    remedy = (
        f"is over the {_ALWAYS_FITS:,} bytes that PostgreSQL can index; use a shorter one, or a hash of it"
    )
    for key in keys:
        if not _fits(db, "probe_limit_key", key, queue, name):
            return f"limit key: {shown(key)}, with its task's queue and name, {remedy}"
    if unique and not _fits(db, "probe_unique", unique):
        return f"unique: {shown(unique)} {remedy}"
    return None


def _fits(db: Database, probe: str, *texts: str) -> bool:
    params = [text.encode(errors="replace") for text in texts]
    if sum(map(len, params)) <= _ALWAYS_FITS:
        return True
    sql, deadline = db.sql(), db.deadline()
    with db.connection(deadline) as connection:
        connection.run(deadline, "BEGIN")
        try:
            connection.run(deadline, sql[probe], params)
            fits = True
        except failures.FAULTS as error:
            if not isinstance(failures.translate(error, ""), TooLarge):
                raise
            fits = False
        connection.run(deadline, "ROLLBACK")
    return fits


def _report(ids: list[str], problem: str) -> bytes:
    """Log the dead letters, and return their stored error."""
    for task_id in ids:
        log.error("task %s is a dead letter: %s", task_id, problem)
    return codec.encode_error(TaskError("TooLarge", problem))
