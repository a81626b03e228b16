"""Bulk changes, which may outlast the request that began them.

Progress is kept in the store, so any server of the namespace can show it. A form that is sent again has the
same id, and so joins the first change and does not start another.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

import msgspec

from dibs import Client, DibsError
from dibs.client import admin

_KEEP = 86_400
# A change that ends within this many seconds needs no progress page.
_WAIT = 1.0
_REPORT_INTERVAL = 0.5
_STALLED_AFTER = 60


class BulkChange(msgspec.Struct):
    action: str
    owner: str  # identifies the request that runs it
    reported_at: float
    progress: admin.BulkProgress = admin.BulkProgress()
    finished: bool = False
    failure: str | None = None

    @property
    def stalled(self) -> bool:
        return not self.finished and time.time() - self.reported_at > _STALLED_AFTER

    @property
    def succeeded(self) -> bool:
        """Whether it has ended, having changed some tasks and left none that matched."""
        return self.finished and self.progress.changed > 0 and not (self.progress.refused or self.failure)


def find(client: Client, change_id: str) -> BulkChange | None:
    data = admin.get_value(client, f"bulk change {change_id}")
    return None if data is None else msgspec.json.decode(data, type=BulkChange)


def start(
    client: Client, change_id: str, action: str, batches: Iterator[admin.BulkProgress]
) -> BulkChange | None:
    """Run the change in the background, unless it has been started already. Return how far it has got."""
    change = BulkChange(action, secrets.token_hex(8), time.time())
    _save(client, change_id, change, replace=False)
    stored = find(client, change_id)
    if stored is None or stored.owner != change.owner:
        return stored
    thread = threading.Thread(
        target=_run, args=(client, change_id, change, batches), name="dibs-bulk-change", daemon=True
    )
    thread.start()
    thread.join(_WAIT)
    return change


def _run(client: Client, change_id: str, change: BulkChange, batches: Iterator[admin.BulkProgress]) -> None:
    try:
        for progress in batches:
            change.progress = progress
            if time.time() - change.reported_at >= _REPORT_INTERVAL:
                _save(client, change_id, change)
    except Exception as error:
        change.failure = str(error) or type(error).__name__
    change.finished = True
    # If the store is down, the page will say that the change has stopped reporting.
    with contextlib.suppress(DibsError):
        _save(client, change_id, change)


def _save(client: Client, change_id: str, change: BulkChange, replace: bool = True) -> None:
    change.reported_at = time.time()
    admin.put_value(client, f"bulk change {change_id}", msgspec.json.encode(change), _KEEP, replace=replace)
