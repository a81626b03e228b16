"""Claiming: choose the best ready tasks, then take them with an update that checks the choice."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from functools import cache
from operator import itemgetter

import msgspec

from dibs.core.records import (
    BATCH_SIZE,
    DEFAULT_MAX_ATTEMPTS,
    EXPIRED,
    ClaimRequest,
    Job,
    Kind,
    Place,
    Record,
    Renewal,
    Verdict,
)
from dibs.stores.sqlite import limits, settle, transitions, wire
from dibs.stores.sqlite.tx import Tx

# (-priority, run_at, seq, id, its sort, its lane's number, max_attempts, spec, payload unless large)
Candidate = tuple[int, int, int, str, int, int, int | None, bytes, bytes | None]
# The sorts: 0 is as it was enqueued, 1 has particulars, and 2 also has a limit or an expiry to look at.
_SORT = itemgetter(4)
_GUARDED = 2
_PAYLOAD = itemgetter(8)


def claim(tx: Tx, claim_request: ClaimRequest) -> tuple[list[Job], int]:
    """The jobs, and how many tasks were passed over. The search stops once that is BATCH_SIZE."""
    key = f"claim:{claim_request.requester}"
    if receipt := tx.receipt(key):
        turn, ids = msgspec.json.decode(receipt)
        if turn >= claim_request.turn:
            return (_still_held(tx, claim_request, ids) if turn == claim_request.turn else []), 0
    search = _Search(tx, claim_request)
    search.run()
    if search.jobs or claim_request.repeat:
        tx.put_receipt(key, wire.pack((claim_request.turn, [job.id for job in search.jobs])))
    return search.jobs, search.passed


def renew_undelivered(tx: Tx, claim_request: ClaimRequest) -> None:
    if receipt := tx.receipt(f"claim:{claim_request.requester}"):
        turn, ids = msgspec.json.decode(receipt)
        if turn == claim_request.turn:
            for task_id, token in zip(ids, claim_request.tokens, strict=False):
                tx.all("renew_if_held", tx.now, None, task_id, token)
            tx.forget()


def _still_held(tx: Tx, claim_request: ClaimRequest, ids: list[str]) -> list[Job]:
    jobs = []
    for task_id, token in zip(ids, claim_request.tokens, strict=False):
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
    def __init__(self, tx: Tx, claim_request: ClaimRequest) -> None:
        self._tx = tx
        self._claim_request = claim_request
        self.jobs: list[Job] = []
        self._lanes: dict[tuple[str, str], int] = {}  # numbered as they are met
        self.passed = 0  # tasks found expired, or stopped by a limit
        # Payloads up to this size fit however many there are. Larger ones are read one by one, and counted.
        self._small = claim_request.max_bytes // max(len(claim_request.tokens), 1)
        self._bytes_left = claim_request.max_bytes

    def run(self) -> None:
        wanted = len(self._claim_request.tokens)
        while (room := wanted - len(self.jobs)) and self.passed < BATCH_SIZE and self._bytes_left > 0:
            found = self._best(room)
            if _GUARDED not in map(_SORT, found):
                self._take(found)
                return
            self._sift(found, room)

    def _best(self, room: int) -> list[Candidate]:
        tx = self._tx
        lanes = [lane for lane in tx.all("open_lanes") if self._wanted(*lane)]
        if len(lanes) == 1:
            return self._candidates(lanes[0], room)
        # The index alone says how many come from each lane, so no payload is read in vain.
        turns = sorted((*turn, lane) for lane in lanes for turn in tx.all("turns", *lane, room))
        shares = Counter(turn[3] for turn in turns[:room])
        return sorted(row for lane, share in shares.items() for row in self._candidates(lane, share))

    def _candidates(self, lane: tuple[str, str], count: int) -> list[Candidate]:
        return self._tx.all("candidates", self._number(lane), self._small, *lane, count)

    def _candidate(self, task: Record) -> Candidate:
        turn, lane = (-task.priority, task.run_at, task.seq), self._number((task.queue, task.name))
        payload = task.payload if len(task.payload) <= self._small else None
        return (*turn, task.id, _GUARDED, lane, task.max_attempts, task.spec, payload)

    def _number(self, lane: tuple[str, str]) -> int:
        return self._lanes.setdefault(lane, len(self._lanes))

    def _wanted(self, queue: str, name: str) -> bool:
        names, queues = self._claim_request.names, self._claim_request.queues
        return (names is None or name in names) and (queues is None or queue in queues)

    def _sift(self, heap: list[Candidate], room: int) -> None:
        """Look at the best `room` one by one, with the heads that they bring up behind them."""
        tx = self._tx
        paused = cache(lambda queue, name: bool(tx.all("paused", queue, name)))
        plain: list[Candidate] = []
        tx.admitted.clear()
        for _ in range(room):
            if not heap:
                break
            candidate = heapq.heappop(heap)
            if _SORT(candidate) != _GUARDED:
                plain.append(candidate)
                continue
            self._take(plain)
            plain = []
            if self._bytes_left <= 0:
                break
            self._try(candidate)
            for task in tx.admitted:
                if self._wanted(task.queue, task.name) and not paused(task.queue, task.name):
                    heapq.heappush(heap, self._candidate(task))
            tx.admitted.clear()
        self._take(plain)

    def _try(self, candidate: Candidate) -> None:
        tx = self._tx
        task = tx.task(candidate[3])
        if task.place is not Place.READY:
            return
        if task.wake_at is not None and task.wake_at <= tx.now:
            self.passed += 1
            transitions.cancel(tx, task, Kind.EXPIRED, EXPIRED)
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

    def _with_payloads(self, chosen: list[Candidate]) -> list[Candidate]:
        """The first of these candidates, as far as the demand's bytes go, with their large payloads read."""
        loaded = []
        for candidate in chosen:
            if self._bytes_left <= 0:
                break
            if _PAYLOAD(candidate) is None:
                payload = wire.blob(self._tx.value("claimed_payload", candidate[2]))
                self._bytes_left -= len(payload)
                candidate = (*candidate[:8], payload)
            loaded.append(candidate)
        return loaded

    def _take(self, chosen: list[Candidate]) -> None:
        if None in map(_PAYLOAD, chosen):
            chosen = self._with_payloads(chosen)
        if not chosen:
            return
        tx, claim_request, jobs = self._tx, self._claim_request, self.jobs
        stamps, now, first, lanes = claim_request.names or {}, tx.now, tx.fence + 1, list(self._lanes)
        unusual = [candidate[2] for candidate in filter(_SORT, chosen)]
        particulars = {row[0]: row for row in tx.all("particulars", wire.listed(unusual))} if unusual else {}
        tokens = claim_request.tokens[len(jobs) : len(jobs) + len(chosen)]
        # Each lane's tasks are taken by one statement.
        taken: defaultdict[int, dict[str, int]] = defaultdict(dict)
        waited = [0] * len(lanes)
        for at, (_, due, seq, task_id, sort, lane, most, spec, payload) in enumerate(chosen):
            queue, name = lanes[lane]
            token = tokens[at]
            taken[lane][token] = seq << 16 | at
            if now > due:
                waited[lane] += now - due
            if type(payload) is not bytes or type(spec) is not bytes:
                payload, spec = wire.blob(payload), wire.blob(spec)
            most = most or stamps.get(name) or DEFAULT_MAX_ATTEMPTS
            job = Job(task_id, token, first + at, name, queue, payload, spec, 1, most, (), False, True, 1.0)
            jobs.append(job)
            if sort:
                _, status, attempts, parents, suspect, has_no_limits, job.cost = particulars[seq]
                job.attempt, job.after = attempts + 1, wire.ids(parents)
                job.suspect, job.has_no_limits = bool(suspect), bool(has_no_limits)
                # It leaves its own status, and not the one that the whole lane is counted out of below.
                tx.counts[queue, name, status] -= 1
                tx.counts[queue, name, "queued"] += 1
        tx.fence += len(chosen)
        changed = 0
        for lane, seqs in taken.items():
            queue, name = lanes[lane]
            terms = first, claim_request.worker, claim_request.lease, now, stamps.get(name) or 0
            changed += tx.run("claim_if_ready", wire.listed(seqs), *terms)
            tx.counts[queue, name, "queued"] -= len(seqs)
            tx.counts[queue, name, "running"] += len(seqs)
            tx.counts[queue, name, "+started"] += len(seqs)
            tx.counts[queue, name, "+wait_time"] += waited[lane]
        tx.exactly("claim_if_ready", len(chosen), changed)
        tx.forget()
