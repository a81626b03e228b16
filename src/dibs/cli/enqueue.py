"""`dibs enqueue` and `dibs wait`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from dibs import Client, Debounce, Handler, InvalidTask, Limit, NewTask, Order, TaskFailed
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing
from dibs.cli.rows.flags import add_file_options, pop_file_options
from dibs.cli.shared import DURATION, INSTANT, JSON, bound_options, store_options

# Each of these options is a key, with the class that holds it and the flags that give the other fields.
_COMPOSITES: dict[str, tuple[Callable[..., object], tuple[str, ...]]] = {
    "limit": (Limit, ("concurrency", "rate", "per", "burst")),
    "order": (Order, ("on_dead",)),
    "debounce": (Debounce, ("quiet", "max_wait")),
}


@click.command(short_help="Store a task, or one for each row of a file.")
@click.argument("name")
@click.argument("payload", metavar="[JSON]", type=JSON, default="{}")
@click.option("--app", metavar="MODULE:APP", help="Check the payload, and apply the handler's options.")
@click.option("--queue", metavar="QUEUE", help="[default: default]")
@click.option("--priority", type=int, help="Higher runs first.  [default: 0]")
@click.option("--delay", type=DURATION, help="Run after this long: 90, 500ms, 5m, 2h, 1d.")
@click.option("--run-at", type=INSTANT, help="Run at this time, such as 2030-01-31T09:00Z.")
@click.option("--max-attempts", type=int, help="[default: the handler's, else 3]")
@click.option("--backoff", type=DURATION, help="A fixed wait between attempts.")
@click.option("--timeout", type=DURATION, help="The limit on one attempt.")
@click.option("--key", metavar="KEY", help="The same name and key give the same task.")
@click.option("--unique", metavar="TEXT", help="At most one unfinished task holds this string.")
@click.option("--after", metavar="ID", multiple=True, help="A task that must complete first. Repeatable.")
@click.option("--on-upstream-failure", type=click.Choice(["skip", "run"]), help="[default: skip]")
@click.option("--on-failure", metavar="NAME", help="A handler to enqueue if it becomes a dead letter.")
@click.option("--expires", type=DURATION, help="Cancel it if not started this long after it is due.")
@click.option("--keep", type=DURATION, help="How long to keep it once it has ended.")
@click.option("--limit", metavar="KEY", help="A limit shared by all workers, defined by the next four.")
@bound_options
@click.option("--cost", type=float, help="What this task spends of a rate.  [default: 1]")
@click.option("--fair", metavar="KEY", help="Keys take turns to start. Like --limit, it may hold {argument}.")
@click.option("--order", metavar="KEY", help="Tasks with this key run one at a time, in enqueue order.")
@click.option("--on-dead", type=click.Choice(["block", "continue"]), help="With --order.  [default: block]")
@click.option("--debounce", metavar="KEY", help="Give the payload to this key's pending task, if it has one.")
@click.option("--quiet", type=DURATION, help="With --debounce: run this long after the latest enqueue.")
@click.option(
    "--max-wait", type=DURATION, help="But at most this long after the first.  [default: 10 x quiet]"
)
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="It may hold {argument}. Repeatable.")
@click.option("--header", "headers", metavar="NAME=TEXT", multiple=True, help="For ctx.headers. Repeatable.")
@click.option("--wait", "waits", is_flag=True, help="Wait for the task to end, and print its result.")
@click.option("--wait-timeout", type=DURATION, help="As --wait, for at most this long.")
@add_file_options
@store_options
def enqueue(
    name: str,
    payload: Any,
    app: str | None,
    waits: bool,
    wait_timeout: float | None,
    path: str | None,
    dry_run: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Store a task, and print its id.

    JSON is an object of the handler's keyword arguments; - reads it from standard input.

    With --from, store a task for each row of CSV, JSON Lines or a JSON array, once every row is checked.
    """
    file_options = pop_file_options(given)
    options = _task_options(given)
    if path is not None:
        from dibs.cli.rows.load import FileLoader

        _refuse(("payload", "key", "unique", "waits", "wait_timeout"), "is for one task, not for --from")
        client, handler = _destination(name, app, url, namespace)
        FileLoader(for_writing(client), name, handler, options, file_options).run(
            path, dry_run=dry_run, as_json=as_json
        )
        return
    _refuse(("dry_run", *file_options.__struct_fields__), "is about a file; name it with --from FILE")
    if not isinstance(payload, dict):
        raise click.BadParameter(
            """it must be an object of the handler's keyword arguments, such as '{"order": 7}'""",
            param_hint="JSON",
        )
    client, handler = _destination(name, app, url, namespace)
    new = handler.new_task(payload, **options) if handler else NewTask(name, payload, **options)
    (task,) = for_writing(client).enqueue_many([new])
    if waits or wait_timeout is not None:
        if not as_json:
            terminal.say_on_stderr(f"Waiting for task {task.id}")
        _print_outcome(client, task.id, wait_timeout, as_json)
        return
    terminal.answer(as_json, task, task.id)
    if not as_json and sys.stdout.isatty():
        terminal.say_on_stderr(client.explain(task).message)


def _refuse(parameters: tuple[str, ...], why: str) -> None:
    ctx = click.get_current_context()
    for one in ctx.command.params:
        if one.name in parameters and ctx.get_parameter_source(one.name) is ParameterSource.COMMANDLINE:
            instead = "; --key-field gives each row its own" if one.name == "key" else ""
            raise click.UsageError(f"{'JSON' if one.name == 'payload' else one.opts[0]} {why}{instead}")


def _destination(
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


def _task_options(given: dict[str, Any]) -> dict[str, Any]:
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


@click.command(short_help="Wait for a task's result.")
@click.argument("task_id", metavar="ID")
@click.option("--timeout", type=DURATION, help="Give up after this long.")
@store_options
def wait(task_id: str, timeout: float | None, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Wait for a task to end, and print its result; with --json, the whole task.

    The exit status is 1 if it ends without a result, or the time runs out.
    """
    _print_outcome(connect(url, namespace), task_id, timeout, as_json)


def _print_outcome(client: Client, task_id: str, timeout: float | None, as_json: bool) -> None:
    try:
        result = client.result(task_id, timeout)
    except TaskFailed as failure:
        if as_json:
            terminal.emit(failure.task)
        raise
    except TimeoutError:
        if as_json:
            terminal.emit(client.get(task_id))
        raise TimeoutError(
            f"task {task_id} did not end within {terminal.span(timeout)}. {client.explain(task_id)}"
        ) from None
    if as_json:
        terminal.emit(client.get(task_id))
    else:
        terminal.say(terminal.literal(result))
