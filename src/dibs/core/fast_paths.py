"""Which tasks a store may handle on its fast paths.

Each choice is made from an allow-list of the fields of `InsertParams`. A field that is added later is on
no list, so a task that sets it takes the general path until someone decides otherwise here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from operator import attrgetter

from msgspec.structs import fields

from dibs.core.records import InsertParams, Record

# A fast insert stores these as they are, and makes the task ready at once.
FAST_INSERT_FIELDS = frozenset(
    {"id", "name", "queue", "payload", "spec", "priority", "max_attempts", "keep", "digest", "origin"}
)
# A task has these when a handler spawns it or declares a hook. They have no bearing on when it starts.
RUN_FIELDS = frozenset({"spawned_by", "labels", "on_failure"})
# A task with these is ready at once too, in a group other than that of its lane's plain tasks.
GROUP_FIELDS = frozenset({"fair", "fair_hash", "limits", "cost"})
# With these, a task can still be claimed and completed together with others, without a look at any other row.
PLAIN_FIELDS = FAST_INSERT_FIELDS | {
    *("delay", "run_at", "expires", "unique", "cost", "runs_after_failure", "fair", "fair_hash"),
    *RUN_FIELDS,
    *("quiet", "max_wait"),  # These mean nothing without `debounce`.
}


def _sets_only(allowed: Collection[str]) -> Callable[[InsertParams | Record], bool]:
    others = [field for field in fields(InsertParams) if field.name not in allowed]
    read, defaults = attrgetter(*(field.name for field in others)), tuple(field.default for field in others)
    return lambda task: bool(read(task) == defaults)


# Whether a store may insert the task on its fast path.
allows_fast_insert: Callable[[InsertParams], bool] = _sets_only(FAST_INSERT_FIELDS)
# The same, for a store whose fast insert also writes labels, and joins groups and limits.
allows_fast_insert_with_labels: Callable[[InsertParams], bool] = _sets_only(
    FAST_INSERT_FIELDS | GROUP_FIELDS | {"labels"}
)
# The same, for a store whose fast insert also writes links and labels, and joins groups and limits.
allows_fast_insert_in_group: Callable[[InsertParams], bool] = _sets_only(
    FAST_INSERT_FIELDS | RUN_FIELDS | GROUP_FIELDS
)

# Whether a store may claim and complete the task on its fast paths. The store keeps the answer with the task,
# and withdraws it if the task later gains a limit. It must also check that no other task waits for this one.
is_plain = _sets_only(PLAIN_FIELDS)
