"""Sampling the running totals into the stored history. Each minute, the first worker to look does it."""

from __future__ import annotations

import random

from dibs.client import key_values
from dibs.client.session import StoreSession
from dibs.client.stats_history import KIND, NAME, as_write
from dibs.core import samples
from dibs.core.key_values import KeyValueQuery
from dibs.core.records import SECOND
from dibs.core.samples import INTERVAL

# Workers look up to this many seconds after a sample is due, so that most find it already taken.
_SPREAD = 2.0


class Sampler:
    def __init__(self, session: StoreSession) -> None:
        self._session = session

    def sample_if_due(self) -> float:
        """Take this minute's sample, unless another worker has. Returns the seconds until the next."""
        page = self._session.store.read_key_values(KeyValueQuery(KIND, due=True))
        # A sample that is due in over a minute was taken before the clock stepped back.
        if page.next_due is None or page.next_due > page.now + INTERVAL:
            self.sample()
        return (INTERVAL - page.now % INTERVAL) / SECOND + random.uniform(0, _SPREAD)

    def sample(self, at_one_instant: bool = False) -> None:
        """Take a sample now. If another worker's is stored first, that one counts in its place."""
        store = self._session.store
        _, entry = key_values.get(store, KIND, NAME)
        counts = store.queue_counts()
        if history := entry and samples.read(entry.value):
            history.add(counts, at_one_instant)
        store.write_key_values([as_write(history or samples.begin(counts), entry.version if entry else 0)])
