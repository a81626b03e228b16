"""Claiming: choose the best ready tasks, then lease them with an update that checks the choice."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from enum import IntEnum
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
    Status,
)
from dibs.stores.sqlite import limits, transitions, wire
from dibs.stores.sqlite.tx import Tx


class Path(IntEnum):
    """How a candidate is claimed. The statement `candidates` returns these numbers."""

    FAST = 0  # A small plain task, as it was enqueued. Its candidate row is enough to make the job.
    GENERAL = 1  # Any other task. Its whole record is read and checked.


# (-priority, run_at, seq, id, path, lane number, max_attempts, spec, payload). The best one sorts first.
# Only the fast path reads the last three.
Candidate = tuple[int, int, int, str, int, int, int | None, bytes, bytes]
_task_id, _path = itemgetter(3), itemgetter(4)


def claim(tx: Tx, request: ClaimRequest) -> tuple[list[Job], int]:
    """Returns the jobs, and how many tasks were passed over because they had expired or met a limit."""
    if (resent := renew_earlier_claim(tx, request)) is not None:
        tasks = [tx.task(task_id) for task_id in resent]
        return [wire.to_job(task, task.token or "", task.fence, task.attempts) for task in tasks], 0
    search = _Claim(tx, request)
    search.run()
    if search.jobs or request.repeat:
        tx.put_receipt(f"claim:{request.requester}", wire.pack((request.turn, [j.id for j in search.jobs])))
    return search.jobs, search.passed_over


def renew_earlier_claim(tx: Tx, request: ClaimRequest) -> list[str] | None:
    """Renew the tasks that this request took and still holds. Returns their ids, or None if it is new."""
    receipt = tx.receipt(f"claim:{request.requester}")
    if not receipt:
        return None
    turn, ids = msgspec.json.decode(receipt)
    if turn != request.turn:
        return None if turn < request.turn else []
    tx.forget()
    taken = zip(ids, request.tokens, strict=False)
    return [task_id for task_id, token in taken if tx.all("renew_if_held", tx.now, None, task_id, token)]


class _Claim:
    def __init__(self, tx: Tx, request: ClaimRequest) -> None:
        self._tx = tx
        self._request = request
        self._max_attempts = request.names or {}  # for the tasks that have none of their own
        self._first_fence = tx.fence + 1
        self._lanes: dict[tuple[str, str], int] = {}  # numbered as they are met
        # Payloads up to this size fit however many there are, so only larger ones are counted.
        self._small_payload = request.max_bytes // max(len(request.tokens), 1)
        self._bytes_left = request.max_bytes
        self._unleased: list[Candidate] = []  # the candidates of the last jobs, until `_lease` writes them
        self.jobs: list[Job] = []
        self.passed_over = 0

    def run(self) -> None:
        while (room := len(self._request.tokens) - len(self.jobs)) and self._may_go_on():
            candidates = self._best(room)
            if Path.GENERAL not in map(_path, candidates):
                self._take_fast(candidates)
                self._lease()
                return
            self._take_in_order(candidates, room)
            self._lease()

    def _may_go_on(self) -> bool:
        return self.passed_over < BATCH_SIZE and self._bytes_left > 0

    def _take_in_order(self, heap: list[Candidate], room: int) -> None:
        """Look at up to `room` candidates. Taking one may admit the next task behind its limit."""
        tx = self._tx
        for _ in range(room):
            if not heap or self._bytes_left <= 0:
                return
            candidate = heapq.heappop(heap)
            if _path(candidate) == Path.FAST:
                self._take_fast([candidate])
                continue
            tx.admitted.clear()
            self._try_to_take(tx.task(_task_id(candidate)))
            for task in tx.admitted:
                if self._wants(task.queue, task.name) and not tx.all("paused", task.queue, task.name):
                    heapq.heappush(heap, self._candidate(task))

    def _try_to_take(self, task: Record) -> None:
        tx, gate = self._tx, task.gate
        if task.place is not Place.READY:
            return
        if task.wake_at is not None and task.wake_at <= tx.now:
            self.passed_over += 1
            transitions.cancel(tx, task, Kind.EXPIRED, EXPIRED)
            return
        if full_limit := limits.take(tx, task):
            self.passed_over += 1
            task.place, task.gate = Place.BACKLOG, full_limit
            tx.save(task)
            limits.refresh(tx, full_limit, task.queue, task.name)
        else:
            self._take(task)
        if gate and gate != full_limit:
            # The task must have left its backlog in the table before the next one can be admitted.
            self._lease()
            limits.refresh(tx, gate, task.queue, task.name)

    def _take(self, task: Record) -> None:
        at = len(self.jobs)
        job = wire.to_job(task, self._request.tokens[at], self._first_fence + at, task.attempts + 1)
        job.max_attempts = task.max_attempts or self._max_attempts.get(task.name) or DEFAULT_MAX_ATTEMPTS
        self.jobs.append(job)
        self._unleased.append(self._candidate(task))
        if len(task.payload) > self._small_payload:
            self._bytes_left -= len(task.payload)
        # `_lease` counts every task out of "queued", but this one may have been "retry_scheduled".
        self._tx.counts[task.queue, task.name, task.status.value] -= 1
        self._tx.counts[task.queue, task.name, Status.QUEUED.value] += 1

    def _take_fast(self, candidates: list[Candidate]) -> None:
        jobs, tokens, lanes = self.jobs, self._request.tokens, list(self._lanes)
        for at, (_, _, _, task_id, _, lane, max_attempts, spec, payload) in enumerate(candidates, len(jobs)):
            queue, name = lanes[lane]
            fence = self._first_fence + at
            most = max_attempts or self._max_attempts.get(name) or DEFAULT_MAX_ATTEMPTS
            # The constants say: first attempt, no parents, not suspect, no limits and the default cost.
            # They are positional because this line runs for every task.
            jobs.append(
                Job(task_id, tokens[at], fence, name, queue, payload, spec, 1, most, (), False, True, 1.0)
            )
        self._unleased += candidates

    def _lease(self) -> None:
        """Write the leases of the jobs that have none yet, with one statement for each lane."""
        tx, request, lanes = self._tx, self._request, list(self._lanes)
        tokens, now = request.tokens, tx.now
        chosen: defaultdict[int, dict[str, int]] = defaultdict(dict)
        waited = [0] * len(lanes)
        first = len(self.jobs) - len(self._unleased)
        for at, (_, run_at, seq, _, _, lane, _, _, _) in enumerate(self._unleased, first):
            chosen[lane][tokens[at]] = seq << 16 | at
            if now > run_at:
                waited[lane] += now - run_at
        changed = 0
        for lane, seqs in chosen.items():
            queue, name = lanes[lane]
            terms = self._first_fence, request.worker, request.lease, now, self._max_attempts.get(name) or 0
            changed += tx.run("claim_if_ready", wire.as_json(seqs), *terms)
            tx.counts[queue, name, "queued"] -= len(seqs)
            tx.counts[queue, name, "running"] += len(seqs)
            tx.counts[queue, name, "+started"] += len(seqs)
            tx.counts[queue, name, "+wait_time"] += waited[lane]
        tx.check_changed("claim_if_ready", chosen=len(self._unleased), changed=changed)
        tx.fence += changed
        tx.forget()
        self._unleased.clear()

    def _best(self, room: int) -> list[Candidate]:
        """The best `room` ready tasks of the lanes that were asked for, in order."""
        tx = self._tx
        lanes = [lane for lane in tx.all("open_lanes") if self._wants(*lane)]
        if len(lanes) == 1:
            return self._candidates(lanes[0], room)
        # The index alone says how many come from each lane, so no payload is read in vain.
        keys = sorted((*key, lane) for lane in lanes for key in tx.all("sort_keys", *lane, room))
        shares = Counter(lane for *_, lane in keys[:room])
        return sorted(row for lane, share in shares.items() for row in self._candidates(lane, share))

    def _candidates(self, lane: tuple[str, str], count: int) -> list[Candidate]:
        return self._tx.all("candidates", self._small_payload, self._lane_number(lane), *lane, count)

    def _candidate(self, task: Record) -> Candidate:
        lane = self._lane_number((task.queue, task.name))
        return (-task.priority, task.run_at, task.seq, task.id, Path.GENERAL, lane, None, b"", b"")

    def _lane_number(self, lane: tuple[str, str]) -> int:
        return self._lanes.setdefault(lane, len(self._lanes))

    def _wants(self, queue: str, name: str) -> bool:
        names, queues = self._request.names, self._request.queues
        return (names is None or name in names) and (queues is None or queue in queues)
