"""Reads that the client sends as plain SELECTs. Each returns one page, and reads only the columns asked for.

The installed functions cannot do this: they pass whole rows, and making a row value fetches every one of its
large columns. Here `octet_length` sizes a value without fetching it. "@name" is that object of the namespace.
"""

from __future__ import annotations

import re
from typing import Any

from psycopg import pq

from dibs.core.records import Record
from dibs.stores.contract import (
    BACKLOG_HEADS,
    BACKLOG_WINDOW,
    CHANGE_ROWS,
    PAGE_BYTES,
    PAGE_ROWS,
    ROW_BYTES,
    ROW_OVERHEAD,
)
from dibs.stores.postgres import wire
from dibs.stores.postgres.database import Database

# As in `call.sql`: a queue's statistics are always out of date, so the planner is left only the indexes.
_OFF = "seqscan bitmapscan sort hashjoin mergejoin material memoize"
_SETTINGS = "".join(f"SET LOCAL enable_{what} = off; " for what in _OFF.split()) + (
    "SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL extra_float_digits = 1; "
)
# True if the read must be preceded by a call: to admit tasks that a caller's transaction has committed,
# or to refuse a standby, whose answer may be old.
_NEEDS_A_CALL = """
    SELECT current_setting('transaction_read_only')::bool
        OR EXISTS (SELECT FROM @tasks WHERE place = 'arriving' AND wake_at IS NOT NULL),
        set_config('dibs.now', coalesce({clock}, @clock())::text, true),
        set_config('lock_timeout', '{patience}', true);
"""


def run(db: Database, select: str, shape: Any, *args: object) -> Any:
    """The JSON value of one of the expressions below, with `args` in place of $1, $2 and so on."""
    deadline, sql = db.deadline(), db.sql()

    def send() -> tuple[bool, bytes]:
        first = _NEEDS_A_CALL.format(clock=db.now() or "NULL", patience=db.patience(deadline))
        text = f"{_SETTINGS}{first} SELECT json_build_array(NULL, ({select}))"
        text = text.replace("@", f'"{sql.schema}".{db.prefix}__')
        with db.connection(deadline) as connection:
            # Statements that travel together cannot have parameters, so libpq quotes the arguments.
            literals = [_literal(pq.Escaping(connection.raw), arg) for arg in args]
            text = re.sub(r"(?<![\w$])\$(\d)", lambda place: literals[int(place[1]) - 1], text)
            checked, reply = connection.run(deadline, text)
        return checked[0] == b"t", reply[0] or b""

    needs_a_call, reply = send()
    if needs_a_call:
        db.call("limit_states", ("", 0), list, deadline)
        _, reply = send()
    return wire.decode(reply, shape)


def _literal(escaping: Any, value: Any) -> str:
    if value is None or isinstance(value, int):
        return "NULL" if value is None else str(value)
    quoted = escaping.escape_literal(wire.encode([value])).decode()
    if isinstance(value, str):
        return f"({quoted}::jsonb ->> 0)"
    return f"ARRAY(SELECT jsonb_array_elements_text({quoted}::jsonb -> 0))"


def _record(payload: str = "true", result: str = "true") -> str:
    """The task `t` as a Record. The arguments are the conditions for reading those two columns."""
    columns = {field: f"t.{field}" for field in Record.__struct_fields__} | {
        "place": "replace(t.place, 'arriving', 'blocked')",
        "wake_at": "CASE WHEN t.place <> 'arriving' THEN t.wake_at END",
        "after": "coalesce(t.parents, '{}')",
        "unique": "t.uniq",
        **{field: f"@base64(t.{field})" for field in ("progress", "error", "spec")},
        "result": f"CASE WHEN {result} THEN @base64(t.result) END",
        "payload": f"CASE WHEN {payload} THEN @base64(t.payload) ELSE '' END",
    }
    return "json_build_object({})".format(", ".join(f"'{key}', {value}" for key, value in columns.items()))


def _size(payload: str = "true", result: str = "true") -> str:
    """About how many bytes `_record` reads."""
    return f"""(
        octet_length(t.spec)::bigint + coalesce(octet_length(t.error), 0)
        + coalesce(octet_length(t.progress), 0) + coalesce(octet_length(t.limits::text), 0)
        + 40 * coalesce(cardinality(t.parents), 0)
        + CASE WHEN {payload} THEN octet_length(t.payload) ELSE 0 END
        + CASE WHEN {result} THEN coalesce(octet_length(t.result), 0) ELSE 0 END
    )"""


