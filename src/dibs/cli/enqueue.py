"""`dibs enqueue` and `dibs wait`."""

from __future__ import annotations

import sys
from typing import Any

import click
from click.core import ParameterSource

from dibs import Client, NewTask, TaskFailed
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing
from dibs.cli.rows.flags import add_file_options, pop_file_options
from dibs.cli.shared import DURATION, INSTANT, JSON, store_options
from dibs.cli.task_options import destination, keyword_arguments, read_task_options, task_options


@click.command(short_help="Store a task, or one for each row of a file.")
@click.argument("name")
@click.argument("payload", metavar="[JSON]", type=JSON, default="{}")
@task_options
@click.option("--run-at", type=INSTANT, help="Run at this time, such as 2030-01-31T09:00Z.")
@click.option("--key", metavar="KEY", help="The same name and key give the same task.")
@click.option("--after", metavar="ID", multiple=True, help="A task that must complete first. Repeatable.")
@click.option("--on-upstream-failure", type=click.Choice(["skip", "run"]), help="[default: skip]")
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
    options = read_task_options(given)
    if path is not None:
        from dibs.cli.rows.load import FileLoader

        _refuse(("payload", "key", "unique", "waits", "wait_timeout"), "is for one task, not for --from")
        client, handler = destination(name, app, url, namespace)
        FileLoader(for_writing(client), name, handler, options, file_options).run(
            path, dry_run=dry_run, as_json=as_json
        )
        return
    _refuse(("dry_run", *file_options.__struct_fields__), "is about a file; name it with --from FILE")
    payload = keyword_arguments(payload)
    client, handler = destination(name, app, url, namespace)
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
