"""Why an attempt ended without a result.

A fault explains an ending only if it is of the right kind, and could reach that worker during that attempt.
A lapsed lease also needs the worker to have been measurably out of touch for half a lease. Load, large values
and a slow link are not faults, and explain nothing. A clock step explains only what
docs/reference/guarantee.md says that it can cost.
"""

from dibs.core.records import SECOND, Kind
from tests.chaos.history import GRACE, LEASE, TIMEOUT, Fault, Stalled, grouped
from tests.chaos.spans import Spans, covered, merged

# How long TCP may still deliver a call after its sender has stopped waiting for it.
LATEST_ARRIVAL = 3 * LEASE * SECOND
PLANNED = "planned"

_LEASE = LEASE * SECOND
# What a fault sets off is not over in the same instant.
_WAKE = _LEASE / 5
_INTENDED = {
    (Kind.FAILED, "Planned"): "Planned",
    (Kind.FAILED, "Fatal"): "Fatal",
    (Kind.SUSPENDED, None): "Suspend",
    (Kind.CONTINUED, None): "Continue",
    (Kind.RELEASED, None): "Snooze",
}
_KILLS = ("kill supervisor", "kill worker")
_STOPS = ("terminate", "closing")
_FREEZES = ("freeze supervisor", "freeze tree", "freeze inline", "freeze claimer")
_PARTITIONS = ("partition", "drop requests", "drop replies", "packet loss")
_NETWORK = ("drop reply", "delay", "silence", "cut", *_PARTITIONS)
_OUTAGES = ("crash server", "isolate server")
_ABSENCES = (*_FREEZES, "silence", *_PARTITIONS)
_NONE = Spans([])


