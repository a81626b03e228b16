"""`dibs worker`."""

from __future__ import annotations

import logging
import sys
from typing import Any

import click
from click.core import ParameterSource

from dibs import ConfigError
from dibs.cli.shared import store_options
from dibs.launch.worker import OPTIONS, Launcher


@click.command(params=[*OPTIONS])
@click.argument("target", metavar="MODULE:APP")
@click.option("--quiet", "-q", is_flag=True, help="Log only warnings and errors.")
@click.option("--verbose", "-v", is_flag=True, help="Log in detail.")
@store_options
def worker(
    target: str,
    quiet: bool,
    verbose: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run an app's handlers.

    SIGTERM, SIGHUP or Ctrl-C lets running tasks finish within the grace. A further SIGTERM or Ctrl-C stops
    them now.
    """
    level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
    launcher = Launcher(**given, log_level=level, log_json=as_json)
    launcher.reload_if_asked(["-m", "dibs", *sys.argv[1:]])
    app = launcher.process.load_app(target, url=url, namespace=namespace)
    if not app.handlers:
        raise ConfigError(f"app: {target!r} has no handlers; import the modules that define them")
    source = click.get_current_context().get_parameter_source
    launcher.use_defaults_of(app, [name for name in given if source(name) is not ParameterSource.DEFAULT])
    try:
        launcher.run(app, target)
    finally:
        launcher.process.limit_exit()
