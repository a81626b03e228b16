"""The options that are stored with a task, but that only clients and workers read."""

from __future__ import annotations

from contextlib import suppress

import msgspec
from msgspec import Struct

from dibs.core import codec
from dibs.core.options import Backoff
from dibs.errors import InvalidTask


class Spec(Struct, frozen=True, omit_defaults=True):
    """The options that no store needs to read."""

    key: str | None = None
    backoff: tuple[float, float, float, float] | None = None
    timeout: float | None = None
    outputs: bool = False  # The payload has placeholders for its parents' results.
    meta: dict[str, str] = {}
    root: str | None = None  # the id of the top of its run, if a handler enqueued it
    generation: int = 0  # how many times its handler has raised `Continue`
    channels: dict[str, int] = {}  # the position in each channel that the task had when it last continued
    tags: tuple[str, ...] = ()  # They repeat its labels, which a claim does not read.
    headers: dict[str, str] = {}

    def backoff_or(self, declared: Backoff | None) -> Backoff:
        if self.backoff:
            # Damage to what is stored must not keep a failure from being recorded.
            with suppress(InvalidTask):
                return Backoff(*self.backoff)
        return declared or _DEFAULT_BACKOFF


NO_SPEC = Spec()
_DEFAULT_BACKOFF = Backoff()
_decode_spec = msgspec.json.Decoder(Spec).decode


def read_spec(data: bytes) -> Spec:
    return _decode_spec(data) if data else NO_SPEC


def spec_or_default(data: bytes) -> Spec:
    try:
        return read_spec(data)
    except codec.UNREADABLE:
        return NO_SPEC
