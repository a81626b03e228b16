"""The store loop: each exchange records outcomes, does maintenance and claims for the free slots.

Each time round, `_loop` collects the outcomes that the executor has, renews the leases if that is due, and
asks `Pacing` what the next exchange should carry. `_exchange` sends that to `Store.exchange`, and gives the
claimed jobs to the executor. An outcome stays in `Unrecorded` until the store has answered for it.

The engine keeps no timer for a retry. The store holds the task until it is due, and a reply says when
maintenance next has work. The exchange at that time makes the task ready, and any worker may then claim it.
"""

from __future__ import annotations

import logging
import math
import random
import time

from msgspec.structs import replace

from dibs.client import clock
from dibs.client.session import StoreSession
from dibs.core import retry
from dibs.core.exchange import ClaimRequest, Exchange, Job, Reply
from dibs.core.ids import new_id, new_tokens
from dibs.core.model import TaskError
from dibs.core.records import SECOND, Kind
from dibs.errors import ConfigError, StoreUnavailable
from dibs.worker import idleness, logs, observing
from dibs.worker.bulk_claims import BulkClaims
from dibs.worker.bulk_executor import BulkExecutor
from dibs.worker.config import Subscription, WorkerConfig
from dibs.worker.executor import Executor
from dibs.worker.failure_hooks import FailureHooks
from dibs.worker.leases import Leases
from dibs.worker.missing_keys import MissingKeys
from dibs.worker.pacing import FAST_POLL, POLL, Pacing, Part, Pending
from dibs.worker.stops import Stop
from dibs.worker.unrecorded import Batch, Unrecorded

log = logging.getLogger("dibs.worker")

# Microseconds. Under short retention, nearly every exchange would otherwise delete a task or two.
_DELETION_SLACK = 100_000

_WRITE_LOCK_WAIT = 0.01  # The longest wait for SQLite's write lock before an exchange is put together.
_MAX_SET_ASIDE = 100  # With this many outcomes that the store will not take, the worker stops claiming.


