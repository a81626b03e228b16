"""Stand-ins that pass every call on to a real store: one takes notes, and one has no token check."""

import threading
import time

from msgspec.structs import replace

from dibs.core.records import SECOND, Verdict
from tests.chaos.history import LEASE, Granted, Stalled, Wrote, now, unstepped

_NOTABLE = LEASE / 15 * SECOND
_BEAT = 0.04


class Around:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        return getattr(self._store, name)


class Witness(Around):
    """Writes down what the store answers before its caller can act on it."""

    def __init__(self, store, history, worker):
        super().__init__(store)
        self._history = history
        self._worker = worker
        self._waiting = {}  # by thread, since when its exchange has been in flight
        self._batches = {}  # by writer, the number of its latest batch and when that was first sent
        self._failing_since = None
        self.answered = threading.Event()

    def exchange(self, request, timeout=None):
        sent, thread = now(), threading.get_ident()
        since = self._waiting[thread] = self._failing_since or sent
        try:
            reply = self._store.exchange(request, timeout)
        except Exception:
            self._failing_since = self._failing_since or sent
            raise
        finally:
            del self._waiting[thread]
        self._failing_since, heard = None, now()
        self._history.write(
            *(
                Wrote(outcome.id, outcome.token, outcome.kind.value, verdict is Verdict.OK, sent)
                for outcome, verdict in zip(request.outcomes, reply.settled, strict=True)
            ),
            *(
                Wrote(renewal.id, renewal.token, "renewal", verdict is Verdict.OK, sent, unstepped(expiry))
                for renewal, (verdict, expiry) in zip(request.renewals, reply.renewed, strict=True)
            ),
            *(Granted(job.id, job.token, job.fence, heard) for job in reply.jobs),
        )
        self._note_stall(since, heard)
        self.answered.set()
        return reply

    def write(self, batch):
        # A resend gets the first answers, so the time that counts is that of the first try.
        if self._batches.get(batch.writer, (None,))[0] != batch.number:
            self._batches[batch.writer] = batch.number, now()
        sent = self._batches[batch.writer][1]
        at, answers = self._store.write(batch)
        self._history.write(
            *(
                Wrote(write.task_id, write.token, "step", answer.verdict is Verdict.OK, sent)
                for write, answer in zip(batch.writes, answers, strict=True)
                if write.token  # A fork copies its steps without one.
            )
        )
        return at, answers

    def save_step(self, step):
        return self._step(step.write.task_id, step.write.token, lambda: self._store.save_step(step))

    def atomic(self, task_id, token, *rest):
        return self._step(task_id, token, lambda: self._store.atomic(task_id, token, *rest))

    def _step(self, task_id, token, write):
        sent = now()
        verdict, step = write()
        self._history.write(Wrote(task_id, token, "step", verdict is Verdict.OK, sent))
        return verdict, step

    def keep_pulse(self):
        """Note stalls as they go on, since the worker may be killed before one ends."""
        last = now()
        while True:
            time.sleep(_BEAT)
            since, beat = min(last, self._failing_since or last, *self._waiting.values()), now()
            self._note_stall(since, beat)
            last = beat

    def _note_stall(self, began, ended):
        if ended - began >= _NOTABLE:
            self._history.write(Stalled(self._worker, began, ended))


class Unguarded(Around):
    """Takes any token for the task's current one."""

    def exchange(self, request, timeout=None):
        outcomes, renewals = (
            [replace(write, token=self._current(write.id, write.token)) for write in writes]
            for writes in (request.outcomes, request.renewals)
        )
        return self._store.exchange(replace(request, outcomes=outcomes, renewals=renewals), timeout)

    def write(self, batch):
        return self._store.write(replace(batch, writes=list(map(self._with_current_token, batch.writes))))

    def save_step(self, step):
        return self._store.save_step(replace(step, write=self._with_current_token(step.write)))

    def _with_current_token(self, write):
        return replace(write, token=write.token and self._current(write.task_id, write.token))

    def _current(self, task_id, token):
        (record,) = self._store.get([task_id], slim=True)
        return (record and record.token) or token
