"""What an operator sets while workers run: the weights of fair keys, and the bounds of limits."""

from __future__ import annotations

import re

from dibs.client import key_values, views
from dibs.client.session import StoreSession
from dibs.core import options, validation
from dibs.core.ids import derive, new_id
from dibs.core.model import LimitInfo, ShareInfo
from dibs.core.records import LimitState, Rule
from dibs.core.rotation import MAX_WEIGHT, MIN_WEIGHT
from dibs.core.validation import MAX_KEY, Duration
from dibs.errors import InvalidTask, shown

_PLACEHOLDER = re.compile(r"\{[^\W\d]\w*(\.\w+)*\}")
_NEARBY = 20


def set_share(session: StoreSession, key: str, weight: float | None, request_id: str | None) -> None:
    key = _filled(key)
    if weight is not None:
        is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
        if not (is_number and MIN_WEIGHT <= weight <= MAX_WEIGHT):
            raise InvalidTask(
                f"weight: expected a number from {MIN_WEIGHT} to {MAX_WEIGHT:,}, or None for the default of "
                f"1, got {shown(weight)}"
            )
        weight = float(weight)
    request = _request("set_share", key, request_id)
    session.call(lambda store: store.set_share(request, key, weight))


def rule(
    key: str, concurrency: int | None, rate: float | None, per: Duration | None, burst: float | None
) -> Rule:
    """Check the arguments of `Client.set_limit`, and return them as a store takes them."""
    key = _filled(key)
    if rate is None and (per is not None or burst is not None):
        raise InvalidTask(f"{'burst' if per is None else 'per'}: it is part of a rate, so give rate too")
    if concurrency is None and rate is None:
        raise InvalidTask(f"limit {shown(key)}: give a concurrency, a rate or both, or else clear the limit")
    # The key is already filled, so it must not be read as the template of a `Limit`.
    return options.rule(key, options.Limit("set", concurrency, rate, 1 if per is None else per, burst))


def set_limit(session: StoreSession, key: str, override: Rule | None, request_id: str | None) -> None:
    key = _filled(key)
    request = _request("set_limit" if override else "clear_limit", key, request_id)
    # An argument can put braces into a key, as in "route:/users/{id}". The store then has that limit.
    if (placeholder := _PLACEHOLDER.search(key)) and not find_limit(session, key):
        raise InvalidTask(
            f"key: {shown(key)} is a template, and no limit has it as its key; fill in {placeholder[0]}, "
            "and do this for each key that you mean"
        )
    session.call(lambda store: store.set_limit(request, key, override))


def shares(session: StoreSession, limit: int, after: str | None) -> list[ShareInfo]:
    start, size = _page(limit, after)
    found = session.call(lambda store: store.shares(start, size))
    return [ShareInfo(share.key, share.weight) for share in found]


def limits(session: StoreSession, limit: int, after: str | None) -> list[LimitInfo]:
    start, size = _page(limit, after)
    now = session.call(key_values.now)
    found = session.call(lambda store: store.limit_states(start, size))
    return [views.limit(limit_state, now) for limit_state in found]


def limit(session: StoreSession, key: str) -> LimitInfo | None:
    found = find_limit(session, _filled(key))
    return views.limit(found, session.call(key_values.now)) if found else None


def _filled(key: object) -> str:
    if not isinstance(key, str):
        raise InvalidTask(
            f'key: expected the filled key as a string, such as "42" or "llm", got {shown(key)}'
        )
    return validation.text("key", key, MAX_KEY)


def _page(limit: int, after: str | None) -> tuple[str, int]:
    size = validation.integer("limit", limit, 1, 1_000)
    return "" if after is None else validation.text("after", after, MAX_KEY), size


def find_limit(session: StoreSession, key: str) -> LimitState | None:
    # A store lists the limits after a key, so this starts from a string just below the one that is wanted.
    below = chr(ord(key[-1]) - 1)
    start = key[:-1] + (below + "\U0010ffff" if validation.is_storable(below) else "")
    nearby = session.call(lambda store: store.limit_states(start, _NEARBY))
    return next((limit_state for limit_state in nearby if limit_state.rule.key == key), None)


def _request(verb: str, key: str, request_id: str | None) -> str:
    return new_id() if request_id is None else derive(verb, key, validation.text("request_id", request_id))
