"""The options and argument types that commands share."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from dibs import Status
from dibs.errors import shown
from dibs.launch.duration import DURATION as DURATION
from dibs.launch.duration import ParamType

F = TypeVar("F", bound=Callable[..., Any])


def with_options(command: F, *options: Callable[[F], F]) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def store_options(command: F) -> F:
    """Add the parameters `url`, `namespace` (None unless given) and `as_json`."""
    return with_options(
        command,
        click.option("--url", metavar="URL", help="The store.  [default: $DIBS_URL, else sqlite:///dibs.db]"),
        click.option("--namespace", metavar="NAME", help="[default: $DIBS_NAMESPACE, else dibs]"),
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    )


def lane_options(command: F) -> F:
    """Add the parameters `queue` and `name`."""
    return with_options(
        command,
        click.option("--queue", metavar="QUEUE", help="Only tasks on this queue."),
        click.option("--name", metavar="NAME", help="Only tasks of this name."),
    )


def filter_options(command: F) -> F:
    """Add a parameter for each filter of `Client.list`."""
    statuses = click.Choice([status.value for status in Status], case_sensitive=False)
    described = f"Only tasks in this status: {', '.join(Status)}."
    return with_options(
        command,
        click.option("--status", type=statuses, metavar="STATUS", help=described),
        lane_options,
        click.option("--key", metavar="KEY", help="Only tasks that were enqueued with this key."),
        click.option("--tag", metavar="TAG", callback=_once, multiple=True, help="Only tasks with this tag."),
        click.option("--root", "root_id", metavar="ID", help="Only the run that has this task as its root."),
        click.option(
            "--since", type=_Past(), help="Only tasks enqueued since: 2030-01-31T09:00Z, or 2h (ago)."
        ),
        click.option("--until", type=_Past(), help="Only tasks enqueued before this, given as for --since."),
        click.option("--error", metavar="TEXT", help="Only tasks whose latest error has this text."),
        click.option("--short-id", metavar="END", help="Only tasks whose ids end with this."),
        click.option("--blocking", is_flag=True, help="Only dead letters that block their order keys."),
    )


def _once(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> str | None:
    # `enqueue` takes --tag many times. If a filter kept only the last, a change could reach too many tasks.
    if given[1:]:
        raise click.BadParameter("a filter takes one value")
    return given[0] if given else None


def is_filtered(wanted: Mapping[str, Any]) -> bool:
    """Return whether any of these filters was given."""
    return any(value is not None and value is not False for value in wanted.values())


def bound_options(command: F) -> F:
    """Add the parameters `concurrency`, `rate`, `per` and `burst`, which describe a limit."""
    return with_options(
        command,
        click.option("--concurrency", type=int, help="Tasks of the limit that may run at once."),
        click.option("--rate", type=float, help="What the limit may spend in each --per."),
        click.option("--per", type=DURATION, help="[default: 1s]"),
        click.option("--burst", type=float, help="[default: the rate, and at least 1]"),
    )


class _Instant(ParamType):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        example = "such as 2030-01-31T09:00Z or 2030-01-31T09:00+01:00"
        try:
            instant = datetime.fromisoformat(value)
        except ValueError:
            self.fail(f"{shown(value)} is not an ISO 8601 time, {example}", param, ctx)
        if instant.tzinfo is None:
            self.fail(f"{shown(value)} has no time zone; give one, {example}", param, ctx)
        return instant


class _Past(_Instant):
    """An instant, or a duration that long ago."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        if re.match("[0-9]{4}-|[0-9]{8}T", value):
            return super().convert(value, param, ctx)
        seconds = DURATION.convert(value.removesuffix(" ago"), param, ctx)
        return datetime.fromtimestamp(max(time.time() - seconds, 0), UTC)


class _Json(ParamType):
    """JSON in the argument itself, or on standard input if that is `-`."""

    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(
                sys.stdin.buffer.read() if value == "-" else value,
                parse_constant=finite,
                parse_float=finite,
                object_pairs_hook=without_duplicates,
            )
        except json.JSONDecodeError as error:
            self.fail(
                f"not JSON at line {error.lineno}, column {error.colno}: {error.msg}. Strings need double "
                """quotes, inside single ones for the shell: '{"to": "ann"}' or '"done"'""",
                param,
                ctx,
            )
        except RecursionError:
            self.fail("it is nested too deeply", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number, so JSON cannot hold it; use null or a string")
    return number


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {shown(key)} is given twice, so one value would be lost")
        found[key] = value
    return found


INSTANT = _Instant()
JSON = _Json()
