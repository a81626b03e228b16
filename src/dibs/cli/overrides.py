"""The commands that list fair keys and limits, and set their weights and bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from dibs import Client, LimitBounds, LimitInfo, ShareInfo
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing, missing_file
from dibs.cli.shared import bound_options, store_options
from dibs.cli.tables import table
from dibs.client import admin

Keyed = TypeVar("Keyed", ShareInfo, LimitInfo)

_PAGE = 1_000


def _all(read: Callable[[int, str | None], list[Keyed]]) -> Iterator[Keyed]:
    after = None
    while page := read(_PAGE, after):
        yield from page
        after = page[-1].key


def _writer(url: str | None, namespace: str | None) -> Client:
    client = for_writing(Client(url, namespace=namespace))
    if absence := missing_file(client):
        terminal.warn(absence)
    return client


@click.command(short_help="List the fair keys whose tasks are waiting.")
@click.option("--cursor", metavar="CURSOR", help="Go on from where the last page ended.")
@store_options
def tenants(cursor: str | None, url: str | None, namespace: str | None, as_json: bool) -> None:
    """List the fair keys that have ready tasks, starting with the one that has waited longest."""
    page = connect(url, namespace).tenants(cursor)
    if as_json or not (page.items or page.cursor):
        terminal.answer(as_json, page, "No task is ready.")
        return
    rows = [
        (
            "(no key)" if one.key is None else one.key,
            f"{one.ready:,}{'+' * one.capped}",
            terminal.span(one.waited),
            terminal.clipped(", ".join(one.limits), 40),
            terminal.clipped(", ".join(one.names), 60),
        )
        for one in page
    ]
    table(("KEY", "READY", "WAITED", "HELD BY", "NAMES"), rows, optional=("NAMES", "HELD BY"))
    if page.cursor:
        terminal.say_on_stderr(f"There are more: add --cursor {page.cursor}")


@click.command(short_help="List the weights of fair keys.")
@store_options
def shares(url: str | None, namespace: str | None, as_json: bool) -> None:
    """List the fair keys that have been given a weight. Every other key has 1."""
    found = list(_all(connect(url, namespace).shares))
    if as_json or not found:
        terminal.answer(as_json, found, "No share is set, so every fair key has the weight 1.")
    else:
        table(("KEY", "WEIGHT"), [(share.key, f"{share.weight:,.10g}") for share in found])


@click.command("set-share", short_help="Give a fair key a weight.")
@click.argument("key")
@click.argument("weight", type=float)
@store_options
def set_share(key: str, weight: float, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Give the fair key KEY this many starts in each round. It applies to tasks already queued."""
    _writer(url, namespace).set_share(key, weight)
    terminal.answer(as_json, ShareInfo(key, weight), f"The fair key {key!r} has the weight {weight:,.10g}.")


@click.command("clear-share", short_help="Restore a fair key's weight to 1.")
@click.argument("key")
@store_options
def clear_share(key: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Restore the weight of the fair key KEY to the default, 1."""
    connect(url, namespace).set_share(key, None)
    terminal.answer(as_json, ShareInfo(key, 1.0), f"The fair key {key!r} has the default weight, 1.")


@click.command(short_help="List the limits in use.")
@store_options
def limits(url: str | None, namespace: str | None, as_json: bool) -> None:
    """List the limits that tasks name or that set-limit has set, with how much of each is in use."""
    found = list(_all(connect(url, namespace).limits))
    if as_json or not found:
        terminal.answer(as_json, found, "No limit is in use.")
        return
    rows = [
        (limit.key, limit.running, limit.tasks, _bounds(limit), _source(limit) or "code") for limit in found
    ]
    table(("KEY", "RUNNING", "UNFINISHED", "BOUNDS", "SET BY"), rows, optional=("UNFINISHED",))


@click.command("set-limit", short_help="Override a limit that the code declares.")
@click.argument("key")
@bound_options
@store_options
def set_limit(key: str, url: str | None, namespace: str | None, as_json: bool, **bounds: Any) -> None:
    """Set bounds on the limit with the filled key KEY, which outrank the code's until clear-limit.

    They replace those of any earlier set-limit. Without --concurrency, or without --rate, that bound stays
    as the code declares it.
    """
    client = _writer(url, namespace)
    client.set_limit(key, **bounds)
    limit = admin.limit_info(client, key)
    if limit and not (limit.declared or limit.tasks):
        terminal.warn(f"no task has named the limit {key!r} lately; `dibs limits` lists those in use")
    _report(key, limit, as_json)


@click.command("clear-limit", short_help="Restore a limit to what the code declares.")
@click.argument("key")
@store_options
def clear_limit(key: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Undo set-limit for the limit with the filled key KEY."""
    client = connect(url, namespace)
    before = admin.limit_info(client, key)
    client.clear_limit(key)
    if not (before and before.override):
        terminal.warn(f"the limit {key!r} was not set, so nothing has changed")
    _report(key, admin.limit_info(client, key), as_json)


def _report(key: str, limit: LimitInfo | None, as_json: bool) -> None:
    bounds = limit and _bounds(limit)
    state = f"allows {bounds}" if bounds else "is as the code declares it"
    terminal.answer(as_json, limit, f"The limit {key!r} {state}.")


def _bounds(limit: LimitInfo | LimitBounds) -> str:
    parts = [f"{limit.concurrency:,} at once"] if limit.concurrency else []
    if limit.rate:
        parts.append(f"{limit.rate:,.10g} per {limit.per:,.10g}s (burst {limit.burst:,.10g})")
    return " and ".join(parts)


def _source(limit: LimitInfo) -> str | None:
    if limit.override is None:
        return None
    return f"set-limit; the code says {_bounds(limit.declared)}" if limit.declared else "set-limit"
