"""Labels: an index from a string to the tasks that have it. indexes.py adds the label `BLOCKING`."""

from __future__ import annotations

from dibs.core.records import Record
from dibs.stores.sqlite.tx import Tx


def add(tx: Tx, task: Record) -> None:
    tx.many("add_to_labels", [(label, task.seq) for label in task.labels])


def newest(tx: Tx, label: str, before: int, limit: int) -> list[int]:
    """The seqs of the newest tasks with the label."""
    return tx.column("newest_labelled", label, before, limit)
