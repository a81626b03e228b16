"""What the store keeps about a Celery id, beside the tasks that have it.

One id can belong to several dibs tasks in turn, as after `Task.replace`. The first has `dibs_id(id)`, and
the id's note names the latest. The note also holds any state that no task can show: one that `update_state`
set, or that of a task which has not been sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import msgspec
from celery.utils.functional import maybe_list
from kombu.utils import json
from msgspec import Struct

import dibs
from dibs.client import admin
from dibs.contrib.celery.values import dibs_id

_KEEP = timedelta(days=30).total_seconds()


class Note(Struct, omit_defaults=True):
    task: str | None = None
    meta: Any = None  # Celery's record of the state, packed


class Notes:
    """Reads and writes the notes of one app."""

    def __init__(self, app: Any) -> None:
        self._app = app

    @property
    def _client(self) -> dibs.Client:
        client: dibs.Client = self._app.dibs.client
        return client

    def get(self, celery_id: object) -> Note:
        return self._get(f"task:{dibs_id(celery_id)}")

    def put(self, celery_id: object, note: Note) -> None:
        self._put(f"task:{dibs_id(celery_id)}", note, self._app.retention)

    def find(self, celery_id: object) -> tuple[dibs.Task | None, Note]:
        """Return the latest task that has this id, if one is kept, and the id's note."""
        note = self.get(celery_id)
        ids = dict.fromkeys([note.task or dibs_id(celery_id), dibs_id(celery_id)])
        kept = [task for task in self._client.get_many(ids) if task]
        return max(kept, key=lambda task: task.created_at, default=None), note

    def get_group(self, group_id: object) -> Any:
        return self._get(f"group:{dibs_id(group_id)}").meta

    def put_group(self, group_id: object, packed: Any) -> None:
        self._put(f"group:{dibs_id(group_id)}", Note(meta=packed), self._app.retention)

    def revoke(self, celery_id: object) -> None:
        self._put(f"revoked:{dibs_id(celery_id)}", Note(meta=True))

    def is_revoked(self, celery_id: object) -> bool:
        return bool(self._get(f"revoked:{dibs_id(celery_id)}").meta)

    def revoke_stamps(self, stamps: Mapping[str, Any]) -> None:
        for key in stamp_keys(stamps):
            self.revoke(key)

    def has_revoked_stamp(self, stamps: Mapping[str, Any]) -> bool:
        return any(map(self.is_revoked, stamp_keys(stamps)))

    def _get(self, key: str) -> Note:
        found = admin.get_value(self._client, f"celery:{key}")
        return msgspec.json.decode(found, type=Note) if found else Note()

    def _put(self, key: str, note: Note, keep: timedelta | float | None = None) -> None:
        seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep or _KEEP
        admin.put_value(self._client, f"celery:{key}", msgspec.json.encode(note), seconds)


def stamp_keys(stamps: Mapping[str, Any]) -> Iterator[str]:
    """Yield a string for each pair of a stamp's header and one of its values."""
    for header, values in stamps.items():
        for value in maybe_list(values) or ():
            yield json.dumps(["stamp", header, value], sort_keys=True)