class Engine:
    """One thread calls `run`. Any thread may call the other public methods."""

    _PEEK_LIFE = 0.02  # Seconds for which a claim relies on the last peek at the bulk tasks.

    def __init__(self, session: StoreSession, config: WorkerConfig, executor: Executor) -> None:
        self._session = session
        self._executor = executor
        self._clock = clock.StoreClock()
        self._leases = Leases(session, config.lease, self._clock)
        self._slots = config.concurrency * max(executor.processes, 1)
        self._pacing = Pacing(self._slots, self._leases.interval, max(session.settings.timeout, 0.25))
        self._unrecorded = Unrecorded()
        self.running: dict[str, Job] = {}  # by token: the jobs whose code may still run
        self.listening = False  # The store's notifications are arriving, so polls can be rare.
        self.ticks_are_due = False  # The scheduler is still enqueueing, so the worker is not idle.
        self._requester, self._claims_made = new_id(), 0
        self._cancels: int | None = None  # the latest `Reply.cancels`
        self._failing = False  # The latest exchange raised an error.
        # Instants on the monotonic clock.
        self._check_clock_at = self._check_idle_at = self._snoozed_until = 0.0
        self._stop_at = self._drain_at = math.inf
        self._configure(config)

    def _configure(self, config: WorkerConfig) -> None:
        self._config = config
        self._missing_keys = MissingKeys(config.handlers)
        self._failure_hooks = FailureHooks(config)
        self._bulk = BulkClaims(config, self._slots, self._PEEK_LIFE) if config.bulk else None
        if isinstance(self._executor, BulkExecutor):
            self._executor.handlers = config.handlers
        elif config.bulk:
            self._executor = BulkExecutor(self._executor, config.handlers)

    @property
    def stopping(self) -> bool:
        return self._stop_at < math.inf

    @property
    def reachable(self) -> bool:
        """Whether the last exchange was answered, and not long ago."""
        if self._failing or self._pacing.answered_at is None:
            return False
        answered_at = max(self._pacing.answered_at, self._leases.answered_at)
        return time.monotonic() - answered_at < max(self._config.lease, 5 * POLL)

    def notify(self) -> None:
        """Note that the store may have something new."""
        if not self._pacing.notified:
            self._pacing.notified = True
            self._executor.wake()

    @property
    def is_losing_races(self) -> bool:
        """Whether it keeps being woken for tasks that it does not get."""
        return self._pacing.empty_claims >= 3

    def set_peers(self, count: int) -> None:
        """Say how many other workers have room for the same tasks."""
        self._pacing.peers = count

    def stop(self, grace: float) -> None:
        """Claim no more, and stop what still runs after `grace`. Safe in a signal handler."""
        now = time.monotonic()
        self._drain_at = min(self._drain_at, now + grace / 2)
        self._stop_at = min(self._stop_at, now + grace)
        self._executor.wake()

    def watch(self) -> None:
        """Stop the handlers whose lease or grace is ending. This never waits on the store."""
        # The tokens are read first, so that no job is newer than the deadline that it is judged by.
        tokens, now = list(self.running), time.monotonic()
        if now >= self._leases.stop_deadline:
            self._executor.stop(tokens, Stop.LOST)
        elif now >= self._stop_at:
            self._executor.stop(tokens, Stop.SHUTDOWN)
        elif now >= self._drain_at:
            self._executor.drain()
        self._stop_refused()
        self._executor.tick(self._leases.kill_deadline)

    def run(self, until_idle: bool) -> None:
        with self._leases.standby():
            self._loop(until_idle)

    def _loop(self, until_idle: bool) -> None:
        wait, announced_stop = 0.0, False
        while True:
            self._collect(wait)
            if self.running and self._unrecorded and not self._failing:
                self._gather()
            if self.stopping and not self.running and self._may_leave():
                return
            if self.stopping and self.running and not announced_stop:
                announced_stop = True
                log.info("stopping once %d running tasks end; signal again to hurry", len(self.running))
            if time.monotonic() >= self._leases.renew_at:
                self._renew()
            wait = self._exchange_if_due()
            if until_idle and not (wait or self.running or self._unrecorded or self._pacing.claim_again):
                if not self._failing and self._idle():
                    return
                self._pacing.due_at = min(self._pacing.due_at, time.monotonic() + FAST_POLL)

    def _gather(self) -> None:
        """Let the tasks that are about to end join the next exchange, so that they need none of their own."""
        pacing, running, unrecorded = self._pacing, self.running, self._unrecorded
        before = len(unrecorded)
        if pacing.wants_more(before, len(running)) and (longest := pacing.gathering_time()):
            until = time.monotonic() + longest
            while pacing.wants_more(len(unrecorded), len(running)) and time.monotonic() < until:
                time.sleep(longest / 6)  # `collect` cannot wait for less than a millisecond.
                self._collect(0)
            pacing.gathered(len(unrecorded) - before)
        if running:
            self._session.store.await_write_lock(_WRITE_LOCK_WAIT)
            self._collect(0)

    def _exchange_if_due(self) -> float:
        """Make the exchange that is due and return 0, or return how long to wait for one."""
        unrecorded, now = self._unrecorded, time.monotonic()
        batch = unrecorded.next_batch(self._pacing.max_bytes)
        # Claiming faster than outcomes are recorded would pile them up in memory.
        behind = len(batch.jobs) < len(unrecorded.jobs) or len(unrecorded.set_aside) >= _MAX_SET_ASIDE
        room = 0 if self.stopping or behind else self._executor.room()
        pending = Pending(
            outcomes=bool(batch.jobs),
            set_aside=bool(unrecorded.set_aside),
            room=room,
            resend=bool(self._leases.undelivered),
        )
        parts, next_at = self._pacing.next_parts(pending, self.listening, now)
        if not parts:
            return max(min(next_at, self._leases.renew_at, now + POLL) - now, 1e-6)
        if Part.OUTCOMES not in parts:
            batch = unrecorded.set_aside[0] if Part.SET_ASIDE in parts else Batch()
        self._exchange(parts, batch, self._claim_request(room) if Part.CLAIM in parts else None)
        while self._bulk and (rest := self._bulk.rest_of_call()):
            self._exchange([Part.CLAIM], Batch(), self._new_claim(*rest))
        return 0.0

    def _exchange(self, parts: list[Part], batch: Batch, claim_request: ClaimRequest | None) -> None:
        """Send one exchange, and act on its reply or its failure."""
        pacing, run_maintenance = self._pacing, Part.MAINTENANCE in parts
        if run_maintenance:
            pacing.notified = False
        request = Exchange(outcomes=batch.outcomes, claim_request=claim_request, maintenance=run_maintenance)
        request.deletion_slack = _DELETION_SLACK
        if self._bulk and (claim_request or run_maintenance):
            request.peek = self._bulk.peek
        # A claim may need the slots that the outcomes free at their limits.
        request.overlap = pacing.claim_filled and all(job.has_no_limits for job in batch.jobs)
        asked_at = time.monotonic()
        if claim_request:
            # The store may take tasks even if its reply is lost. Renewals cover those until a reply comes.
            self._leases.undelivered = claim_request
        try:
            self._failure_hooks.declare(self._session.store)
            reply = self._session.store.exchange(request, pacing.timeout(parts))
        except Exception as error:
            if pacing.answered_at is None and isinstance(error, ConfigError):
                raise  # A worker whose settings have never worked stops, instead of waiting for ever.
            self._failure_hooks.declare_again()
            self._exchange_failed(parts, batch, claim_request, error, asked_at)
            if self._bulk:
                self._start(self._bulk.release(), leases_are_fresh=False)
        else:
            self._exchange_answered(parts, batch, request, reply, asked_at)

    def _exchange_answered(
        self, parts: list[Part], batch: Batch, request: Exchange, reply: Reply, asked_at: float
    ) -> None:
        """Drop the outcomes that the store has now recorded, and start the jobs that it has given."""
        pacing, claim_request, run_maintenance = self._pacing, request.claim_request, request.maintenance
        now = time.monotonic()
        if self._bulk and request.peek:
            self._bulk.observe(reply, now)
        if self._failing and (run_maintenance or pacing.failures(parts)):
            log.info("the store answers again")
        self._failing = False
        pacing.answered(parts, claim_request, reply, asked_at, now)
        logs.outcomes(batch.jobs, batch.outcomes, reply.settled)
        self._leases.remove(batch.jobs)
        if Part.SET_ASIDE in parts:
            self._unrecorded.set_aside.popleft()
        elif Part.OUTCOMES in parts:
            self._unrecorded.remove(batch)
        if claim_request:
            fresh = self._leases.add(reply.jobs, asked_at)
            self._missing_keys.check(reply.jobs)
            self._start(self._bulk.hold_partial_calls(reply.jobs) if self._bulk else reply.jobs, fresh)
        self._follow_up(reply, run_maintenance and reply.overdue, asked_at, now)

    def _claim_request(self, room: int) -> ClaimRequest:
        """Return the request to send: the last one again if it went unanswered, or else a new one."""
        pacing = self._pacing
        if unanswered := self._leases.undelivered:
            # With no names it fetches what the first try took, and takes nothing new, which might fail again.
            return replace(unanswered, repeat=True, names={}, subscription="", max_bytes=pacing.max_bytes)
        subscription, count = self._config.subscription, min(room, pacing.claim_size)
        if self._bulk:
            subscription, count = self._bulk.next_claim(count, time.monotonic())
        if subscription.names and pacing.is_isolated(Part.CLAIM):
            # The store may be failing on one task. Asking for one name at a time lets the others through.
            subscription = Subscription(dict([random.choice(list(subscription.names.items()))]))
        return self._new_claim(subscription, count)

    def _new_claim(self, subscription: Subscription, count: int) -> ClaimRequest:
        config = self._config
        self._claims_made += 1
        return ClaimRequest(
            requester=self._requester,
            turn=self._claims_made,
            worker=config.name,
            lease=round(config.lease * SECOND),
            tokens=new_tokens(count),
            names=subscription.names,
            queues=config.queues,
            max_bytes=self._pacing.max_bytes,
            subscription=subscription.id,
        )

    def _start(self, jobs: list[Job], leases_are_fresh: bool) -> None:
        """Hand claimed jobs to the executor, or give them back if it is not safe to start them."""
        leases = self._leases
        if not leases_are_fresh and jobs and not self.stopping:
            # The reply was slow, so these leases may be nearly over, or even lost.
            safe = self._renew() and time.monotonic() < leases.stop_deadline - leases.interval
            refused = leases.refused
            self._give_back([job for job in jobs if not safe or job.token in refused])
            jobs = [job for job in jobs if safe and job.token not in refused]
        if self.stopping:
            self._give_back(jobs)
        elif jobs:
            self.running |= {job.token: job for job in jobs}
            self._executor.submit(jobs, leases.kill_deadline)

    def _give_back(self, jobs: list[Job]) -> None:
        self._unrecorded.add(jobs, [retry.unstarted(job) for job in jobs])

    def _collect(self, wait: float) -> None:
        """Wait up to `wait` seconds for the executor's outcomes, and queue them for the next exchange."""
        if not (outcomes := self._executor.collect(wait)):
            return
        self._unrecorded.add([self.running.pop(outcome.token) for outcome in outcomes], outcomes)
        for outcome in outcomes:
            if outcome.delay:
                self._pacing.maintain_at = 0.0  # It sets a timer, and maintenance says when that is due.
                if outcome.kind in (Kind.RELEASED, Kind.UNSTARTED):
                    due = time.monotonic() + outcome.delay / SECOND + 0.1
                    self._snoozed_until = max(self._snoozed_until, due)

    def _follow_up(self, reply: Reply, overdue: bool, asked_at: float, now: float) -> None:
        """Act on what a reply says of the store's clock, of cancellations and of expired leases."""
        if self._clock.observe(reply.now, asked_at, now, overdue):
            log.warning("the store's clock has stepped forward; live workers get time to renew their leases")
            self._leases.renew_at = 0.0
        if self._cancels not in (None, reply.cancels):
            self._leases.renew_at = 0.0  # A renewal tells whether the cancelled task is one of these.
        self._cancels = reply.cancels
        if overdue:
            pacing = self._pacing
            pacing.recover_after = max(pacing.recover_after, self._clock.trusted_from(self._config.lease))
            if now >= pacing.recover_after:
                self._renew(recover=True)
                pacing.recovered(now, busy=bool(self.running))
        if now >= self._check_clock_at or (self._clock.stepped_back and self._check_clock_at == math.inf):
            self._repair_clock_step()

    def _repair_clock_step(self) -> None:
        """This runs after a step back, and once at the start in case there was one while no worker ran."""
        try:
            if clock.repair(self._session, self._clock.stepped_back):
                log.warning("the store's clock has stepped back; limits and leases now follow the new time")
                self._pacing.due_at = self._leases.renew_at = 0.0
            self._clock.stepped_back, self._check_clock_at = False, math.inf
        except Exception as error:
            log.warning("the store's clock could not be checked, and will be again: %s", error)
            self._check_clock_at = time.monotonic() + POLL

    def _renew(self, recover: bool = False) -> bool:
        """Renew the leases, and with `recover` take back expired ones. Return whether the store answered."""
        if not (answered := self._leases.renew(recover)):
            self._pacing.defer_recovery(time.monotonic())
        self._stop_refused()
        if recover and self._leases.recovered:
            recovered, self._leases.recovered = self._leases.recovered, []
            if self._executor.is_observed():
                for attempt in observing.expired_attempts(self._session.store, recovered):
                    self._executor.report_failure([attempt])
        return answered

    def _stop_refused(self) -> None:
        """Stop the handlers whose renewals the store has refused."""
        if refused := self._leases.refused:
            for why in (Stop.CANCELLED, Stop.LOST):
                self._executor.stop([token for token in refused if refused[token] is why], why)

    def _exchange_failed(
        self,
        parts: list[Part],
        batch: Batch,
        claim_request: ClaimRequest | None,
        error: Exception,
        asked_at: float,
    ) -> None:
        """Plan the next try of an exchange that raised. `Unrecorded` says how a bad outcome is found."""
        failures = self._pacing.failures(parts)
        # Any other error is the store's answer to this very request, and waiting will not change it.
        transient = isinstance(error, StoreUnavailable | ConfigError)
        if not failures & (failures + 1):  # at the 1st, 2nd, 4th, 8th failure and so on
            problem = "is unavailable" if transient else "refused an exchange"
            log.warning("the store %s, so outcomes are kept and tried again: %s", problem, error)
        self._failing = True
        self._pacing.failed(parts, asked_at, time.monotonic(), self._leases.answered_at > asked_at)
        if Part.OUTCOMES in parts:
            self._unrecorded.failed(batch, alone=len(parts) == 1)
        elif Part.SET_ASIDE in parts and transient:
            self._unrecorded.set_aside.rotate(-1)
        elif Part.SET_ASIDE in parts:
            self._replace_refused(self._unrecorded.set_aside.popleft(), error)
        elif claim_request and claim_request.repeat and len(parts) == 1 and not transient:
            log.error("a claim cannot be fetched; its tasks return when their leases end: %s", error)
            self._leases.undelivered = None

    def _replace_refused(self, batch: Batch, error: Exception) -> None:
        """Record a dead letter in place of an outcome that the store refuses, or else give the task up."""
        (job,), (outcome,) = batch.jobs, batch.outcomes
        if batch.is_substitute:
            log.error(
                "%s %s cannot be recorded, and returns when its lease ends: %s", job.name, job.id, error
            )
            self._leases.remove([job])
            return
        reason = TaskError(
            "OutcomeRefused", f"the store refused this attempt's outcome ({outcome.kind}): {error}"
        )
        substitute = retry.dead_letter(job, reason)
        self._unrecorded.set_aside.append(Batch([job], [substitute], is_substitute=True))
        self._executor.report_failure([observing.failed_attempt(job, substitute)])

    def _may_leave(self) -> bool:
        """Whether a stopping worker has told the store everything, or has tried for long enough."""
        if not (self._unrecorded or self._leases.undelivered):
            return True
        if not self._failing or self._pacing.failures() < 2 or time.monotonic() < self._stop_at + 2:
            return False
        log.error(
            "leaving %d outcomes unrecorded; their tasks return when the leases end", len(self._unrecorded)
        )
        return True

    def _idle(self) -> bool:
        began = time.monotonic()
        if self.ticks_are_due or began < max(self._snoozed_until, self._check_idle_at):
            return False
        try:
            return idleness.is_idle(self._session.store, self._config)
        except Exception as error:
            log.warning("the store could not say whether work remains: %s", error)
            return False
        finally:
            # The check reads every lane, so it may take only a tenth of the time.
            self._check_idle_at = began + 10 * (time.monotonic() - began)
