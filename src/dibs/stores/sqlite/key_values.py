"""Small shared values, such as workers' announcements and schedules."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core.key_values import KeyValue, KeyValuePage, KeyValueQuery, KeyValueWrite
from dibs.core.records import InsertParams
from dibs.stores.batching import fitting
from dibs.stores.contract import PAGE_BYTES, PAGE_ROWS
from dibs.stores.sqlite import wire
from dibs.stores.sqlite.enqueue import enqueue
from dibs.stores.sqlite.tx import Tx

_NEVER = 2**62  # the time of expiry of an entry that has none


def read(tx: Tx, query: KeyValueQuery) -> KeyValuePage:
    limit, next_due = min(query.limit, PAGE_ROWS), None
    # One more than the limit is found, to learn whether any is left over.
    if query.names is not None:
        found = tx.all("named_key_values", query.kind, tx.now, wire.as_json(query.names), limit + 1)
    elif query.due:
        found = tx.all("due_key_values", query.kind, tx.now, limit + 1)
        next_due = tx.value("next_key_value_due", query.kind, tx.now)
    else:
        found = tx.all("key_values_after", query.kind, tx.now, query.after, limit + 1)
    count = fitting((size for _, size in found[:limit]), PAGE_BYTES)
    rows = tx.all("key_values_by_rowid", wire.as_json([rowid for rowid, _ in found[:count]]))
    return KeyValuePage(tx.now, [KeyValue(*row) for row in rows], count < len(found), next_due)


def write(tx: Tx, writes: Sequence[KeyValueWrite]) -> list[bool]:
    made: list[bool] = []
    inserts: list[InsertParams] = []
    for one in writes:
        if one.request and (receipt := tx.receipt(f"key_value:{one.request}")):
            made.append(receipt == b"made")
            continue
        version = tx.value("key_value_version", one.kind, one.name, tx.now) or 0
        is_resend = version == one.version
        made.append(is_resend or one.expect in (None, version))
        if made[-1] and not is_resend:
            _change(tx, one)
            inserts += one.inserts
        if one.request:
            tx.put_receipt(f"key_value:{one.request}", b"made" if made[-1] else b"refused")
    if inserts:
        enqueue(tx, inserts)
    return made


def _change(tx: Tx, one: KeyValueWrite) -> None:
    if one.value is None:
        tx.run("delete_key_value", one.kind, one.name)
    else:
        expires_at = _NEVER if one.ttl is None else tx.now + one.ttl
        tx.run("put_key_value", one.kind, one.name, one.version, tx.now, expires_at, one.value, one.due_at)