# A jsonb value has no cheap length, and it is stored compressed.
_STEP_SIZE = "octet_length(value) + 4 * pg_column_size(aliases)"
_ENTRY_SIZE = "coalesce(octet_length(data), 0)"
_STEPS_AND_ENTRIES_SIZE = f"""(
    (SELECT coalesce(sum({ROW_OVERHEAD} + {_STEP_SIZE}), 0) FROM @steps WHERE task = t.id)
    + (SELECT coalesce(sum({ROW_OVERHEAD} + {_ENTRY_SIZE}), 0) FROM @entries WHERE task = t.id)
)"""
_EDGES_IN = "(SELECT count(*) FROM @edges WHERE child = t.id)"


def _fitting(size: str, budget: int) -> str:
    """How many of `ids` it takes to reach the budget. The running sum stops there, so no more are read."""
    return f"""coalesce((
        SELECT n FROM (
            SELECT n, sum((SELECT {size} FROM @tasks t WHERE t.id = u.id)) OVER (ROWS UNBOUNDED PRECEDING)
            FROM unnest(ids) WITH ORDINALITY u(id, n)
        ) sums WHERE sum >= {budget} LIMIT 1
    ), cardinality(ids))::int"""


def _page(ids: str, item: str, size: str, joined: str = "") -> str:
    """A page of one item for each task `t` among the ids."""
    return f"""
        SELECT to_json(ARRAY(
            SELECT (SELECT {item} FROM @tasks t {joined} WHERE t.id = asked.id)
            FROM unnest(ids[:{_fitting(size, PAGE_BYTES)}]) asked(id)
        )) FROM (SELECT {ids} AS ids OFFSET 0) given
    """


def _rows(table: str, key: str, where: str, item: str, size: str, order: str) -> str:
    """A subquery with a page of a table's rows as `items`, and the key of the next row as `rest`."""
    return f"""(
        SELECT coalesce(json_agg({item} ORDER BY {order}) FILTER (WHERE fits), '[]') AS items,
            (min({key}) FILTER (WHERE NOT fits))::text AS rest
        FROM (
            SELECT *, row_number() OVER w <= {PAGE_ROWS} AND sum(size) OVER w - size < {PAGE_BYTES} AS fits
            FROM (SELECT *, {size} AS size FROM {table} WHERE {where} ORDER BY {key} LIMIT {PAGE_ROWS + 1}) r
            WINDOW w AS (ORDER BY {key})
        ) r
    )"""


def _steps(where: str) -> str:
    item = "json_build_array(name, @base64(value), at, aliases)"
    return _rows("@steps", "name", where, item, _STEP_SIZE, "at, name")


def _entries(where: str) -> str:
    item = "json_build_array(at, kind, @base64(data), attempt, worker, started_at, token)"
    return _rows("@entries", "n", where, item, _ENTRY_SIZE, "n")


def _ids_by_seq(lanes: str, bound: str, order: str, limit: str) -> str:
    """The ids of the first tasks in this order, merged from the index of each lane and status."""
    return f"""ARRAY(
        SELECT x.id FROM @figures() f, LATERAL (
            SELECT id, seq FROM @tasks
            WHERE @shelf(queue, name, status) = @shelf(f.queue, f.name, f.what)
                AND queue = f.queue AND name = f.name AND status = f.what AND seq > 0 AND {bound}
            ORDER BY seq {order} LIMIT {limit}
        ) x WHERE f.what NOT LIKE '+%' AND {lanes} ORDER BY x.seq {order} LIMIT {limit}
    )"""


_FIRST_PAGES = "'entries', e.items, 'more_entries', e.rest, 'steps', s.items, 'more_steps', s.rest"

