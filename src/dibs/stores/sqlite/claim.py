"""Claiming: choose the best ready tasks, then take them with an update that checks the choice."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from functools import cache
from operator import itemgetter
from typing import Any

import msgspec

from dibs.records import (
    DEFAULT_MAX_ATTEMPTS,
    EXPIRED,
    STRIDE,
    Demand,
    Job,
    Kind,
    Place,
    Record,
    Renewal,
    Verdict,
)
from dibs.stores.sqlite import limits, moves, rows, settle
from dibs.stores.sqlite.tx import Tx

# A row of `candidates`. It sorts best first, and begins: -priority, run_at, seq, id, guarded.
Candidate = tuple[Any, ...]
# Whether a limit or an expiry has to be looked at.
_IS_GUARDED = itemgetter(4)


def claim(tx: Tx, demand: Demand) -> tuple[list[Job], int]:
    """The jobs, and how many tasks were passed over. The search stops once that is STRIDE."""
    key = f"claim:{demand.session}"
    if receipt := tx.receipt(key):
        turn, ids = msgspec.json.decode(receipt)
        if turn >= demand.turn:
            return (_still_held(tx, demand, ids) if turn == demand.turn else []), 0
    search = _Search(tx, demand)
    search.run()
    if search.jobs or demand.repeat:
        tx.put_receipt(key, rows.pack((demand.turn, [job.id for job in search.jobs])))
    return search.jobs, search.passed


def _still_held(tx: Tx, demand: Demand, ids: list[str]) -> list[Job]:
    jobs = []
    for task_id, token in zip(ids, demand.tokens, strict=False):
        if tx.guard(task_id, token) is Verdict.OK:
            settle.renew(tx, Renewal(task_id, token), linger=False)
            task = tx.task(task_id)
            jobs.append(
                Job(
                    *(task.id, token, task.fence, task.name, task.queue, task.payload, task.spec),
                    *(task.attempts, task.max_attempts or DEFAULT_MAX_ATTEMPTS, task.after),
                    *(task.suspect, task.limits is None, task.cost),
                )
            )
    return jobs


class _Search:
    def __init__(self, tx: Tx, demand: Demand) -> None:
        self._tx = tx
        self._demand = demand
        self.jobs: list[Job] = []
        self.passed = 0  # tasks found expired, or stopped by a limit

    def run(self) -> None:
        while (room := len(self._demand.tokens) - len(self.jobs)) and self.passed < STRIDE:
            found = self._best(room)
            if not any(map(_IS_GUARDED, found)):
                self._take(found)
                return
            self._sift(found, room)

    def _best(self, room: int) -> list[Candidate]:
        tx = self._tx
        lanes = [lane for lane in tx.all("open_lanes") if self._wanted(*lane)]
        if len(lanes) == 1:
            return tx.all("candidates", *lanes[0], room)
        # The index alone says how many come from each lane, so no payload is read in vain.
        turns = sorted((*turn, lane) for lane in lanes for turn in tx.all("turns", *lane, room))
        shares = Counter(turn[3] for turn in turns[:room])
        return sorted(row for lane, share in shares.items() for row in tx.all("candidates", *lane, share))

    def _wanted(self, queue: str, name: str) -> bool:
        names, queues = self._demand.names, self._demand.queues
        return (names is None or name in names) and (queues is None or queue in queues)

    def _sift(self, heap: list[Candidate], room: int) -> None:
        """Look at the best `room` one by one, with the heads that they bring up behind them."""
        tx = self._tx
        paused = cache(lambda queue, name: bool(tx.all("paused", queue, name)))
        plain: list[Candidate] = []
        tx.raised.clear()
        for _ in range(room):
            if not heap:
                break
            candidate = heapq.heappop(heap)
            if not _IS_GUARDED(candidate):
                plain.append(candidate)
                continue
            self._take(plain)
            plain = []
            self._try(candidate)
            for task in tx.raised:
                if self._wanted(task.queue, task.name) and not paused(task.queue, task.name):
                    heapq.heappush(heap, _candidate(task))
            tx.raised.clear()
        self._take(plain)

    def _try(self, candidate: Candidate) -> None:
        tx = self._tx
        task = tx.task(candidate[3])
        if task.place is not Place.READY:
            return
        if task.wake_at is not None and task.wake_at <= tx.now:
            self.passed += 1
            moves.cancel(tx, task, Kind.EXPIRED, EXPIRED)
            return
        gate = task.gate
        if full := limits.take(tx, task):
            self.passed += 1
            task.place, task.gate = Place.BACKLOG, full
            tx.save(task)
            limits.refresh(tx, full, task.queue, task.name)
        else:
            self._take([candidate])
        if gate and gate != full:
            limits.refresh(tx, gate, task.queue, task.name)

    def _take(self, chosen: list[Candidate]) -> None:
        if not chosen:
            return
        tx, demand, jobs = self._tx, self._demand, self.jobs
        stamps, tokens, now, first = demand.names or {}, demand.tokens, tx.now, tx.fence + 1
        # Each group is taken by one statement: its tasks by token, and how long each has waited.
        groups: defaultdict[tuple[str, str, str], tuple[dict[str, int], list[int]]]
        groups = defaultdict(lambda: ({}, []))
        for at, row in enumerate(chosen):
            (
                _,
                due,
                seq,
                task_id,
                _,
                name,
                queue,
                status,
                payload,
                spec,
                attempts,
                most,
                parents,
                suspect,
                bare,
                cost,
            ) = row
            token = tokens[len(jobs)]
            taken, waits = groups[queue, name, status]
            taken[token] = seq << 16 | at
            waits.append(now - due if now > due else 0)
            if type(payload) is not bytes or type(spec) is not bytes:
                payload, spec = rows.blob(payload), rows.blob(spec)
            most = most or stamps.get(name) or DEFAULT_MAX_ATTEMPTS
            after = rows.ids(parents) if parents else ()
            jobs.append(
                Job(
                    task_id,
                    token,
                    first + at,
                    name,
                    queue,
                    payload,
                    spec,
                    attempts + 1,
                    most,
                    after,
                    suspect != 0,
                    bare != 0,
                    cost,
                )
            )
        tx.fence += len(chosen)
        changed = 0
        for (queue, name, status), (taken, waits) in groups.items():
            terms = first, demand.worker, demand.lease, now, stamps.get(name) or 0
            changed += tx.run("claim_if_ready", rows.listed(taken), *terms)
            tx.counts[queue, name, status] -= len(waits)
            tx.counts[queue, name, "running"] += len(waits)
            tx.counts[queue, name, "+started"] += len(waits)
            tx.counts[queue, name, "+wait_time"] += sum(waits)
        tx.exactly("claim_if_ready", len(chosen), changed)
        tx.forget()


def _candidate(task: Record) -> Candidate:
    return (
        *(-task.priority, task.run_at, task.seq, task.id, True, task.name, task.queue, task.status.value),
        *(task.payload, task.spec, task.attempts, task.max_attempts, rows.pack(task.after)),
        *(task.suspect, task.limits is None, task.cost),
    )
