"""Claiming: choose the best ready tasks in memory, then lease them all with one update.

A claim is exclusive because it runs inside `BEGIN IMMEDIATE`, which takes SQLite's one write lock before
anything is read. No other connection can change a task between the choice and the commit, and the next claim
reads only after that commit. As a second guard, the update changes only tasks that are still ready, and the
whole transaction is rolled back unless that is all of them.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import islice, repeat

import msgspec

from dibs.core.exchange import ClaimRequest, Job
from dibs.core.records import BATCH_SIZE, DEFAULT_MAX_ATTEMPTS, EXPIRED, Kind, Record, Status
from dibs.stores.sqlite import backlog, limits, transitions, turns, wire
from dibs.stores.sqlite.groups import Group, Groups, Member
from dibs.stores.sqlite.subscriptions import Subscription
from dibs.stores.sqlite.tx import Tx
from dibs.stores.sqlite.waiters import Waiters

# A pass can make more tasks ready, by cancelling an expired one that was first in a line or by finding that
# a backlog is due. Another pass then follows, up to this many.
_MAX_PASSES = 3

Start = tuple[Group, Member]


def claim(tx: Tx, request: ClaimRequest) -> tuple[list[Job], bool]:
    """Returns the jobs, and whether the claim left work undone that another should go on with."""
    subscription = Subscription(tx, request)
    if (resent := renew_earlier_claim(tx, request)) is not None:
        subscription.write()
        return [_job_again(tx, tx.task(task_id)) for task_id in resent], False
    search = _Search(tx, request, subscription)
    # A task that the claim found expired may have dependents.
    more = search.run() or (search.cancelled_any and bool(tx.all("marked", 1)))
    subscription.write()
    jobs = _lease(tx, request, search.chosen)
    if jobs or request.repeat:
        tx.put_receipt(f"claim:{request.requester}", wire.pack((request.turn, [job.id for job in jobs])))
    return jobs, more


class _Search:
    """Chooses tasks, takes them out of their groups and takes from their limits."""

    def __init__(self, tx: Tx, request: ClaimRequest, subscription: Subscription) -> None:
        self._tx = tx
        self._subscription = subscription
        self._tasks_left = len(request.tokens)
        self._bytes_left = request.max_bytes
        self._skips_left = BATCH_SIZE  # how many more tasks and groups it may pass over before it gives up
        self.chosen: list[Start] = []  # in the order in which they start
        self.cancelled_any = False

    def run(self) -> bool:
        """Returns whether it gave up before it had found all that could start."""
        for _ in range(_MAX_PASSES):
            unfinished = self._pass()
            if self._skips_left <= 0:
                return True
            if not (unfinished and self._has_room()):
                return False
        return True

    def _pass(self) -> bool:
        """Review the limits that are due, choose, and write back. Returns whether another may find more."""
        tx = self._tx
        due, all_found = self._due_limits()
        left_in_backlog = backlog.let_back(tx, due)
        transitions.write_indexes(tx)

        groups = Groups(tx, self._subscription, largest_page=self._tasks_left + 2)
        waiters = Waiters(tx, groups, self._subscription, self._skips_left)
        waiters.mark_for_review(due)
        self._choose(groups, waiters)
        while waiters.open_spare_room() and self._has_room() and waiters.skips_left > 0:
            self._choose(groups, waiters)
        waiters.set_wake_times()
        self._skips_left = waiters.skips_left
        groups.write()

        for limit in left_in_backlog:
            limit.review_at = tx.now
        still_due = any(limit.review_at == tx.now for limit in tx.limits.values())
        if waiters.set_aside:
            self._move_aside(waiters.set_aside)
        limits.write(tx)
        return bool(waiters.set_aside) or still_due or not all_found

    def _choose(self, groups: Groups, waiters: Waiters) -> None:
        """Start the head whose turn it is, again and again."""
        cursors = self._subscription.cursors
        waiters.review()
        while (
            self._has_room() and waiters.skips_left > 0 and (group := turns.next_group(groups.open, cursors))
        ):
            if waiters.admit(group):
                count = self._starts_in_a_row(groups, group)
                turns.count_starts(cursors, group, count)
                self._start(group, groups.pop(group, count))
                groups.largest_page = self._tasks_left + 2
            waiters.review()

    def _start(self, group: Group, members: list[Member]) -> None:
        """Note that these members are chosen, and count them as running. `_lease` writes their rows."""
        now, counts = self._tx.now, self._tx.counts[group.queue, group.name]
        waited = size = 0
        for member in members:
            size += member.size
            if member.run_at < now:
                waited += now - member.run_at
        self.chosen += zip(repeat(group), members)
        self._bytes_left -= size
        self._tasks_left -= len(members)
        counts["queued"] -= len(members)
        counts["running"] += len(members)
        counts["total_started"] += len(members)
        counts["total_wait_time"] += waited

    def _starts_in_a_row(self, groups: Groups, group: Group) -> int:
        """How many of the group's tasks start in a row. With no limit and no rival, they need no decision."""
        # Looking for a rival has a cost, so it waits until this claim has taken a first task from the group.
        if group.limit_keys or not group.removed or groups.open.has_rival(group):
            return 1
        groups.read_members(group, self._tasks_left + 1)
        count, rank, bytes_left, now = 0, group.position[0], self._bytes_left, self._tx.now
        for member in islice(group.members, self._tasks_left):
            if (
                member.rank != rank
                or bytes_left <= 0
                or (member.expires_at is not None and member.expires_at <= now)
            ):
                break
            count += 1
            bytes_left -= member.size
        return count

    def _has_room(self) -> bool:
        return self._tasks_left > 0 and self._bytes_left > 0

    def _due_limits(self) -> tuple[list[limits.Limit], bool]:
        """The limits to review, including those that this exchange has woken, and whether that is all."""
        tx = self._tx
        transitions.write_indexes(tx)
        stored = limits.load(tx, tx.column("limits_to_review", tx.now, BATCH_SIZE))
        due = [one for one in tx.limits.values() if one.review_at is not None and one.review_at <= tx.now]
        return due, len(stored) < BATCH_SIZE

    def _move_aside(self, set_aside: dict[int, str | None]) -> None:
        """Move each task that could not start to its limit's backlog, or cancel it if it has expired."""
        for task in self._tx.tasks_by_seq(list(set_aside)):
            if limit_key := set_aside[task.seq]:
                backlog.add(self._tx, task, limit_key)
            else:
                transitions.cancel(self._tx, task, Kind.EXPIRED, EXPIRED)
                self.cancelled_any = True


