"""From `module:attribute` to the app."""

from __future__ import annotations

import importlib
import os
import sys

from dibs.app.app import App
from dibs.errors import ConfigError


def load_app(target: str) -> App:
    """Import the app, looking in the working directory first. Errors in its own code pass through."""
    place, _, attribute = target.partition(":")
    module_name = place.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(part and not part.isspace() for part in module_name.split(".")):
        raise ConfigError(f"app: {target!r} is not MODULE:APP, such as shop:app")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found: object = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"app: no module {module_name!r} in {os.getcwd()} or on Python's path") from None
    for name in (attribute or "app").split("."):
        if not hasattr(found, name):
            raise ConfigError(f"app: {module_name!r} has no {attribute or 'app'!r}; write MODULE:APP")
        found = getattr(found, name)
    if not isinstance(found, App):
        raise ConfigError(f"app: {target!r} is a {type(found).__name__}, not a dibs.App")
    return found
