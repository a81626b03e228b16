"""Failure hooks: the task that is enqueued in the transaction that makes a dead letter."""

from __future__ import annotations

import logging
import secrets

import msgspec

from dibs.core.hooks import HOOKS, failure_payload
from dibs.core.records import Hook, InsertParams, Record
from dibs.stores.sqlite.enqueue import insert
from dibs.stores.sqlite.tx import Tx

log = logging.getLogger("dibs.store")


def enqueue_for(tx: Tx, dead: Record) -> None:
    if hook := dead.on_failure or _hook_of_handler(tx, dead.name):
        params = InsertParams(secrets.token_hex(16), hook.name, hook.queue, failure_payload(dead))
        params.priority, params.fair, params.fair_hash = hook.priority, dead.fair, dead.fair_hash
        insert(tx, params)


def _hook_of_handler(tx: Tx, name: str) -> Hook | None:
    entry = tx.value("key_value", HOOKS, name, tx.now)
    try:
        return msgspec.json.decode(entry, type=Hook) if entry else None
    except msgspec.DecodeError as error:
        # Raising would keep this outcome, and all that are sent with it, from ever being recorded.
        log.warning(
            "the failure hook that is stored for %r cannot be read, so none is enqueued: %s", name, error
        )
        return None
