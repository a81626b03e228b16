"""The parts of one run's stream: which chunks count, which are withdrawn, and which are repeats.

"Streams" in docs/internals/runs.md has the rules, and `client/streams.py` the format of an entry.
"""

from __future__ import annotations

import threading
from hashlib import blake2b

import msgspec

from dibs.app.calls import Call
from dibs.app.journal import Journal
from dibs.client.streams import RESETS, STREAM
from dibs.client.write_batches import append_joined
from dibs.core.records import Step
from dibs.core.writes import NewStep, Write
from dibs.errors import TooLarge

MAX_CHUNKS = 1_000_000
MAX_BYTES = 256 << 20
MAX_HELD_BYTES = 16 << 20

# A part that has chunks but does not count yet. Its value is its reset.
OPEN = "own:part:"
# A part outside steps that counts. Its value is a `_Counted`.
_COUNTED = "own:sent:"
_MAX_DIGESTS = 20_000  # A part outside steps counts once it has this many, which bounds that record.
_MAX_UNDIGESTED = 32

_encode = msgspec.json.Encoder().encode


class _Counted(msgspec.Struct, omit_defaults=True):
    """What later runs need in order to leave out the chunks of a part."""

    digests: dict[str, int] = {}  # how many chunks have each
    # A stretch is the handler's own code between two of its calls, and goes by the first of those. These are
    # the stretches whose chunks have all been emitted, each with the second call if that is known.
    stretches: dict[str, str] = {}


class _Part:
    __slots__ = ("head", "id", "is_sealed")

    def __init__(self, part_id: str, step: Call | None) -> None:
        self.id = part_id
        # How each of its lines begins.
        self.head = b'["%b",%b' % (
            part_id.encode(),
            _encode(step.name.partition(":")[2]) if step else b"null",
        )
        self.is_sealed = False  # The write that makes it count has been made, but may yet be refused.


