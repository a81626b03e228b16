"""From `module:attribute` to the app."""

from __future__ import annotations

import importlib
import os
import sys

from dibs.app.app import App
from dibs.errors import ConfigError


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise ConfigError("the working directory has been deleted; change to the app's directory") from None


def _anchor_import_path() -> None:
    """Make `sys.path` absolute, so that imports still work after `os.chdir`."""
    # An entry that names no file may be an import hook's marker, as for an editable install.
    sys.path[:] = [
        os.path.abspath(entry) if isinstance(entry, str) and os.path.exists(entry or ".") else entry
        for entry in sys.path
    ]


def load_object(target: str) -> object:
    """Import what `MODULE:APP` names, as `load_app` does, and return it whatever it is.

    Raises `ConfigError` if there is no such object.
    """
    place, _, attribute = target.partition(":")
    module_name = place.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(part and not part.isspace() for part in module_name.split(".")):
        raise ConfigError(f"app: {target!r} is not MODULE:APP, such as shop:app")
    directory = working_directory()
    _anchor_import_path()
    if directory not in sys.path:
        sys.path.insert(0, directory)
    try:
        found: object = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"app: no module {module_name!r} in {directory} or on Python's path") from None
    _anchor_import_path()
    for name in (attribute or "app").split("."):
        if not hasattr(found, name):
            raise ConfigError(f"app: {module_name!r} has no {attribute or 'app'!r}; write MODULE:APP")
        found = getattr(found, name)
    return found


def load_app(target: str) -> App:
    """Import the app that `MODULE:APP` names, looking in the working directory first, and return it.

    APP may also be a framework's own object, with a method `__dibs_app__()` that returns the app.
    Raises `ConfigError` if there is no such app. Errors in the app's own code pass through.
    """
    found = load_object(target)
    if hasattr(found, "__dibs_app__"):
        found = found.__dibs_app__()
    if type(found).__module__ == "celery.app.base":
        raise ConfigError(f"app: {target!r} is Celery's own; write `from dibs.contrib.celery import Celery`")
    if not isinstance(found, App):
        raise ConfigError(f"app: {target!r} is a {type(found).__name__}, not a dibs.App")
    if found._session.framework:
        found._session.framework.load()
    return found
