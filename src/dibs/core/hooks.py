"""The payload of a failure hook's task. The stores' Lua and SQL repeat this."""

from __future__ import annotations

import msgspec

from dibs.core.records import DAY, LOST, Record

HOOKS = "hook"  # the kind of the key-value entries that hold each handler's hook
KEEP_HOOKS = 3_650 * DAY
# What `LOST` stands for, as the JSON of a `TaskError`.
LOST_AS_JSON = (
    b'{"type":"LeaseExpired",'
    b'"message":"its worker stopped renewing the lease: it crashed, froze or was cut off"}'
)


def failure_payload(dead: Record) -> bytes:
    """Return the payload for this dead letter's hook."""
    error = LOST_AS_JSON if dead.error in (None, LOST) else dead.error
    return b'{"failure":{"task_id":"%b","name":%b,"payload":%b,"error":%b}}' % (
        dead.id.encode(),
        msgspec.json.encode(dead.name),
        dead.payload,
        error,
    )