# ids
STATUSES = "to_json(ARRAY(SELECT (SELECT status FROM @tasks WHERE id = u.id) FROM unnest($1) u(id)))"
# ids, whether to read payloads, whether to read results
GET = _page("$1", _record("$2", "$3"), _size("$2", "$3"))
# status, queue, name, before, limit, whether to read payloads and results
FIND = _page(
    _ids_by_seq(
        "coalesce(f.what = $1, true) AND coalesce(f.queue = $2, true) AND coalesce(f.name = $3, true)",
        "seq < coalesce($4, 9223372036854775807)",
        "DESC",
        "$5",
    ),
    _record("$6", "$6"),
    _size("$6", "$6"),
)
# task id, start
STEPS = f"SELECT json_build_array(@now(), items, rest) FROM {_steps('task = $1 AND name >= $2')} s"
HISTORY = f"SELECT json_build_array(items, rest) FROM {_entries('task = $1 AND n >= $2')} e"
# task id, step name
STEP_IS_EMPTY = "EXISTS (SELECT FROM @steps WHERE task = $1 AND name = $2 AND octet_length(value) = 0)"
# after, limit
DUMP = _page(
    _ids_by_seq("true", "seq > $1", "ASC", "$2"),
    f"json_build_object('record', {_record()}, 'gathered', @gathered(t.id), {_FIRST_PAGES})",
    f"{_size()} + {_STEPS_AND_ENTRIES_SIZE} + 40 * {_EDGES_IN}",
    joined=f", LATERAL {_entries('task = t.id')} e, LATERAL {_steps('task = t.id')} s",
)
# task id, whether to read payload, result and steps, whether to read the history
DETAIL = f"""
    SELECT json_build_object(
        'now', @now(), 'record', {_record("$2", "$2")}, {_FIRST_PAGES},
        'parents', ARRAY(
            SELECT json_build_array(x.id, x.name, x.status)
            FROM unnest(t.parents || @gathered(t.id)) WITH ORDINALITY u(parent, n),
                LATERAL (SELECT id, name, status FROM @tasks WHERE id = u.parent LIMIT 1) x
            ORDER BY array_position('{{failed,open,ok}}', @edge_state(x.status)), n LIMIT 100
        ),
        'dependents', ARRAY(
            SELECT (SELECT json_build_array(id, name, status) FROM @tasks WHERE id = c.child)
            FROM @children(t.id) c LIMIT 100
        ),
        'gauges', ARRAY(
            SELECT @limit_state_json(g) FROM jsonb_array_elements(t.limits) r,
                LATERAL (SELECT * FROM @limits WHERE key = r->>0 LIMIT 1) g
        ),
        'paused', EXISTS (SELECT FROM @paused(t.queue, t.name)),
        'ahead', (SELECT count(*) FROM (
            SELECT FROM (SELECT DISTINCT name FROM @lanes WHERE queue = t.queue AND t.place = 'ready') l,
            LATERAL (
                SELECT FROM @tasks WHERE queue = t.queue AND name = l.name AND place = 'ready'
                    AND (-priority, run_at, seq) < (-t.priority, t.run_at, t.seq)
                LIMIT 1000
            ) x LIMIT 1000
        ) ahead)
    ) FROM @tasks t, {_entries("task = $1 AND $3")} e, {_steps("task = $1 AND $2")} s WHERE t.id = $1
"""
_CHANGE_WORK = f"""
    1 + div({_size()} + CASE WHEN $2 THEN {_STEPS_AND_ENTRIES_SIZE} ELSE 0 END, {ROW_BYTES})
    + CASE WHEN $2 THEN greatest(cardinality(t.parents), {_EDGES_IN}) ELSE 0 END
"""
# How many of the ids one change may take. Arguments: ids, whether it touches their steps and edges.
CHANGEABLE = f"SELECT {_fitting(_CHANGE_WORK, CHANGE_ROWS)} FROM (SELECT $1 AS ids OFFSET 0) given"
# [queue, name, due time] of the first tasks behind limits. Each head is one probe of the index.
BEHIND_LIMITS = f"""
    WITH RECURSIVE heads AS (
        (
            SELECT gate, queue, name, place, -priority AS rank, run_at FROM @tasks WHERE gate IS NOT NULL
            ORDER BY 1, 2, 3, 4, 5, 6 LIMIT 1
        ) UNION ALL SELECT x.* FROM heads h, LATERAL (
            SELECT gate, queue, name, place, -priority, run_at FROM @tasks
            WHERE gate IS NOT NULL
                AND (gate, queue, name, place, -priority) > (h.gate, h.queue, h.name, h.place, h.rank)
            ORDER BY 1, 2, 3, 4, 5, 6 LIMIT 1
        ) x
    ), probed AS (SELECT * FROM heads LIMIT {BACKLOG_HEADS})
    SELECT to_json(ARRAY(
        SELECT json_build_array(queue, name, min(run_at)) FROM (
            SELECT queue, name, place, run_at FROM probed
            UNION ALL SELECT x.* FROM (SELECT DISTINCT queue, name FROM @lanes) l, LATERAL (
                SELECT queue, name, place, run_at FROM @tasks
                WHERE @shelf(queue, name, status) = @shelf(l.queue, l.name, 'queued')
                    AND queue = l.queue AND name = l.name AND status = 'queued' AND seq > 0
                ORDER BY seq LIMIT {BACKLOG_WINDOW}
            ) x WHERE (SELECT count(*) FROM probed) = {BACKLOG_HEADS}
        ) seen WHERE place = 'backlog' GROUP BY queue, name
    ))
"""
