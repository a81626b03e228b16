"""What running handlers write. A batch is applied one kind of write at a time, for all of its tasks together.

Only progress, permits and `unwatch` read or write a task's own row. docs/internals/runs.md has the rules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from dibs.core.records import MAX_ENTRIES, Step, Verdict
from dibs.core.writes import LogId, NewStep, Write, WriteBatch, Written
from dibs.stores.contract import StepWrite
from dibs.stores.sqlite import edges, logs, permits, waits, wire
from dibs.stores.sqlite.enqueue import enqueue
from dibs.stores.sqlite.tx import Tx

_OK = Verdict.OK  # Looking up a member of an enum is slow.

# A write that is allowed, with the seq of its task and the answer that it is to get.
_Accepted = tuple[Write, int, Written]

# The batch's number, and by index the verdict and permits of each answer that is more than a plain OK.
_Receipt = tuple[int, dict[int, tuple[Verdict, list[int | None]]]]
_read_receipt = msgspec.json.Decoder(_Receipt).decode


def write(tx: Tx, batch: WriteBatch) -> list[Written]:
    key = f"write:{batch.writer}"
    if receipt := tx.receipt(key):
        number, first_answers = _read_receipt(receipt)
        if batch.number < number:
            return [Written(Verdict.STALE) for _ in batch.writes]
        if batch.number == number:
            return [
                _answer_again(tx, one, *first_answers.get(at, (Verdict.OK, [])))
                for at, one in enumerate(batch.writes)
            ]
    answers, accepted = _check(tx, batch.writes)
    _apply(tx, accepted)
    notable = {
        at: (answer.verdict, answer.permits)
        for at, answer in enumerate(answers)
        if answer.permits or answer.verdict is not _OK
    }
    tx.put_receipt(key, wire.pack((batch.number, notable)))
    return answers


def check_step(tx: Tx, task_id: str, token: str | None, name: str) -> tuple[Verdict, Step | None]:
    """Whether the token holds, and if so the step, if that is stored already."""
    [answer], _ = _check(tx, [Write(task_id, token)])
    return answer.verdict, tx.step(task_id, name) if answer.verdict is Verdict.OK else None


def save_step(tx: Tx, step: StepWrite) -> tuple[Verdict, Step | None]:
    task_id, name = step.write.task_id, step.write.steps[0].name
    [answer], accepted = _check(tx, [step.write])
    if not accepted:
        return answer.verdict, None
    if stored := tx.step(task_id, name):
        return Verdict.OK, stored
    answers = zip(step.inserts, enqueue(tx, step.inserts), strict=True)
    aliases = {params.id: other for params, other in answers if other and other != params.id}
    _apply(tx, accepted, aliases)
    waits.publish(tx, step.messages)
    return Verdict.OK, tx.step(task_id, name)


def _answer_again(tx: Tx, one: Write, verdict: Verdict, granted: list[int | None]) -> Written:
    steps = [tx.step(one.task_id, new.name) for new in one.steps] if verdict is Verdict.OK else []
    return Written(verdict, [step for step in steps if step], granted)


def _check(tx: Tx, writes: Sequence[Write]) -> tuple[list[Written], list[_Accepted]]:
    """Check all the tokens with one read. Only a write that is refused has its task read whole."""
    found = msgspec.json.decode(tx.value("tokens", wire.as_json([one.task_id for one in writes])))
    answers, accepted = [], []
    for one in writes:
        seq, token, fence = found.get(one.task_id) or (0, None, 0)
        if not seq:
            verdict = Verdict.MISSING
        elif one.token is None:
            refused = (one.steps and fence) or one.acquire or one.release
            verdict = Verdict.WRONG_STATE if refused else _OK
        elif one.token == token:
            verdict = _OK
        else:
            verdict = tx.count_if_stale(one.task_id, tx.check_token(one.task_id, one.token))
        answers.append(answer := Written(verdict))
        if verdict is _OK:
            accepted.append((one, seq, answer))
    return answers, accepted


def _apply(tx: Tx, accepted: list[_Accepted], aliases: dict[str, str] | None = None) -> None:
    _add_lines(tx, [one for one, _, _ in accepted if one.lines])
    if progress := [(one.progress, seq) for one, seq, _ in accepted if one.progress is not None]:
        tx.many("set_progress", progress)
        tx.drop_cached_tasks()
    _append(tx, [one for one, _, _ in accepted if one.appends])
    tx.many("delete_step", [(seq, name) for one, seq, _ in accepted if one.forget for name in one.forget])
    _add_steps(tx, [item for item in accepted if item[0].steps], wire.as_blob(wire.pack(aliases or {})))
    for one, _, _ in accepted:
        if one.unwatch:
            edges.unwatch(tx, tx.task(one.task_id), one.unwatch)
    permits.apply(
        tx, [item for item in accepted if item[0].corrections or item[0].release or item[0].acquire]
    )


def _add_lines(tx: Tx, writes: list[Write]) -> None:
    if not writes:
        return
    lasts = msgspec.json.decode(tx.value("last_entries", wire.as_json([one.task_id for one in writes])))
    rows, trims, now, as_blob = [], [], tx.now, wire.as_blob
    for one, last in zip(writes, lasts, strict=True):
        rows += [(one.task_id, at, now, as_blob(line)) for at, line in enumerate(one.lines, last + 1)]
        if last + len(one.lines) > MAX_ENTRIES:
            trims.append((one.task_id, last + len(one.lines) - MAX_ENTRIES))
    tx.with_rows("add_line", rows)
    tx.many("trim_entries", trims)


def _append(tx: Tx, writes: list[Write]) -> None:
    entries: defaultdict[LogId, list[logs.NewItem]] = defaultdict(list)
    for one in writes:
        for name, data in one.appends:
            entries[LogId(one.task_id, name)].append((data, None))
    logs.append(tx, entries)


def _add_steps(tx: Tx, accepted: list[_Accepted], aliases: bytearray) -> None:
    if not accepted:
        return
    seqs = [seq for _, seq, _ in accepted]
    highest = msgspec.json.decode(tx.value("highest_steps", wire.as_json(seqs)))
    rows = _step_rows(tx, seqs, [one.steps for one, _, _ in accepted], highest, aliases)
    if tx.with_rows("add_step", rows) == len(rows):
        return
    # Some of the steps existed, which is rare. Undo the others, so that their positions leave no gaps.
    tx.many("delete_steps_after", list(zip(seqs, highest, strict=True)))
    missing = []
    for one, _, answer in accepted:
        by_name = {new.name: new for new in reversed(one.steps)}
        answer.existing = [step for name in reversed(by_name) if (step := tx.step(one.task_id, name))]
        taken = {step.name for step in answer.existing}
        missing.append([new for new in one.steps if by_name[new.name] is new and new.name not in taken])
    tx.with_rows("add_step", _step_rows(tx, seqs, missing, highest, aliases))


def _step_rows(
    tx: Tx, seqs: list[int], steps: list[list[NewStep]], highest: list[int], aliases: bytearray
) -> list[tuple[object, ...]]:
    now, as_blob = tx.now, wire.as_blob
    return [
        (seq, new.name, position, new.at or now, as_blob(new.info), aliases, as_blob(new.value))
        for seq, new_steps, last in zip(seqs, steps, highest, strict=True)
        for position, new in enumerate(new_steps, max(now, last + 1))
    ]
