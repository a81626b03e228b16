"""Converting table rows to records, and back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import astuple

from dibs.core.exchange import Job
from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    RUN_BUCKETS,
    Entry,
    Hook,
    Kind,
    Permit,
    Place,
    Record,
    Rule,
    Status,
    Step,
    Wait,
)

_STATUS = {status.value: status for status in Status}
_PLACE = {place.value: place for place in Place}
_AT = {field: index for index, field in enumerate(Record.__struct_fields__)}
_read_json = msgspec.json.Decoder().decode
_read_ids = msgspec.json.Decoder(tuple[str, ...]).decode
_read_rules = msgspec.json.Decoder(tuple[Rule, ...]).decode

# The fields of a record that are stored as JSON, or as NULL if they are empty. Each has its decoder.
_JSON_FIELDS = {
    "labels": _read_ids,
    "on_failure": msgspec.json.Decoder(Hook).decode,
    "wait": msgspec.json.Decoder(Wait).decode,
    "wanted": msgspec.json.Decoder(Permit).decode,
    "permits": msgspec.json.Decoder(tuple[Permit, ...]).decode,
}
_BOOLEAN_FIELDS = ("runs_after_failure", "order_skips_dead", "suspect", "replayed", "cancels_spawned")

to_permits = msgspec.json.Decoder(tuple[Permit, ...]).decode
to_rule = msgspec.json.Decoder(Rule).decode
split_group_key = msgspec.json.Decoder(tuple[int, str, str, list[str]]).decode

# The counters of a lane, in the order in which the statement `lanes` returns them.
_TOTALS = ("started", "wait_time", "completed", "run_time", "retried", "dead_letter", "recovered", "stale")
RUN_TOTALS = [f"total_run_le_{index}" for index in range(len(RUN_BUCKETS) + 1)]
COUNTERS = (*_STATUS, "timers", *(f"total_{name}" for name in _TOTALS), *RUN_TOTALS)

pack = msgspec.json.encode

# The sqlite3 module looks for an adapter for each value that is not exactly an int, a float, a str or a
# bytearray, which takes several times as long as binding it. So rows that are written in bulk use these two
# in place of bytes and None. SQLite stores a NaN as NULL.
as_blob = bytearray
NULL = math.nan


def as_json(values: object) -> str:
    """A list or a dict as the text that `json_each` takes."""
    return pack(values).decode()


def blob_or_null(value: bytes | None) -> object:
    return NULL if value is None else as_blob(value)


def blob(value: object) -> bytes:
    # A column edited by hand may hold text or a number; it is for the codec to refuse that, not the store.
    return value if type(value) is bytes else str(value).encode()


def ids(column: bytes | str | None) -> tuple[str, ...]:
    return _read_ids(column) if column else ()


def group_key(fair_hash: int, queue: str, name: str, limit_keys: list[str]) -> str:
    """The hash comes first, so that groups which take their turns together are stored together."""
    return pack((fair_hash, queue, name, sorted(limit_keys))).decode()


def rule_keys(column: bytes | str | None) -> list[str]:
    return [rule.key for rule in _read_rules(column)] if column else []


def rules_column(limits: tuple[Rule, ...] | None) -> bytes | None:
    return None if limits is None else pack(limits)


def to_record(row: tuple[Any, ...]) -> Record:
    record = Record(*row)
    record.status = _STATUS[record.status]
    record.place = _PLACE[record.place]
    record.after = ids(row[_AT["after"]])
    if record.limits is not None:
        record.limits = _read_rules(row[_AT["limits"]])
    record.runs_after_failure = bool(record.runs_after_failure)
    record.order_skips_dead = bool(record.order_skips_dead)
    record.suspect = bool(record.suspect)
    record.replayed = bool(record.replayed)
    record.cancels_spawned = bool(record.cancels_spawned)
    record.labels = record.permits = ()
    for field, decode in _JSON_FIELDS.items():
        if column := row[_AT[field]]:
            setattr(record, field, decode(column))
    record.payload = blob(record.payload)
    record.spec = blob(record.spec)
    return record


def from_buffer(row: tuple[Any, ...]) -> Record:
    task_id, seq, name, queue, priority, at, max_attempts, keep, digest, origin, spec, payload = row
    return Record(
        *(task_id, seq, name, queue, Status.QUEUED, Place.READY, priority, at, at),
        max_attempts=max_attempts,
        keep=keep,
        digest=digest,
        origin=origin,
        spec=blob(spec),
        payload=blob(payload),
    )


def to_job(task: Record, *, has_steps: bool) -> Job:
    """The job of a task that is running."""
    return Job(
        id=task.id,
        token=task.token or "",
        fence=task.fence,
        name=task.name,
        queue=task.queue,
        payload=task.payload,
        spec=task.spec,
        attempt=task.attempts,
        max_attempts=task.max_attempts or DEFAULT_MAX_ATTEMPTS,
        after=task.after,
        suspect=task.suspect,
        has_no_limits=task.limits is None,
        cost=task.cost,
        has_steps=has_steps,
        fair=task.fair,
        order=task.order,
        debounce=task.debounce,
    )


def fill_in_job(job: Job, column: str, cost: float) -> Status:
    """Set the fields that the last column of `jobs` holds. Returns the status that the task had."""
    status, attempts, parents, suspect, no_limits, job.fair, job.order, job.debounce = _read_json(column)
    job.attempt, job.after, job.cost = attempts + 1, ids(parents), cost
    job.suspect, job.has_no_limits = bool(suspect), bool(no_limits)
    return _STATUS[status]


def size(record: Record | None) -> int:
    """About how many bytes the task holds."""
    if record is None:
        return 0
    values = (record.payload, record.result, record.spec, record.error, record.progress)
    own = sum([len(value) for value in values if type(value) is bytes])
    return own + sum(map(len, record.after)) + sum([len(rule.key) for rule in record.limits or ()])


def to_row(task: Record) -> list[Any]:
    """The parameters of `insert_task`."""
    row = [NULL if value is None else value for value in astuple(task)]
    for at, convert in _CONVERSIONS:
        row[at] = convert(row[at])
    return row


def _json_column(value: object) -> object:
    return as_json(value) if value and value is not NULL else NULL


_CONVERSIONS: list[tuple[int, Callable[[Any], object]]] = [
    *((_AT[field], str) for field in ("status", "place")),
    *((_AT[field], int) for field in _BOOLEAN_FIELDS),
    *((_AT[field], as_blob) for field in ("spec", "payload")),
    *((_AT[field], _json_column) for field in _JSON_FIELDS),
    (_AT["after"], lambda after: pack(after) if after else NULL),
    (_AT["limits"], lambda limits: limits if limits is NULL else as_blob(pack(limits))),
]


def changed_columns(task: Record) -> list[Any]:
    """The parameters of `save_task`."""
    row = (
        *(str(task.status), str(task.place), task.run_at, task.wake_at, task.started_at, task.finished_at),
        *(task.attempts, task.claims, task.worker, task.token, task.open_edges, task.failed_edges),
        *(task.awaits, task.stopped_by, rules_column(task.limits), task.gate, +task.suspect, +task.replayed),
        *(task.progress, task.error, task.result, task.order_position, task.debounce_position),
        *(+task.cancels_spawned, _json_column(task.wait), _json_column(task.wanted)),
        *(_json_column(task.permits), task.seq),
    )
    return [NULL if value is None else value for value in row]


def to_entry(row: tuple[Any, ...]) -> Entry:
    return Entry(row[0], Kind(row[1]), *row[2:])


def to_steps(packed: str) -> list[Step]:
    """Read the reply to `small_steps`."""
    unhex, no_aliases = bytes.fromhex, b"{}".hex().upper()
    return [
        Step(
            name,
            unhex(value),
            at,
            {} if ids == no_aliases else msgspec.json.decode(unhex(ids)),
            unhex(info),
            position,
        )
        for name, value, at, ids, info, position in msgspec.json.decode(packed)
    ]


def to_step(row: tuple[Any, ...]) -> Step:
    return Step(row[0], row[1], row[2], msgspec.json.decode(row[3]), row[4], row[5])
