"""Finding a file's encoding and decoding it, in bounded memory."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO

# These are the supported encodings, by preference. Allowed any, the library garbles most Western text.
# A few bytes often make sense in several, and then its own ranking would read a UTF-8 "£" as Windows-1252.
_PREFERENCE = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
# This threshold of the library's passes any real text, but not UTF-16 that is read a byte at a time.
_MAX_DISORDER = 2.0

_CONTEXT = 256  # bytes on each side of the first one that is not ASCII
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
# This matches a position that is neither after half of a surrogate pair, nor inside a UTF-8 character.
_BETWEEN_CHARACTERS = re.compile(rb"(?<![\xd8-\xdb])(?<![\xd8-\xdb].)(?![\x80-\xbf])", re.DOTALL)

# `opened` gives one of these for a byte that the encoding does not allow.
UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(file: IO[bytes]) -> str | None:
    """Return the file's encoding, or None if it is not one that dibs detects."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        _sample(file),
        cp_isolation=list(_PREFERENCE),
        threshold=_MAX_DISORDER,
        language_threshold=1,  # rows are not prose, and a chance likeness to a language ends the search early
        preemptive_behaviour=False,  # a cell may say "charset=..." of something else
    )
    return min((match.encoding for match in matches), key=lambda name: _PREFERENCE.get(name, 0), default=None)


def _sample(file: IO[bytes]) -> bytes:
    """Return the bytes around the first one that is not ASCII, or else the file's start.

    The library holds all that it is given in memory, and rules out an encoding if the sample ends in the
    middle of one of its characters. So both ends are at multiples of four bytes, and between characters.
    """
    file.seek(0)
    start = 0
    while block := file.read(1 << 16):
        if not block.isascii() and (found := _NOT_ASCII.search(block)):
            start = max(file.tell() - len(block) + found.start() - _CONTEXT, 0) // 4 * 4
            break
    file.seek(start)
    window = file.read(16 * _CONTEXT)
    found = _NOT_ASCII.search(window)
    goal = (found.start() if found else 0) // 4 * 4 + _CONTEXT
    if len(window) <= goal:
        return window
    cuts = [*range(goal, len(window), 4), *range(goal, 0, -4)]
    return window[: next((cut for cut in cuts if _BETWEEN_CHARACTERS.match(window, cut)), 0)]


@contextlib.contextmanager
def opened(file: IO[bytes], encoding: str) -> Iterator[IO[str]]:
    """Give the text from its start, with every kind of line end as a newline. The file stays open."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()
