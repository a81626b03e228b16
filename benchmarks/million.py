"""dibs with 1,000,000 tasks in the store.

Filling is not timed, so piles are made side by side, and measured once all is quiet. The pile of ready
tasks serves three times: as foreign tasks, as the work of the memory row, and then as finished tasks.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks import races
from benchmarks.contenders import dibs
from benchmarks.environments import Failed, say
from benchmarks.results import Results
from benchmarks.rig import Options, Rig
from benchmarks.servers import Servers

PILES = ("foreign", "delayed", "waiting", "limited", "finished")
_READS = ("stats", "list", "explain")


class Million:
    def __init__(self, store: str, servers: Servers, results: Results, options: Options) -> None:
        self._store, self._servers, self._results, self._options = store, servers, results, options
        self._total = options.sized(1_000_000)
        self._patient = replace(options, timeout=options.timeout * 10)
        self._places, self._last = {}, {}

    def run(self, kinds: list[str]) -> None:
        with ExitStack() as self._undo:
            ready = "foreign" in kinds or "finished" in kinds
            first = self._prepare(
                [kind for kind in PILES[:2] if kind in kinds or (kind == "foreign" and ready)]
            )
            self._measure([kind for kind in first if kind in kinds])
            self._measure(self._prepare([kind for kind in reversed(PILES[2:]) if kind in kinds]))

    def _prepare(self, kinds: list[str]) -> list[str]:
        """Returns the piles that were made; the others have their failure on record."""
        jobs: dict[str, Callable[[], None]] = {}
        for kind in kinds:
            with self._results.attempt(self._store, ("behind", kind)):
                if kind != "finished":
                    self._places[kind] = self._undo.enter_context(self._servers.fresh(self._store))
                jobs[kind] = self._finish if kind == "finished" else partial(self._fill, kind)
        made, began = [], time.monotonic()
        with ThreadPoolExecutor() as pool:
            for kind, job in [(kind, pool.submit(job)) for kind, job in jobs.items()]:
                more = [("memory", "at the end"), ("bytes", "completed")] if kind == "finished" else []
                with self._results.attempt(self._store, ("behind", kind), *more):
                    job.result()
                    made.append(kind)
                    say(f"{self._store}: {self._total:,} {kind} after {time.monotonic() - began:.0f} s")
        return made

    def _fill(self, kind: str) -> None:
        place = self._places[kind]
        with Rig(dibs(self._store, patient=True), place.url, self._patient) as rig:
            empty = place.size()
            self._last[kind] = rig.ask("pile", kind, self._total)
        place.rest()
        if kind == "foreign":
            self._results.add("bytes", self._store, "queued", (place.size() - empty) / self._total)

    def _finish(self) -> None:
        """Work off the ready pile with one worker, and watch its memory."""
        if "foreign" not in self._last:
            raise Failed("the pile of ready tasks could not be made")
        place = self._places["finished"] = self._places["foreign"]
        self._last["finished"] = self._last["foreign"]
        who, sizes, before = dibs(self._store, 0, "coroutine", 1_000), [], place.size()
        with Rig(who, place.url, self._patient, self._total) as rig:
            worker = rig.start_worker()
            rig.await_marks("first")
            rig.until(lambda: sizes.append(worker.memory() / 1e6) or rig.marks("last"), "the drain", 0.25)
            races.finish(rig, who, self._total, 0.05)
        # The first tenth is left out: pools and caches are still filling.
        tenth = len(sizes) // 10
        early, late = sizes[tenth : 2 * tenth + 1], sizes[-tenth - 1 :]
        self._results.add("memory", self._store, "early on", statistics.median(early))
        self._results.add("memory", self._store, "at the end", statistics.median(late))
        queued = self._results.median("bytes", self._store, "queued")
        self._results.add("bytes", self._store, "completed", queued + (place.size() - before) / self._total)

    def _measure(self, kinds: list[str]) -> None:
        store, results, options = self._store, self._results, self._options
        # At 16 slots, since a large batch would hide the cost of each claim.
        who = dibs(store, 3_000, "coroutine")
        stranger = dibs(store, 3_000, "coroutine", name="other")
        for _ in range(options.repeat if kinds else 0):
            base = None
            with (
                results.attempt(store, *(("behind", kind) for kind in kinds)),
                self._servers.fresh(store) as empty,
            ):
                base = races.drain(who, empty.url, options)
            for kind in kinds:
                url = self._places[kind].url
                if base:
                    with results.attempt(store, ("behind", kind)):
                        rate = races.drain(stranger if kind == "foreign" else who, url, options)
                        results.add("behind", store, kind, base / rate)
                with results.attempt(store, *((row, kind) for row in _READS)), Rig(who, url, options) as rig:
                    for row, spent in rig.ask("reads", self._last[kind]).items():
                        results.add(row, store, kind, spent)