def _lease(tx: Tx, request: ClaimRequest, chosen: list[Start]) -> list[Job]:
    """Give each chosen task the next token and fence, and return the jobs."""
    if not chosen:
        return []
    seqs = [member.seq for _, member in chosen]
    jobs = _read_jobs(tx, request, chosen, seqs)
    # SQLite reads a flat JSON object fastest, so each token maps to one number. That holds the task's seq,
    # above 16 bits for its index in the claim, which gives its fence. There is one for each max_attempts.
    by_default: defaultdict[int | None, dict[str, int]] = defaultdict(dict)
    default_of = (request.names or {}).get
    for index, job in enumerate(jobs):
        by_default[default_of(job.name)][job.token] = seqs[index] << 16 | index
    terms = tx.fence + 1, request.worker, request.lease, tx.now
    changed = sum(
        tx.run("claim_if_ready", wire.as_json(packed), *terms, max_attempts)
        for max_attempts, packed in by_default.items()
    )
    tx.check_changed("claim_if_ready", chosen=len(seqs), changed=changed)
    tx.fence += changed
    tx.drop_cached_tasks()
    return jobs


def _read_jobs(tx: Tx, request: ClaimRequest, chosen: list[Start], seqs: list[int]) -> list[Job]:
    rows = tx.all("jobs", wire.as_json(seqs))
    tx.check_changed("jobs", chosen=len(seqs), changed=len(rows))
    jobs: list[Job] = []
    fence, defaults = tx.fence, request.names or {}
    for (group, member), token, row in zip(chosen, request.tokens, rows, strict=False):
        task_id, payload, spec, max_attempts, has_steps, rest = row
        queue, name = group.queue, group.name
        most = max_attempts or defaults.get(name) or DEFAULT_MAX_ATTEMPTS
        fence += 1
        # The constants describe a first attempt with no options, for which `rest` is NULL. They are
        # positional because this line runs for every task.
        job = Job(task_id, token, fence, name, queue, payload, spec, 1, most, (), False, True, 1.0)
        if has_steps:
            job.has_steps = True
        if rest and wire.fill_in_job(job, rest, member.cost) is Status.RETRY_SCHEDULED:
            # `_start` has counted every task out of "queued".
            tx.counts[queue, name]["retry_scheduled"] -= 1
            tx.counts[queue, name]["queued"] += 1
        jobs.append(job)
    return jobs


def _job_again(tx: Tx, task: Record) -> Job:
    return wire.to_job(task, has_steps=bool(tx.all("has_steps", task.seq)))


def renew_earlier_claim(tx: Tx, request: ClaimRequest) -> list[str] | None:
    """Renew the tasks that this request took and still holds. Returns their ids, or None if it is new."""
    receipt = tx.receipt(f"claim:{request.requester}")
    if not receipt:
        return None
    turn, ids = msgspec.json.decode(receipt)
    if turn != request.turn:
        return None if turn < request.turn else []
    tx.drop_cached_tasks()
    taken = zip(ids, request.tokens, strict=False)
    return [task_id for task_id, token in taken if tx.all("renew_if_held", tx.now, None, task_id, token)]
