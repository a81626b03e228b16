"""Exporting a whole namespace from one store and importing it into another, a page at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import methodcaller

import msgspec

from dibs.client import export_format, key_values, overrides, reading, schedules, stats_history
from dibs.client.claims import finish_cascades
from dibs.client.session import StoreSession
from dibs.core.hooks import HOOKS, KEEP_HOOKS
from dibs.core.ids import new_id
from dibs.core.key_values import KeyValueWrite
from dibs.core.records import BATCH_SIZE, Bundle, Hook, LimitState, Rule, Share, Verdict
from dibs.core.writes import LogId, LogPage, LogQuery
from dibs.stores.contract import PAGE_BYTES, PAGE_ROWS, ROW_OVERHEAD

_PAGE = 200


def export(session: StoreSession) -> Iterator[export_format.Line]:
    queue_counts = session.call(lambda store: store.queue_counts())
    yield export_format.Header(export_format.VERSION, queue_counts.fence)
    yield from (export_format.Pause(*pause) for pause in sorted(queue_counts.pauses))
    for page in key_values.pages(session, schedules.SCHEDULE):
        yield from (
            export_format.Schedule(one.name, export_format.as_text(one.value)) for one in page.entries
        )
    if samples := stats_history.exported(session):
        yield export_format.StatsHistory(export_format.as_text(samples))
    yield from (export_format.Share(share.key, float(share.weight)) for share in _shares(session))
    for key_value in session.call(lambda store: key_values.every(store, HOOKS))[1]:
        hook = msgspec.json.decode(key_value.value, type=Hook)
        yield export_format.HandlerHook(key_value.name, export_format.from_hook(hook))
    key, seq, tasks = "", 0, 0
    while limit_states := session.call(lambda store: store.limit_states(key, BATCH_SIZE)):  # noqa: B023 (called at once)
        yield from map(export_format.from_limit_state, limit_states)
        key = limit_states[-1].rule.key
    while bundles := session.call(lambda store: store.dump(seq, _PAGE)):  # noqa: B023
        for bundle in bundles:
            reading.read_the_rest(session, bundle)
            yield export_format.from_bundle(bundle)
        seq, tasks = bundles[-1].record.seq, tasks + len(bundles)
    yield from map(export_format.from_log_page, _log_pages(session))
    yield export_format.End(tasks)


def _log_pages(session: StoreSession) -> Iterator[LogPage]:
    last: LogId | None = None
    while logs := session.call(methodcaller("logs", last, _PAGE)):
        last = logs[-1]
        queries = [LogQuery(log, 0, PAGE_ROWS) for log in logs]
        while queries:
            _, pages = session.call(methodcaller("read_logs", queries))
            # A log with no position was deleted after it was listed.
            yield from (page for page in pages if page.last)
            unfinished = [page for page in pages if page.items and page.items[-1].position < page.last]
            rest = [LogQuery(page.log, page.items[-1].position, PAGE_ROWS) for page in unfinished]
            queries = rest + queries[len(pages) :]


def _shares(session: StoreSession) -> Iterator[Share]:
    key = ""
    while page := session.call(methodcaller("shares", key, BATCH_SIZE)):
        yield from page
        key = page[-1].key


class Import:
    """Loads an export. It skips what is already stored, so it can be run again after an interruption."""

    def __init__(self, session: StoreSession, advance: Callable[[int], None]) -> None:
        self._session = session
        self._advance = advance
        self._bundles: list[Bundle] = []
        self._limit_states: list[LimitState] = []
        self._schedules: dict[str, KeyValueWrite] = {}
        self._fence = self._size = 0
        self.verdicts: Counter[Verdict] = Counter()
        self.clashes: list[str] = []  # The ids of the tasks whose unique string another task holds.

    def run(self, lines: Iterable[export_format.Line]) -> None:
        for line in lines:
            self._take(line)
            count = len(self._bundles) + len(self._limit_states) + len(self._schedules)
            if count >= _PAGE or self._size >= PAGE_BYTES:
                self._flush()
        self._flush()
        finish_cascades(self._session)

    def _take(self, line: export_format.Line) -> None:
        if isinstance(line, export_format.Task):
            self._bundles.append(export_format.to_bundle(line))
            self._size += _size(self._bundles[-1])
        elif isinstance(line, export_format.Limit):
            self._limit_states.append(export_format.to_limit_state(line))
            if override := self._limit_states[-1].override:
                self._add_override(override)
        elif isinstance(line, export_format.Share):
            if line.key not in self._shares_here:
                overrides.set_share(self._session, line.key, line.weight, None)
        elif isinstance(line, export_format.Log):
            if self._bundles:  # A task has to be there before its logs.
                self._flush()
            self._session.call(lambda store: store.load_log(export_format.to_log_page(line)))
        elif isinstance(line, export_format.HandlerHook):
            hook = msgspec.json.encode(export_format.to_hook(line.hook))
            key_values.send(self._session, [key_values.change(HOOKS, line.name, hook, KEEP_HOOKS, 0)])
        elif isinstance(line, export_format.Header):
            self._fence = line.fence
        elif isinstance(line, export_format.Pause):
            self._session.call(methodcaller("pause", line.queue, line.name, True, new_id()))
        elif isinstance(line, export_format.Schedule):
            cursor = export_format.as_bytes(line.cursor)
            self._schedules.setdefault(line.name, schedules.imported(line.name, cursor))
            self._size += len(cursor)
        elif isinstance(line, export_format.StatsHistory):
            stats_history.load(self._session, export_format.as_bytes(line.samples))

    @cached_property
    def _shares_here(self) -> set[str]:
        return {share.key for share in _shares(self._session)}

    def _add_override(self, override: Rule) -> None:
        """A store does not load a limit that it already has, and the operator's bounds must not be lost."""
        here = overrides.find_limit(self._session, override.key)
        if here and not here.override:
            overrides.set_limit(self._session, override.key, override, None)

    def _flush(self) -> None:
        if self._schedules:
            key_values.send(self._session, list(self._schedules.values()))
            self._schedules.clear()
        verdicts = self._session.call(
            lambda store: store.load(self._bundles, self._limit_states, self._fence)
        )
        self.verdicts.update(verdicts)
        pairs = zip(self._bundles, verdicts, strict=True)
        self.clashes += [bundle.record.id for bundle, verdict in pairs if verdict is Verdict.UNIQUE_TAKEN]
        self._advance(len(verdicts))
        self._bundles, self._limit_states, self._size = [], [], 0


def _size(bundle: Bundle) -> int:
    """Return the bytes that loading the task sends, with an allowance for each row that it writes."""
    rows = len(bundle.entries) + len(bundle.steps) + len(bundle.record.after) + len(bundle.gathered)
    return len(msgspec.msgpack.encode(bundle)) + ROW_OVERHEAD * rows
