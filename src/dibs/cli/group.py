"""Finding a command, and turning what it raises into a message and an exit status."""

from __future__ import annotations

import errno
import os
import sys
from importlib import import_module
from typing import Any

import click

from dibs import DibsError
from dibs.cli import terminal

_INTERRUPTED = 130


class LazyGroup(click.Group):
    def __init__(self, *args: Any, table: dict[str, str], **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._table = table

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._table)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._table:
            from difflib import get_close_matches

            if not ctx.resilient_parsing and (close := get_close_matches(cmd_name, self._table, 1)):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            return None
        module, _, name = self._table[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"dibs.cli.{module}"), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        terminal.remember_arguments(ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DibsError, TimeoutError) as error:
            terminal.report(error)
            ctx.exit(1)
        except click.ClickException as error:
            terminal.report(error)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except OSError as error:
            # Click ends quietly on a broken pipe.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            terminal.report(error)
            # Python would try the same write again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