class StreamParts:
    """It is thread-safe, and no method waits for the store."""

    _parts = _chunks = _size = _held_size = 0
    _earlier: _Counted | None = None  # what earlier runs emitted and this one has not come to
    # The chunks of the open part outside steps are in `_undigested`, each with its stretch, until they are
    # added to `_outside`. A run that ends with no checkpoint then pays for no digest.
    _outside: _Counted | None = None
    # A stretch, and the chunks that were left out of it only because an earlier run had finished it.
    _doubtful: tuple[str, list[bytes]] | None = None

    def __init__(self, journal: Journal, fence: int) -> None:
        self._journal = journal
        self._fence = fence  # It differs for each run of the task, so it keeps the ids of their parts apart.
        self._lock = threading.RLock()
        self._open: dict[Call | None, _Part] = {}  # by step, with None for the part outside steps
        self._undigested: list[tuple[str | None, bytes]] = []
        self._held: dict[Call, list[bytes]] = {}  # the values that each atomic step has emitted
        self._failed: list[tuple[str, bytes]] = []  # the record and the reset of each part to be withdrawn
        if journal.count:
            self._failed = [(step.name, step.value) for step in journal.records(OPEN)]
            self._earlier = _sum_of(journal.records(_COUNTED))

    def emit_in_step(self, step: Call, value: bytes) -> None:
        with self._lock:
            if self._held and step in self._held:
                self._held_size += len(value)
                if self._held_size > MAX_HELD_BYTES:
                    raise TooLarge(f"emit: an atomic step can emit at most {MAX_HELD_BYTES >> 20} MB")
                self._count(value)
                self._held[step].append(value)
            else:
                self._append(step, value)

    def emit_outside(self, value: bytes, stretch: str | None, is_same_branch: bool) -> bool:
        """Add a chunk unless an earlier run's already counts for it, and return whether it was added.

        `stretch` is None for code that runs beside the handler's own, in another thread or asyncio task.
        """
        with self._lock:
            if earlier := self._earlier:
                if earlier.digests.get(digest := _digest(stretch, value)):
                    earlier.digests[digest] -= 1
                    return False
                if is_same_branch and stretch and stretch in earlier.stretches:
                    if not self._doubtful or self._doubtful[0] != stretch:
                        self._doubtful = stretch, []
                    self._count(value)
                    self._doubtful[1].append(value)
                    return False
            self._append(None, value)
            self._undigested.append((stretch, value))
            if len(self._undigested) >= _MAX_UNDIGESTED and len(self._digested().digests) >= _MAX_DIGESTS:
                self.settle(stretch)
            return True

    def ends_at(self, stretch: str, call: str) -> None:
        """Note the call that ends a stretch, where that call has no stored ending."""
        with self._lock:
            if None in self._open and stretch in self._digested().stretches:
                self._digested().stretches[stretch] = call

    def add_doubtful(self, stretch: str, call: str) -> None:
        """Add the chunks left out of a stretch, if it now ends at a call that the earlier run did not make.

        The handler has then been changed, and they were no repeats.
        """
        with self._lock:
            doubtful, self._doubtful = self._doubtful, None
            if (
                doubtful
                and doubtful[0] == stretch
                and self._earlier
                and self._earlier.stretches[stretch] != call
            ):
                for value in doubtful[1]:
                    self._append(None, value)
                    self._undigested.append((stretch, value))

    def hold(self, step: Call) -> None:
        """Keep an atomic step's chunks for its own transaction. Any that were held for it are dropped."""
        with self._lock:
            self._held[step], self._held_size = [], 0

    def seal(self, step: Call, write: Write) -> None:
        """Make the step's chunks count in the write that stores it."""
        with self._lock:
            if values := self._held.pop(step, None):
                head = self._new_part(step).head
                append_joined(write, [(STREAM, b"%b,%b]\n" % (head, value)) for value in values])
            elif part := self._open.get(step):
                write.forget.append(OPEN + part.id)
                part.is_sealed = True

    def stored(self, step: Call) -> None:
        with self._lock:
            self._open.pop(step, None)

    def failed(self, step: Call) -> None:
        """Note that the step's latest try does not count. Its chunks stay until the handler goes on."""
        with self._lock:
            self._held.pop(step, None)
            if part := self._open.pop(step, None):
                self._failed.append((OPEN + part.id, part.head + b"]\n"))

    def withdraw_unfinished(self) -> None:
        """Withdraw the parts that failed, and those of steps that the handler has left running."""
        with self._lock:
            for step, part in list(self._open.items()):
                if step and not part.is_sealed:
                    self.failed(step)
            if self._failed:
                self.withdraw_failed()

    def withdraw_failed(self) -> None:
        with self._lock:
            for record, reset in reversed(self._failed):
                write = self._journal.new_write()
                write.appends += [(RESETS, reset), (STREAM, reset)]
                write.forget.append(record)
                self._journal.writer.post(write)
            self._failed = []

    def settle(self, unfinished_stretch: str | None) -> None:
        """Withdraw the parts that failed, and make the one outside steps count."""
        with self._lock:
            if self._failed:
                self.withdraw_failed()
            if part := self._open.pop(None, None):
                write = self._journal.new_write()
                write.forget.append(OPEN + part.id)
                counted = self._digested()
                self._outside = None
                counted.stretches.pop(unfinished_stretch or "", None)
                write.steps.append(NewStep(_COUNTED + part.id, _encode(counted)))
                self._journal.writer.post(write)

    def _digested(self) -> _Counted:
        counted = self._outside = self._outside or _Counted()
        for stretch, value in self._undigested:
            digest = _digest(stretch, value)
            counted.digests[digest] = counted.digests.get(digest, 0) + 1
            if stretch is not None:
                counted.stretches.setdefault(stretch, "")
        self._undigested.clear()
        return counted

    def _append(self, step: Call | None, value: bytes) -> None:
        self._count(value)
        if self._failed:
            self.withdraw_failed()
        journal, opened = self._journal, self._open.get(step)
        part = opened or self._open.setdefault(step, self._new_part(step))
        line = b"%b,%b]\n" % (part.head, value)
        if opened and journal.writer.extend_entry(STREAM, line):
            return
        write = journal.new_write()
        if not opened:
            write.steps.append(NewStep(OPEN + part.id, part.head + b"]\n"))
        write.appends.append((STREAM, line))
        journal.writer.post(write)

    def _new_part(self, step: Call | None) -> _Part:
        self._parts += 1
        return _Part(f"{self._fence}.{self._parts}", step)

    def _count(self, value: bytes) -> None:
        if self._chunks >= MAX_CHUNKS or self._size + len(value) > MAX_BYTES:
            raise TooLarge(
                f"emit: a handler's run can emit at most {MAX_CHUNKS:,} chunks and {MAX_BYTES >> 20} MB; "
                "store the data elsewhere, and emit its address"
            )
        self._chunks += 1
        self._size += len(value)


def _digest(stretch: str | None, value: bytes) -> str:
    # The stretch is part of it, so that a value which is not emitted again mutes none in another.
    return blake2b(b"%b\0%b" % ((stretch or "").encode(), value), digest_size=8).hexdigest()


def _sum_of(records: list[Step]) -> _Counted | None:
    total = _Counted()
    for record in records:
        counted = msgspec.json.decode(record.value, type=_Counted)
        total.stretches |= counted.stretches
        for digest, count in counted.digests.items():
            total.digests[digest] = total.digests.get(digest, 0) + count
    return total if records else None
