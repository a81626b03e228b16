"""How much goes into one exchange, so that none is large in rows or in bytes."""

from __future__ import annotations

from collections.abc import Iterable


def fitting(sizes: Iterable[int], max_bytes: int) -> int:
    """How many items to take, in order, until their sizes reach `max_bytes`. The first always fits."""
    count = 0
    for size in sizes:
        count += 1
        max_bytes -= size
        if max_bytes <= 0:
            break
    return count
