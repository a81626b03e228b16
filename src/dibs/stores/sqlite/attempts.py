"""What a running handler writes: lines, progress and steps."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core.records import Entry, InsertParams, Kind, Step, Verdict
from dibs.stores.sqlite import edges
from dibs.stores.sqlite.enqueue import enqueue
from dibs.stores.sqlite.tx import Tx


def check(tx: Tx, task_id: str, token: str) -> Verdict:
    return tx.count_if_stale(task_id, tx.check_token(task_id, token))


def log(tx: Tx, task_id: str, token: str | None, request: str, data: bytes) -> Verdict:
    key = f"log:{request}"
    if tx.receipt(key) is not None:
        return Verdict.OK
    if token is not None:
        verdict = check(tx, task_id, token)
    else:
        verdict = Verdict.OK if tx.find(task_id) else Verdict.MISSING
    if verdict is Verdict.OK:
        tx.add_entry(task_id, Entry(tx.now, Kind.LINE, data))
        tx.put_receipt(key)
    return verdict


def progress(tx: Tx, task_id: str, token: str, data: bytes) -> Verdict:
    verdict = check(tx, task_id, token)
    if verdict is Verdict.OK:
        task = tx.task(task_id)
        task.progress = data
        tx.save(task)
    return verdict


def save_step(
    tx: Tx, task_id: str, token: str, name: str, value: bytes, inserts: Sequence[InsertParams]
) -> tuple[Verdict, Step | None]:
    verdict = check(tx, task_id, token)
    if verdict is not Verdict.OK:
        return verdict, None
    step = tx.step(task_id, name)
    if step is None:
        answers = zip(inserts, enqueue(tx, inserts), strict=True)
        aliases = {params.id: answer for params, answer in answers if answer and answer != params.id}
        step = Step(name, value, tx.now, aliases)
        tx.add_step(task_id, step)
    return verdict, step


def watch(tx: Tx, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
    verdict = check(tx, task_id, token)
    return edges.watch(tx, tx.task(task_id), parents) if verdict is Verdict.OK else (verdict, None)
