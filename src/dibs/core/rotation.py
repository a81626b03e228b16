"""How fair keys take turns. The stores' Lua and SQL repeat this arithmetic.

Keys are served in the order of their hashes, round after round, and a key's weight is its number of starts
in a round. All that has to be stored is a cursor. So an idle key saves up nothing, a new key waits for one
round at most, and a new weight applies at once.
"""

from __future__ import annotations

import math
from hashlib import sha256
from typing import NamedTuple

MIN_WEIGHT, MAX_WEIGHT = 0.01, 1_000_000
# A subscription or a limit has a cursor for each priority, and keeps this many of the most recently moved.
MAX_CURSORS = 8


class Cursor(NamedTuple):
    """Whose turn it is. The default says that the tasks with no fair key have just had theirs."""

    round: int = 0
    fair_hash: int = 0
    taken: int = 1  # how many starts that key has had in this round


def fair_hash(key: str | None) -> int:
    """Return the key's place in a round. It is 0 for no key, and has few enough digits for Lua to print."""
    return 0 if key is None else 1 + int.from_bytes(sha256(key.encode()).digest()[:8]) % (2**46 - 1)


def starts(weight: float, round: int, key_hash: int) -> int:
    """Return a key's number of starts in a round. A weight of 1.5 gives 1 and 2 in turn."""
    if weight == 1:
        return 1
    # The offset keeps keys with the same small weight from all resting in the same rounds.
    round += key_hash % 1_000
    return math.floor((round + 1) * weight) - math.floor(round * weight)


def next_turn(cursor: Cursor, key_hash: int, weight: float) -> Cursor:
    """Return the cursor as it would be after this key's next start. The key with the lowest goes first."""
    if key_hash == cursor.fair_hash and cursor.taken < starts(weight, cursor.round, key_hash):
        return Cursor(cursor.round, key_hash, cursor.taken + 1)
    round = cursor.round + (key_hash <= cursor.fair_hash)
    while not starts(weight, round, key_hash):
        round += 1
    return Cursor(round, key_hash, 1)


def after_start(cursor: Cursor, key_hash: int, weight: float) -> Cursor:
    """Return the cursor to keep. It stands still while only tasks with no key start, which saves a write."""
    return cursor if key_hash == cursor.fair_hash == 0 else next_turn(cursor, key_hash, weight)
