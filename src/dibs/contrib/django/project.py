"""`dibs.contrib.django.project:app`: the project that $DJANGO_SETTINGS_MODULE names, as a dibs app.

A worker's children load it, and so can any command that takes MODULE:APP.
"""

from __future__ import annotations

import os

import django
from django.apps import apps
from django.conf import settings

from dibs import App, ConfigError

BACKEND = "DIBS_DJANGO_BACKEND"


def require_settings() -> None:
    if not settings.configured and not os.environ.get("DJANGO_SETTINGS_MODULE"):
        raise ConfigError(
            "app: set $DJANGO_SETTINGS_MODULE to the project's settings, such as mysite.settings"
        )


def set_up() -> None:
    require_settings()
    if not apps.ready:
        django.setup()


def load(alias: str) -> App:
    """Set Django up, and return the app of `TASKS[alias]`. Raises `ConfigError` if that is not ours."""
    set_up()
    from dibs.contrib.django.backend import DibsBackend
    from dibs.contrib.django.interface import tasks

    backend = tasks.task_backends[alias] if alias in tasks.task_backends.settings else None
    if not isinstance(backend, DibsBackend):
        raise ConfigError(f"TASKS[{alias!r}] must have the BACKEND 'dibs.contrib.django.DibsBackend'")
    return backend.load_app()


def __getattr__(name: str) -> App:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return load(os.environ.get(BACKEND, "default"))
    except AttributeError as error:
        # It would pass for this module's having no `app`, and its traceback would be lost.
        raise ImportError(f"the project could not be loaded: {error}") from error
