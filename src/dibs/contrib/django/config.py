"""One entry of the `TASKS` setting, checked."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from django.conf import global_settings, settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

import dibs
from dibs.client import admin
from dibs.contrib.django import database
from dibs.errors import shown

BACKEND = "dibs.contrib.django.DibsBackend"

# OPTIONS can give each of these task options a default.
_DEFAULTS = ("max_attempts", "backoff", "timeout", "keep", "expires", "limit", "fair", "order", "debounce")
_OPTIONS = (
    *("URL", "DATABASE", "NAMESPACE", "TEST", "MAX_PAYLOAD", "MAX_RESULT", "MODULES", "ENQUEUE_ON_COMMIT"),
    *(name.upper() for name in _DEFAULTS),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    location: admin.Location  # Its URL is None with `database`.
    test_location: admin.Location | None  # With None, dibs chooses the store of each test.
    database: str | None
    queues: frozenset[str]  # If it is empty, any queue is allowed.
    modules: tuple[str, ...]
    on_commit: bool
    limits: dict[str, Any]
    defaults: dict[str, Any]


def parse(alias: str, entry: Mapping[str, Any]) -> Config:
    """Raises `ImproperlyConfigured` if one of the entry's `OPTIONS` is unknown or refused."""
    options = entry.get("OPTIONS", {})
    try:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise dibs.ConfigError(f"{unknown[0]!r} is not one of {', '.join(_OPTIONS)}")
        defaults = {name: value for name in _DEFAULTS if (value := options.get(name.upper())) is not None}
        limits = {name: options.get(name.upper()) for name in ("max_payload", "max_result")}
        # These two check the values. Neither connects.
        admin.TaskTemplate("defaults", **defaults)
        dibs.Client(options.get("URL"), namespace=options.get("NAMESPACE"), **limits)
        if options.get("DATABASE") is not None:
            _check_database(options)
        return Config(
            location=_location(options),
            test_location=_test_location(alias, options),
            database=options.get("DATABASE"),
            queues=frozenset(entry.get("QUEUES", ["default"])),
            modules=_module_names(options.get("MODULES", ())),
            on_commit=bool(options.get("ENQUEUE_ON_COMMIT", True)),
            limits=limits,
            defaults=defaults,
        )
    except (dibs.InvalidTask, dibs.ConfigError) as error:
        raise ImproperlyConfigured(f"TASKS[{alias!r}]['OPTIONS']: {error}") from None


@functools.cache
def current(alias: str) -> Config | None:
    """Return the alias's settings as they are now, or None if it has another kind of backend."""
    entry = getattr(settings, "TASKS", {}).get(alias)
    return parse(alias, entry) if entry and _is_ours(entry.get("BACKEND", "")) else None


@receiver(setting_changed)
def _forget(*, setting: str, **_: object) -> None:
    if setting == "TASKS":
        current.cache_clear()


def _is_ours(path: str) -> bool:
    from dibs.contrib.django.backend import DibsBackend

    try:
        return issubclass(import_string(path), DibsBackend)
    except ImportError:  # Django reports that where the backend is used.
        return False


def _check_database(options: Mapping[str, Any]) -> None:
    if options.get("URL") is not None:
        raise dibs.ConfigError("give URL or DATABASE, not both; with DATABASE, the queue is in that database")
    if "TEST" in options:
        raise dibs.ConfigError("with DATABASE, the queue follows the test database; leave TEST out")
    if not options.get("ENQUEUE_ON_COMMIT", True):
        raise dibs.ConfigError(
            "with DATABASE, an enqueue is part of the open transaction; leave ENQUEUE_ON_COMMIT out, or give "
            "a URL in place of DATABASE"
        )
    database.check(options["DATABASE"])


def _location(options: Mapping[str, Any]) -> admin.Location:
    return admin.Location(options.get("URL"), options.get("NAMESPACE"))


def _test_location(alias: str, options: Mapping[str, Any]) -> admin.Location | None:
    """Return the store that has been chosen for tests, by TEST or by `override_settings`."""
    if options.get("DATABASE") is not None:
        return None
    original: Any = settings
    while getattr(original, "default_settings", global_settings) is not global_settings:
        original = original.default_settings
    real = getattr(original, "TASKS", {}).get(alias, {}).get("OPTIONS", {})
    if options.get("URL") is not None and _location(options) != _location(real):
        return _location(options)
    if (test := options.get("TEST")) is None:
        return None
    if not (isinstance(test, Mapping) and test and set(test) <= {"URL", "NAMESPACE"}):
        raise dibs.ConfigError(f"TEST: expected a dict with URL, NAMESPACE or both, got {shown(test)}")
    return _location({**options, **test})


def _module_names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise dibs.InvalidTask(f"MODULES: expected a list of module names, got {shown(given)}")
    return names
