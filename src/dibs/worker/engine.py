"""The store loop: one exchange a cycle settles, renews, does upkeep and claims."""

from __future__ import annotations

import logging
import math
import random
import time

from dibs import drafts, policy
from dibs.client.link import Link
from dibs.errors import ConfigError, StoreUnavailable
from dibs.records import RESEND_WINDOW, SECOND, Demand, Exchange, Job, Kind, Outcome, Renewal, Reply, Verdict
from dibs.worker import logs
from dibs.worker.executor import Executor
from dibs.worker.remit import Remit
from dibs.worker.stops import Stop

log = logging.getLogger("dibs.worker")

_POLL = 1.0  # under the hints, which may be lost
_DEAF_POLL = 0.1
_FEWEST_TOKENS = 16
_MOST_TOKENS = 2_000
_SMALLEST_HALF = 128  # below this, a second exchange costs more than the overlap saves
_BUSY_PAUSE = 0.1  # between exchanges that a worker with no free slot makes for hints alone
_RECOVERY_PAUSE = 0.25
_TURN = 0.01  # the longest wait for a free store before an exchange is made up
_COAST = 0.05  # the longest that a worker with a backlog goes without upkeep, if nothing says there is any


class Engine:
    """`run` and all that it calls belong to one thread. The rest may be called from any."""

    def __init__(self, link: Link, remit: Remit, executor: Executor) -> None:
        self._link = link
        self._remit = remit
        self._executor = executor
        self._session, self._turn = drafts.new_id(), 0
        self._interval = remit.lease / 4
        self.held: dict[str, Job] = {}  # by token: those whose code may still run
        self._forfeit: set[str] = set()  # the tokens among them that are no longer worth renewing
        self._outcomes: list[Outcome] = []
        self._ended: list[Job] = []  # one for each outcome
        self._unanswered: tuple[Demand, float] | None = None
        self._appetite = _FEWEST_TOKENS
        # With many slots, half are filled at a time, so that the store and the handlers work side by side.
        slots = remit.concurrency * max(executor.processes, 1)
        self._most = min(max(slots // 2, _SMALLEST_HALF), _MOST_TOKENS)
        self._cancels: int | None = None
        self._failures = 0
        self._timeout = self._first_timeout = max(min(self._interval, link.settings.timeout), 0.25)
        self._hinted = self._hungry = True
        self._coasting = False  # the last exchange left out upkeep
        self._filled = False  # it got all the tasks that it asked for
        self.listening = False
        # Instants on the monotonic clock.
        self._renewed_at = time.monotonic()  # every lease held began no earlier
        self._renew_at = self._due_at = self._recover_after = self._retry_at = self._snoozed_until = 0.0
        self._tend_at = 0.0
        self.answered_at: float | None = None
        self._stop_at = self._drain_at = math.inf

    @property
    def horizon(self) -> float:
        """When any code that still runs must be dead, since the store may be about to hand its task on."""
        return self._renewed_at + self._remit.lease - min(self._remit.lease / 20, 0.5)

    @property
    def _warning(self) -> float:
        return self.horizon - min(self._remit.lease / 10, 1.5)

    @property
    def stopping(self) -> bool:
        return self._stop_at < math.inf

    @property
    def reachable(self) -> bool:
        """Whether the last exchange was answered, and not long ago."""
        if self._failures or self.answered_at is None:
            return False
        return time.monotonic() - self.answered_at < max(self._remit.lease, 5 * _POLL)

    def hint(self) -> None:
        self._hinted = True
        self._executor.wake()

    def stop(self, grace: float) -> None:
        """Claim no more, and stop what still runs after `grace`. Safe in a signal handler."""
        now = time.monotonic()
        self._drain_at = min(self._drain_at, now + grace / 2)
        self._stop_at = min(self._stop_at, now + grace)
        self._executor.wake()

    def watch(self) -> None:
        """Stop what must stop. This never waits on the store."""
        # Read before the horizon, so that no job here is newer than the horizon it is judged by.
        tokens, now = list(self.held), time.monotonic()
        if now >= self._warning:
            self._executor.stop(tokens, Stop.LOST)
        elif now >= self._stop_at:
            self._executor.stop(tokens, Stop.SHUTDOWN)
        elif now >= self._drain_at:
            self._executor.drain()
        self._executor.tick(self.horizon)

    def run(self, until_idle: bool) -> None:
        wait, told = 0.0, False
        while True:
            self._collect(wait)
            if self._outcomes and self.held and not self._failures:
                # What ends while another worker writes can join this exchange, and need none of its own.
                self._link.store.await_turn(_TURN)
                self._collect(0)
            now = time.monotonic()
            if self.stopping and not self.held and self._may_leave(now):
                return
            if self.stopping and self.held and not told:
                told = True
                log.info("stopping once %d running tasks end; signal again to hurry", len(self.held))
            room = 0 if self.stopping else self._executor.room()
            wait = min(self._next_exchange(room) - now, _POLL)
            if wait > 0:
                continue
            wait = 0.0
            asked = self._exchange(room, now)
            if until_idle and asked and not (self.held or self._outcomes or self._hungry):
                if self._idle():
                    return
                self._due_at = min(self._due_at, time.monotonic() + _DEAF_POLL)

    def _collect(self, wait: float) -> None:
        if ended := self._executor.collect(wait):
            self._keep([self.held.pop(outcome.token) for outcome in ended], ended)

    def _keep(self, jobs: list[Job], outcomes: list[Outcome]) -> None:
        self._ended += jobs
        self._outcomes += outcomes
        self._forfeit = {token for token in self._forfeit if token in self.held}
        for outcome in outcomes:
            if outcome.delay:
                self._tend_at = 0.0  # it sets a timer
            if outcome.delay and outcome.kind in (Kind.RELEASED, Kind.UNSTARTED):
                due = time.monotonic() + outcome.delay / SECOND + 0.1
                self._snoozed_until = max(self._snoozed_until, due)

    def _may_leave(self, now: float) -> bool:
        if not (self._outcomes or self._unanswered):
            return True
        if self._failures < 2 or now < self._stop_at + 2:
            return False
        log.error(
            "leaving %d outcomes unrecorded; their tasks return when the leases end", len(self._outcomes)
        )
        return True

    def _idle(self) -> bool:
        try:
            return time.monotonic() >= self._snoozed_until and self._remit.idle(self._link.store.census())
        except StoreUnavailable:
            return False

    def _next_exchange(self, room: int) -> float:
        if self._failures:
            return self._retry_at
        if self._outcomes or (room and (self._hungry or self._hinted)):
            return 0
        poll = _BUSY_PAUSE if self._hinted else _POLL if self.listening else _DEAF_POLL
        owed = self._tend_at if self._coasting else math.inf
        return min((self.answered_at or 0.0) + poll, self._due_at, self._renew_at, owed)

    def _exchange(self, room: int, now: float) -> bool:
        """Returns whether the store answered a demand."""
        tend = self._hinted or self._failures > 0 or now >= min(self._due_at, self._tend_at)
        if tend:
            self._hinted = False
        # Always with renewals, which go first, so that a worker never takes back its own tasks.
        recover = now >= max(self._due_at, self._recover_after) and not self._failures
        renew = recover or now >= self._renew_at or self._failures > 0
        live = [job for token, job in self.held.items() if token not in self._forfeit] if renew else []
        demand = self._demand(room, now)
        apart = self._filled and not (recover or self._failures) and self._plain()
        renewals = [Renewal(job.id, job.token) for job in live]
        request = Exchange(self._outcomes, renewals, demand, tend, recover, True, apart)
        try:
            reply = self._link.store.exchange(request, self._timeout)
        except (StoreUnavailable, ConfigError) as error:
            if self.answered_at is None and isinstance(error, ConfigError):
                raise
            self._failed(error, demand, now)
            return False
        self._coasting = not tend
        self._answered(reply, now, recover)
        if renew or not self.held:
            self._renewed_at, self._renew_at = now, now + self._interval
        self._settled(reply)
        self._renewed(live, reply, renew)
        filled = self._filled = demand is not None and len(reply.jobs) == len(demand.tokens)
        self._hungry = reply.more or demand is None or demand.repeat or filled or apart or not tend
        if not filled or (tend and reply.next_at is not None and reply.next_at <= reply.now):
            self._tend_at = 0.0
        elif tend:
            self._tend_at = now + _COAST
        if demand:
            self._appetite = min(max(_FEWEST_TOKENS, 4 * len(reply.jobs), self._appetite // 2), self._most)
        self._start(reply.jobs)
        return demand is not None

    def _plain(self) -> bool:
        """Whether the outcomes free no limit and put no task back, so that a claim need not wait for them."""
        completed = all(outcome.kind is Kind.COMPLETED for outcome in self._outcomes)
        return completed and all(job.bare for job in self._ended)

    def _demand(self, room: int, now: float) -> Demand | None:
        if self._unanswered and now - self._unanswered[1] < RESEND_WINDOW / SECOND / 2:
            return self._unanswered[0]
        self._unanswered = None
        if not room:
            return None
        self._turn += 1
        remit, tokens = self._remit, drafts.new_tokens(min(room, self._appetite))
        lease = round(remit.lease * SECOND)
        return Demand(self._session, self._turn, remit.name, lease, tokens, remit.names, remit.queues)

    def _failed(self, error: Exception, demand: Demand | None, asked_at: float) -> None:
        now = time.monotonic()
        if demand and not demand.repeat:
            demand.repeat = True
            self._unanswered = demand, asked_at
        if now - asked_at >= 0.9 * self._timeout:  # it may be slow, and not gone
            self._timeout = min(2 * self._timeout, max(self._link.settings.timeout, self._first_timeout) * 4)
        if not self._failures & (self._failures + 1):  # less often as it goes on
            log.warning("the store is unavailable, so outcomes are kept and tried again: %s", error)
        pause = min(0.01 * 2 ** min(self._failures, 10), self._interval / 2, 1.0)
        self._failures += 1
        self._retry_at = now + pause * random.uniform(0.5, 1)

    def _answered(self, reply: Reply, asked_at: float, recovered: bool) -> None:
        now = self.answered_at = time.monotonic()
        if self._failures or now - asked_at > self._interval:
            # Other workers were shut out too, and have outcomes to send and leases to renew.
            self._recover_after = now + self._interval
        elif recovered and self.held:
            self._recover_after = now + _RECOVERY_PAUSE
        if self._failures:
            log.info("the store answers again")
        self._failures, self._unanswered, self._timeout = 0, None, self._first_timeout
        if reply.more:
            self._due_at = now
        elif not self._coasting:
            left = math.inf if reply.next_at is None else (reply.next_at - reply.now) / SECOND
            if left <= 0:  # it may be a lease, which this worker will not yet recover
                left = min(max(self._recover_after - now, 0), 0.02)
            self._due_at = now + left

    def _settled(self, reply: Reply) -> None:
        logs.outcomes(self._ended, self._outcomes, reply.settled)
        self._outcomes, self._ended = [], []

    def _renewed(self, live: list[Job], reply: Reply, all_of_them: bool) -> None:
        for job, (verdict, expiry) in zip(live, reply.renewed, strict=True):
            if verdict is not Verdict.OK:
                if not expiry:
                    self._forfeit.add(job.token)
                self._executor.stop(
                    [job.token], Stop.CANCELLED if verdict is Verdict.CANCELLED else Stop.LOST
                )
        if reply.cancels != self._cancels and self.held and not all_of_them:
            self._renew_at = 0  # renewing is how to learn whose task it was
        self._cancels = reply.cancels

    def _start(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        if self.stopping or time.monotonic() >= self._warning - self._interval:
            self._keep(jobs, [policy.unstarted(job) for job in jobs])
            return
        for job in jobs:
            self.held[job.token] = job
        self._executor.submit(jobs, self.horizon)