class Causes:
    def __init__(self, evidence):
        self._evidence = evidence
        self._faults = Spans(evidence.events[Fault])
        # Each process has a name of its own, and few faults strike it before one ends it.
        self._by_victim = grouped(evidence.events[Fault], lambda fault: fault.victim)
        stalls = grouped(evidence.events[Stalled], lambda stall: stall.worker)
        self._stalls = {worker: Spans(merged(spans)) for worker, spans in stalls.items()}
        self._timed = {attempt.token for task in evidence.named("overdue") for attempt in task.attempts}

    def of(self, attempt):
        """PLANNED, a kind of fault, or None if nothing explains it."""
        raised = self._evidence.raised.get(attempt.token)
        if planned := _INTENDED.get((attempt.kind, attempt.error)):
            return PLANNED if raised and raised.error == planned else None
        if attempt.kind is Kind.CANCELLED:  # Another rule says which tasks may end so.
            return PLANNED
        if attempt.kind is Kind.LOST:
            return self._killed(attempt) or self._lapsed(attempt) or self.stepped_past(attempt)
        if attempt.kind is Kind.CRASHED:
            # A watchdog that wakes past its deadline kills the children.
            return self._child_killed(attempt) or self._lapsed(attempt)
        if attempt.error == "Interrupted":
            # A child that is killed for one lapsed lease takes its other tasks with it.
            return self.terminated(attempt) or self._given_back(attempt, raised) or self._lapsed(attempt)
        if attempt.error in ("LeaseLost", "StoreUnavailable"):
            return self._lapsed(attempt)
        if attempt.error == "TimeoutError" and attempt.token in self._timed:
            return PLANNED if attempt.ended - attempt.began >= TIMEOUT * SECOND else None
        if attempt.error == "TimeoutError" and raised:  # ctx.atomic gets at least a third of the lease
            overdue = raised.at - self._evidence.starts[attempt.token].at >= _LEASE / 3
            return (overdue and self._blame(attempt)) or self._timed_out_early(attempt)
        return None

    def _timed_out_early(self, attempt):
        """PostgreSQL times an idle transaction by the wall clock, so a forward step makes it a day old."""
        return "clock forward" if self._evidence.forward_steps(attempt.began, attempt.ended) else None

    def _upon(self, attempt, kinds):
        return [fault for fault in self._by_victim[attempt.worker] if fault.kind in kinds]

    def _stalls_of(self, worker, began, ended):
        return self._stalls.get(worker, _NONE).during(began, ended)

    def _killed(self, attempt):
        # A claim that was on its way may be granted after the kill, so there is no lower bound.
        return next((f.kind for f in self._upon(attempt, _KILLS) if f.began <= attempt.ended), None)

    def _child_killed(self, attempt):
        start = self._evidence.starts.get(attempt.token)
        for fault in self._upon(attempt, ["kill child"]):
            if _meets(fault, attempt) and (start is None or start.pid == fault.pid):
                return fault.kind
        return None

    def terminated(self, attempt):
        return self._stopping_since(attempt, attempt.ended - GRACE * SECOND)

    def _given_back(self, attempt, raised):
        """In the second half of its grace, a worker suspends a task that reaches a new step."""
        if raised and raised.error == "Suspend":
            return self._stopping_since(attempt, raised.at - GRACE * SECOND / 2)
        return None

    def _stopping_since(self, attempt, moment):
        return next((f.kind for f in self._upon(attempt, _STOPS) if f.began <= moment), None)

    def _lapsed(self, attempt):
        # A worker renews all of its leases together, so the last renewal may be older than this claim.
        since = attempt.began - _LEASE
        freezes = (fault for fault in self._faults.during(since, attempt.ended) if fault.kind in _FREEZES)
        spans = self._stalls_of(attempt.worker, since, attempt.ended)
        spans += (fault for fault in freezes if fault.victim == attempt.worker)
        silent = covered(spans, since, attempt.ended)
        if silent < _LEASE / 2 or not any(_meets(span, attempt) for span in spans):
            return None
        return self._blame(attempt)

    def stepped_past(self, attempt):
        """The ways in which a forward step may cost the lease of a worker that is in touch."""
        for step in self._evidence.forward_steps(attempt.began, attempt.ended):
            if self._undelivered(attempt, step) or self._missed(step):
                return step.kind
        return "clock forward" if self._claimed_by_a_late_try(attempt) else None

    def _claimed_by_a_late_try(self, attempt):
        """A try that a partition held up may arrive after the step has expired the receipt of its resend."""
        since = attempt.began - LATEST_ARRIVAL
        return (
            attempt.token not in self._evidence.grants
            and self._evidence.forward_steps(since, attempt.began)
            and any(f.began < attempt.began and since < f.ended for f in self._upon(attempt, _PARTITIONS))
        )

    def _undelivered(self, attempt, step):
        """Until a claim's reply arrives, its tasks are renewed by its receipt, which the step expires."""
        grant = self._evidence.grants.get(attempt.token)
        # A reply that came half a lease before the recovery left time to renew by the tokens.
        is_late = not grant or grant.at > max(step.began, attempt.ended - _LEASE / 2)
        return is_late and attempt.token not in self._evidence.starts

    def _missed(self, forward):
        """Whether someone was out of touch from the step back until this one, and so saw neither."""
        since = self._evidence.steps_back.latest(forward.began).ended + _LEASE / 2

        def spans_both(span):
            return span.began <= since and abs(span.ended - forward.ended) <= _LEASE / 2

        # One fault may follow another, and a connection may take a while to recover from the last.
        return any(
            spans_both(span)
            for fault in self._faults.during(since - _LEASE, forward.ended)
            if fault.kind in _ABSENCES
            for span in (fault, *self._stalls_of(fault.victim, fault.began, fault.ended))
        )

    def _met(self, attempt):
        return self._faults.during(attempt.began - _WAKE, attempt.ended)

    def _suspects(self, attempt):
        def reaches(fault):
            return fault.victim == attempt.worker and fault.kind in _FREEZES + _NETWORK

        return [fault for fault in self._met(attempt) if fault.kind in _OUTAGES or reaches(fault)]

    def _blame(self, attempt):
        suspects = self._suspects(attempt)
        if not suspects and self._evidence.locks:
            suspects = [fault for fault in self._met(attempt) if fault.kind in (*_ABSENCES, "delay")]
        longest = max(suspects, key=lambda f: covered([f], attempt.began, attempt.ended), default=None)
        return longest and longest.kind


def _meets(span, attempt):
    return span.began <= attempt.ended and attempt.began <= span.ended + _WAKE
