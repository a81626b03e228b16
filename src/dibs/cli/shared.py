"""The options and argument types that commands share."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dibs import Status
from dibs.core.validation import shown

# Older versions of click cannot subscript it.
if TYPE_CHECKING:
    _Type = click.ParamType[Any]
else:
    _Type = click.ParamType

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = r"(\d+(?:\.\d+)?|\.\d+) ?(ms|[smhdw])"


def with_options(command: F, *options: Callable[[F], F]) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def store_options(command: F) -> F:
    """Adds the parameters `url`, `namespace` (None unless given) and `as_json`."""
    return with_options(
        command,
        click.option("--url", metavar="URL", help="The store.  [default: $DIBS_URL, else sqlite:///dibs.db]"),
        click.option("--namespace", metavar="NAME", help="[default: $DIBS_NAMESPACE, else dibs]"),
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    )


def lane_options(command: F) -> F:
    """Adds the parameters `queue` and `name`."""
    return with_options(
        command,
        click.option("--queue", metavar="QUEUE", help="Only tasks on this queue."),
        click.option("--name", metavar="NAME", help="Only tasks of this name."),
    )


def filter_options(command: F) -> F:
    """Adds the parameters `status`, `queue` and `name`."""
    statuses = click.Choice([status.value for status in Status], case_sensitive=False)
    described = f"Only tasks in this status: {', '.join(Status)}."
    return with_options(
        command, click.option("--status", type=statuses, metavar="STATUS", help=described), lane_options
    )


class _Duration(_Type):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        if re.fullmatch(f"(?:{_PART} ?)+", text):
            seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
        else:
            try:
                seconds = float(text)
            except ValueError:
                seconds = math.nan
        if not 0 <= seconds < math.inf:
            self.fail(f"{shown(value)} is not a duration; write seconds, or 500ms, 5m, 2h, 1d", param, ctx)
        return seconds


class _Instant(_Type):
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


class _Json(_Type):
    """JSON in the argument itself, or on standard input if that is `-`."""

    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(
                sys.stdin.buffer.read() if value == "-" else value,
                parse_constant=finite,
                parse_float=finite,
                object_pairs_hook=without_twins,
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


def without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {shown(key)} is given twice, so one value would be lost")
        found[key] = value
    return found


DURATION = _Duration()
INSTANT = _Instant()
JSON = _Json()
