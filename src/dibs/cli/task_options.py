"""The options that describe a task, which `dibs enqueue` and `dibs put-schedule` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from dibs import Client, Debounce, Handler, InvalidTask, Limit, Order
from dibs.cli.shared import DURATION, F, bound_options, with_options

# Each of these options is a key, with the class that holds it and the flags that give the other fields.
_COMPOSITES: dict[str, tuple[Callable[..., object], tuple[str, ...]]] = {
    "limit": (Limit, ("concurrency", "rate", "per", "burst")),
    "order": (Order, ("on_dead",)),
    "debounce": (Debounce, ("quiet", "max_wait")),
}


def task_options(command: F) -> F:
    """Add the parameter `app`, and those that `read_task_options` takes."""
    return with_options(
        command,
        click.option(
            "--app", metavar="MODULE:APP", help="Check the payload, and apply the handler's options."
        ),
        click.option("--queue", metavar="QUEUE", help="[default: default]"),
        click.option("--priority", type=int, help="Higher runs first.  [default: 0]"),
        click.option("--delay", type=DURATION, help="Run after this long: 90, 500ms, 5m, 2h, 1d."),
        click.option("--max-attempts", type=int, help="[default: the handler's, else 3]"),
        click.option("--backoff", type=DURATION, help="A fixed wait between attempts."),
        click.option("--timeout", type=DURATION, help="The limit on one attempt."),
        click.option("--unique", metavar="TEXT", help="At most one unfinished task holds this string."),
        click.option(
            "--on-failure", metavar="NAME", help="A handler to enqueue if it becomes a dead letter."
        ),
        click.option("--expires", type=DURATION, help="Cancel it if not started this long after it is due."),
        click.option("--keep", type=DURATION, help="How long to keep it once it has ended."),
        click.option(
            "--limit", metavar="KEY", help="A limit shared by all workers, defined by the next four."
        ),
        bound_options,
        click.option("--cost", type=float, help="What this task spends of a rate.  [default: 1]"),
        click.option(
            "--fair", metavar="KEY", help="Keys take turns to start. Like --limit, it may hold {argument}."
        ),
        click.option(
            "--order", metavar="KEY", help="Tasks with this key run one at a time, in enqueue order."
        ),
        click.option(
            "--on-dead", type=click.Choice(["block", "continue"]), help="With --order.  [default: block]"
        ),
        click.option(
            "--debounce", metavar="KEY", help="Give the payload to this key's pending task, if it has one."
        ),
        click.option(
            "--quiet", type=DURATION, help="With --debounce: run this long after the latest enqueue."
        ),
        click.option(
            "--max-wait", type=DURATION, help="But at most this long after the first.  [default: 10 x quiet]"
        ),
        click.option(
            "--tag", "tags", metavar="TAG", multiple=True, help="It may hold {argument}. Repeatable."
        ),
        click.option(
            "--header", "headers", metavar="NAME=TEXT", multiple=True, help="For ctx.headers. Repeatable."
        ),
    )


def destination(
    name: str, app: str | None, url: str | None, namespace: str | None
) -> tuple[Client, Handler[Any, Any, Any] | None]:
    if app is None:
        return Client(url, namespace=namespace), None
    from dibs.app.introspection import load_app

    loaded = load_app(app)
    loaded.configure(url, namespace=namespace)
    if name not in loaded.handlers:
        known = ", ".join(sorted(loaded.handlers)) or "none"
        raise InvalidTask(f"name: {app} has no handler named {name!r}; it has {known}")
    return loaded.client, loaded.handlers[name]


def read_task_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return only the options that were given, so that the handler's own apply for the rest."""
    options = {name: value for name, value in given.items() if value not in (None, ())}
    if "headers" in options:
        options["headers"] = _headers(options["headers"])
    if "debounce" in options and "quiet" not in options:
        raise click.UsageError("--debounce needs --quiet, the time to wait for another enqueue")
    for option, (kind, parts) in _COMPOSITES.items():
        fields = {name: options.pop(name) for name in parts if name in options}
        if option in options:
            options[option] = kind(options[option], **fields)
        elif fields:
            flag = next(iter(fields)).replace("_", "-")
            raise click.UsageError(f"--{flag} describes the {option}; name it with --{option} KEY")
    return options


def _headers(given: tuple[str, ...]) -> dict[str, str]:
    headers = dict(one.split("=", 1) for one in given if "=" in one)
    if len(headers) < len(given):
        raise click.BadParameter("write each as NAME=TEXT, and give no name twice", param_hint="--header")
    return headers


def keyword_arguments(payload: Any) -> dict[str, Any]:
    """Return the JSON argument, which must be an object."""
    if not isinstance(payload, dict):
        raise click.BadParameter(
            """it must be an object of the handler's keyword arguments, such as '{"order": 7}'""",
            param_hint="JSON",
        )
    return payload
