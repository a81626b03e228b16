"""Why an attempt ended without a result.

A fault explains an ending only if it is of the right kind, and could reach that worker during that attempt.
A lapsed lease also needs the worker to have been measurably out of touch for half a lease. Load, large values
and a slow link are not faults, and explain nothing. A clock step explains only what
docs/reference/guarantee.md says
that it can cost.
"""

from dibs.core.records import SECOND, Kind
from tests.chaos.evidence import UNHEARD, grouped
from tests.chaos.history import GRACE, LEASE, Fault, Stalled

PLANNED = "planned"

_LEASE = LEASE * SECOND
# What a fault sets off is not over in the same instant.
_WAKE = _LEASE / 5
_INTENDED = {
    (Kind.FAILED, "Planned"): "Planned",
    (Kind.FAILED, "Fatal"): "Fatal",
    (Kind.SUSPENDED, None): "Suspend",
    (Kind.CONTINUED, None): "Continue",
}
_KILLS = ("kill supervisor", "kill worker")
_FREEZES = ("freeze supervisor", "freeze tree", "freeze inline", "freeze claimer")
_NETWORK = ("drop reply", "delay", "silence", "cut")


class Causes:
    def __init__(self, evidence):
        self._evidence = evidence
        self._faults = evidence.events[Fault]
        self._stalls = grouped(evidence.events[Stalled], lambda stall: stall.worker)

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
            return self._terminated(attempt) or self._lapsed(attempt)
        if attempt.error in ("LeaseLost", "StoreUnavailable"):
            return self._lapsed(attempt)
        if attempt.error == "TimeoutError" and raised:  # ctx.atomic gets at least a third of the lease
            overdue = raised.at - self._evidence.starts[attempt.token].at >= _LEASE / 3
            return (overdue and self._blame(attempt)) or self._stepped_back(raised.at)
        return None

    def _stepped_back(self, instant):
        """PostgreSQL times an idle transaction in a signal handler, where libfaketime can give the true time.

        While the clock is a day behind, the server then takes the transaction to have been idle for a day.
        """
        steps = [f for f in self._faults if f.kind == "clock back" and f.began <= instant]
        undone = [f for f in self._faults if f.kind == "clock forward" and f.ended + _WAKE < instant]
        return "clock back" if len(steps) > len(undone) else None

    def _upon(self, attempt, kinds):
        return [f for f in self._faults if f.victim == attempt.worker and f.kind in kinds]

    def _killed(self, attempt):
        # A claim that was on its way may be granted after the kill, so there is no lower bound.
        return next((f.kind for f in self._upon(attempt, _KILLS) if f.began <= attempt.ended), None)

    def _child_killed(self, attempt):
        start = self._evidence.starts.get(attempt.token)
        for fault in self._upon(attempt, ["kill child"]):
            if _meets(fault, attempt) and (start is None or start.pid == fault.pid):
                return fault.kind
        return None

    def _terminated(self, attempt):
        faults = self._upon(attempt, ["terminate", "closing"])
        return next((f.kind for f in faults if f.began + GRACE * SECOND <= attempt.ended), None)

    def _lapsed(self, attempt):
        spans = [*self._stalls[attempt.worker], *self._upon(attempt, _FREEZES)]
        # A worker renews all of its leases together, so the last renewal may be older than this claim.
        silent = _covered(spans, attempt.began - _LEASE, attempt.ended)
        if silent < _LEASE / 2 or not any(_meets(span, attempt) for span in spans):
            return None
        return self._blame(attempt)

    def stepped_past(self, attempt):
        """The two ways in which a forward step may cost the lease of a worker that is in touch."""
        for step in self._evidence.forward_steps(attempt.began, attempt.ended):
            resent = attempt.token.endswith(UNHEARD) and any(
                _meets(f, attempt) for f in self._suspects(attempt)
            )
            if resent or self._missed(step):
                return step.kind
        return None

    def _missed(self, forward):
        """Whether someone was out of touch from the step back until this one, and so saw neither."""
        back = max(f.ended for f in self._faults if f.kind == "clock back" and f.ended <= forward.began)
        away = (f for f in self._faults if f.kind in (*_FREEZES, "silence"))
        return any(f.began <= back + _LEASE / 2 and abs(f.ended - forward.ended) <= _LEASE / 2 for f in away)

    def _suspects(self, attempt):
        return self._upon(attempt, _FREEZES + _NETWORK) + [
            f for f in self._faults if f.kind == "crash server"
        ]

    def _blame(self, attempt):
        holders = [f for f in self._faults if f.kind in (*_FREEZES, "delay", "silence")]
        for suspects in (self._suspects(attempt), holders if self._evidence.locks else []):
            if met := [fault for fault in suspects if _meets(fault, attempt)]:
                return max(met, key=lambda fault: _covered([fault], attempt.began, attempt.ended)).kind
        return None


def _meets(span, attempt):
    return span.began <= attempt.ended and attempt.began <= span.ended + _WAKE


def _covered(spans, began, ended):
    """How much of the time from `began` to `ended` lies in some span."""
    total, reached = 0, began
    for span in sorted(spans, key=lambda span: span.began):
        until = min(span.ended, ended)
        total += max(until - max(span.began, reached), 0)
        reached = max(reached, until)
    return total
