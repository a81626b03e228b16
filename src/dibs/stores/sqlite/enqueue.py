"""Storing new tasks."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core.records import Draft, Place, Record, Status
from dibs.errors import KeyConflict, unknown_parent
from dibs.stores.sqlite import edges, limits, moves, rows
from dibs.stores.sqlite.tx import Tx


def enqueue(tx: Tx, drafts: Sequence[Draft]) -> list[str | None]:
    """Store the drafts. For each, returns the id of the task that answers it, unless that is plain."""
    known = set(tx.column("known_ids", rows.listed([draft.id for draft in drafts])))
    buried = set(tx.column("known_receipts", rows.listed([receipt_key(draft) for draft in drafts])))
    answers: list[str | None] = []
    plain: list[Draft] = []
    for draft in drafts:
        answer = None
        if buried and receipt_key(draft) in buried:
            pass
        elif draft.id in known:
            _insert_plain(tx, plain)
            if tx.value("digest_of", draft.id) != draft.digest:
                raise KeyConflict(draft.id)
            answer = draft.id
        elif not is_plain(draft):
            _insert_plain(tx, plain)
            answer = tx.value("holder", draft.unique) if draft.unique else None
            if answer is None:
                _insert(tx, draft)
                known.add(draft.id)
                answer = draft.id if draft.after else None
        else:
            plain.append(draft)
            known.add(draft.id)
        answers.append(answer)
    _insert_plain(tx, plain)
    return answers


def is_plain(draft: Draft) -> bool:
    return not draft.after and not draft.unique and draft.limits is None and draft.expires is None


def receipt_key(draft: Draft) -> str:
    return f"stored:{draft.id}:{draft.origin}"


def _due(tx: Tx, draft: Draft) -> int:
    return tx.now + draft.delay if draft.run_at is None else draft.run_at


def _insert(tx: Tx, draft: Draft) -> None:
    for parent in draft.after:
        if edges.state_of(tx, parent) is None:
            raise unknown_parent(draft.name, parent)
    task = Record(
        *(draft.id, 0, draft.name, draft.queue, Status.QUEUED, Place.BLOCKED),
        *(draft.priority, _due(tx, draft), tx.now),
        max_attempts=draft.max_attempts,
        keep=draft.keep,
        digest=draft.digest,
        origin=draft.origin,
        after=draft.after,
        tolerant=draft.tolerant,
        unique=draft.unique,
        expires=draft.expires,
        limits=draft.limits,
        cost=draft.cost,
        spec=draft.spec,
        payload=draft.payload,
    )
    tx.insert(task)
    limits.join(tx, task, define=True)
    if task.after:
        edges.judge(tx, task, edges.link(tx, task))
    else:
        moves.schedule(tx, task)


def _insert_plain(tx: Tx, drafts: list[Draft]) -> None:
    """Store, and clear, drafts that go straight to their lane or timer."""
    if not drafts:
        return
    batch = []
    for seq, draft in enumerate(drafts, tx.seq + 1):
        due = _due(tx, draft)
        later = due > tx.now
        batch.append(
            (
                *(draft.id, seq, draft.name, draft.queue, "timer" if later else "ready", draft.priority),
                *(due, tx.now, due if later else 0, draft.max_attempts, draft.keep, draft.digest),
                *(draft.origin, draft.cost, draft.spec, draft.payload),
            )
        )
        tx.counts[draft.queue, draft.name, "queued"] += 1
        if later:
            tx.counts[draft.queue, draft.name, "timer"] += 1
    tx.many("insert_plain", batch)
    tx.many("add_lane", {(draft.queue, draft.name) for draft in drafts})
    tx.seq += len(drafts)
    tx.hint = True
    drafts.clear()
