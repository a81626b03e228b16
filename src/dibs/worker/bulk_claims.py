"""Gathering the tasks of bulk calls, while they wait in the store and not in the worker.

1. Each claim comes with a peek, which says how many tasks of each bulk name are ready, and since when.
2. A name is *due* once it has enough for a call, or its oldest task has waited for `wait`. Claims ask for the
   due names together with the ordinary ones, so the store chooses between them by priority, turn and age.
3. If a claim brings part of a call, the engine at once claims the rest by name, and then starts the call.

These are pure rules: every instant is passed in, and nothing here calls a store.
"""

from __future__ import annotations

import functools
import math

from dibs.core.exchange import Job, Peek, Reply
from dibs.core.records import EXCHANGE_ROWS
from dibs.worker.config import Subscription, WorkerConfig
from dibs.worker.pacing import POLL


class BulkClaims:
    """Decides what each claim of a worker with bulk handlers asks for."""

    def __init__(self, config: WorkerConfig, slots: int, peek_life: float) -> None:
        """A claim relies on a peek for `peek_life` seconds."""
        self._config = config
        self._bulk = config.bulk
        self._peek_life = peek_life
        # The peek counts whole calls, and enough of them for the largest claim.
        most = min(slots, EXCHANGE_ROWS)
        counts = {name: math.ceil(most / bulk.size) * bulk.size for name, bulk in self._bulk.items()}
        self.peek = Peek(counts, config.queues)
        # Making a subscription reads all of its names and queues, so each is made once.
        self._with_ordinary = functools.lru_cache(64)(self._subscribe_with_ordinary)
        self._alone = functools.cache(self._subscribe_alone)
        self._ready: dict[str, int] = {}  # how many tasks of each name the last peek counted
        self._due: frozenset[str] = frozenset()
        self._partial: dict[str, list[Job]] = {}  # the calls that the next claims are to fill
        self._just_looked = False  # The last claim was one for no task.
        self._outranked = False  # The last claim asked for due names, and got only ordinary tasks.
        self._peeked_at = self._looked_at = -math.inf  # on the monotonic clock

    def next_claim(self, count: int, now: float) -> tuple[Subscription, int]:
        """Return what to ask for and how many tasks, given that `count` could start."""
        # A claim for no task comes first if the peek is old, or urgent bulk tasks could find the slots taken.
        # It names every handler, and is made at each poll too, so that limits keep the bulk tasks' places.
        must_look = now >= min(self._peeked_at + self._peek_life, self._looked_at + POLL)
        self._just_looked = must_look and not self._just_looked
        if self._just_looked:
            self._looked_at = now
            return self._config.subscription, 0
        # Taking more than a name's full calls would start a partial one early. But while other tasks go
        # first, that bound would only keep their claims small.
        for name in () if self._outranked else self._due:
            ready, size = self._ready[name], self._bulk[name].size
            if ready > size and ready % size:
                count = min(count, ready - ready % size)
        return self._with_ordinary(self._due), count

    def _subscribe_with_ordinary(self, due: frozenset[str]) -> Subscription:
        names = {
            name: most for name, most in self._config.names.items() if name in due or name not in self._bulk
        }
        return Subscription.of(names, self._config.queues)

    def _subscribe_alone(self, name: str) -> Subscription:
        return Subscription.of({name: self._config.names[name]}, self._config.queues)

    def observe(self, reply: Reply, now: float) -> None:
        """Take in a reply's peek, and add to the reply whether a name has become due, and when one will."""
        self._peeked_at = now
        self._ready = {name: count for name, (count, _) in reply.peeked.items()}
        due = set()
        for name, (count, oldest) in reply.peeked.items():
            bulk = self._bulk[name]
            due_at = oldest + bulk.wait
            if count >= bulk.size or due_at <= reply.now:
                due.add(name)
            elif reply.next_at is None or due_at < reply.next_at:
                reply.next_at = due_at
        reply.more |= not due <= self._due
        if reply.jobs or not due:
            self._outranked = bool(due & self._due) and all(job.name not in self._bulk for job in reply.jobs)
        self._due = frozenset(due)

    def hold_partial_calls(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs to start now. The rest are kept until the claim from `rest_of_call` is answered."""
        claimed, self._partial = self._partial, {}
        asked_for = next(iter(claimed), None)
        start = []
        for job in jobs:
            if job.name in self._bulk and not job.suspect:
                claimed.setdefault(job.name, []).append(job)
            else:
                start.append(job)
        # If the claim for the rest of a call has added nothing to it, the call starts as it is.
        if asked_for and len(start) == len(jobs):
            start += claimed.pop(asked_for)
        for name, members in claimed.items():
            over = len(members) % self._bulk[name].size
            if over and name in self._ready:
                members, self._partial[name] = members[:-over], members[-over:]
            start += members
        return start

    def rest_of_call(self) -> tuple[Subscription, int] | None:
        """Return what to ask for to fill a partial call, if one is held."""
        for name, members in self._partial.items():
            return self._alone(name), self._bulk[name].size - len(members)
        return None

    def release(self) -> list[Job]:
        """Stop filling the partial calls, and return their jobs."""
        partial, self._partial = self._partial, {}
        return [job for members in partial.values() for job in members]
