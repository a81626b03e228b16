"""What a Celery app uses and dibs does not honour. No value is shown, since settings hold passwords."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import celery
from celery import signals
from celery.app import defaults
from celery.exceptions import ImproperlyConfigured
from celery.utils.dispatch import Signal
from celery.worker.control import Panel

import dibs
from dibs import Finding
from dibs.contrib.celery import honoured
from dibs.contrib.celery.app import Celery
from dibs.contrib.celery.beat.entries import checked_times
from dibs.contrib.celery.values import refuse_pickle

log = logging.getLogger("dibs.celery")

_NEW_NAMES = {old: name for name, option in defaults.flatten(defaults.NAMESPACES) for old in option.old}
_ROUTING_ATTRIBUTES = ("compression", "delivery_mode", "immediate", "mandatory")
# These are the parts of an app that a subclass, or an argument, can replace with one of its own.
_PARTS = ("amqp_cls", "control_cls", "events_cls", "log_cls")


def examine(app: Any) -> list[Finding]:
    """Return a finding for each thing that dibs does not honour. The app may still be Celery's own."""
    app.loader.init_worker()
    app.finalize(auto=True)
    findings = list(_findings(app))
    if not isinstance(app, Celery):
        findings.append(Finding("warning", "app", "write `from dibs.contrib.celery import Celery`"))
    elif not any(finding.level == "danger" for finding in findings):
        try:
            app.__dibs_app__()
        except dibs.DibsError as error:
            why = "; ".join([str(error), *getattr(error, "__notes__", ())])
            findings.append(Finding("danger", "app", f"a worker would not start: {why}"))
    return findings or [Finding("ok", "app", "dibs honours all of its settings, tasks and signals")]


def log_findings(app: Any) -> None:
    """Warn of each finding, as a worker starts."""
    try:
        for finding in _findings(app):
            log.warning("%s", finding.message)
    except Exception as error:  # An app that is hard to examine can still run its tasks.
        log.warning("the app's settings could not be checked: %r", error)


def _findings(app: Any) -> Iterator[Finding]:
    for check in (_pickle, _store, _schedules, _queues, _settings, _tasks, _signals, _extensions):
        yield from check(app)


def _ignored(topic: str, what: str, name: str) -> Finding:
    return Finding("warning", topic, f"{what} is not honoured{honoured.instead(name)}")


def _pickle(app: Any) -> Iterator[Finding]:
    used = {name: app.conf[name] for name in ("task_serializer", "result_serializer")}
    for name, task in app.tasks.items():
        if task.serializer != app.conf.task_serializer:
            used[f"the serializer of {name!r}"] = task.serializer
    for where, serializer in used.items():
        try:
            refuse_pickle(where, serializer)
        except ImproperlyConfigured as error:
            yield Finding("danger", "pickle", str(error))
    for name in ("accept_content", "result_accept_content"):
        if {"pickle", "application/x-python-serialize"}.intersection(app.conf[name] or ()):
            yield Finding("warning", "pickle", f"{name} lists pickle, which dibs never accepts")


def _store(app: Any) -> Iterator[Finding]:
    url = app.conf.broker_url
    if isinstance(url, list | tuple) and url[1:] and not os.environ.get("DIBS_URL"):
        yield Finding("warning", "setting", "broker_url has several URLs, and only the first is used")


def _schedules(app: Any) -> Iterator[Finding]:
    for name, entry in app.conf.beat_schedule.items():
        try:
            checked_times(app, entry)
        except dibs.Unsupported as error:
            yield Finding("danger", "schedule", f"beat_schedule {name!r}: {error}")
        else:
            if entry["task"] not in app.tasks:
                message = f"beat_schedule {name!r} sends {entry['task']!r}, which this app does not have"
                yield Finding("warning", "schedule", message)
    if "django_celery_beat.models" in sys.modules:
        message = "django-celery-beat's rows are not read; run `dibs import-beat` whenever they change"
        yield Finding("warning", "schedule", message)
    if "django_celery_results.models" in sys.modules:
        yield Finding("warning", "results", "nothing is written to django-celery-results's tables")


def _queues(app: Any) -> Iterator[Finding]:
    if not app.conf.task_queues:
        return
    for name, queue in app.amqp.queues.items():
        if any(one.exchange and one.exchange.type == "fanout" for one in (queue, *queue.bindings)):
            message = f"the queue {queue.alias or name!r} broadcasts, and dibs runs a task on one worker"
            yield Finding("danger", "queue", message)
            continue
        used = [*(queue.queue_arguments or ()), *(queue.consumer_arguments or ())]
        limits = ("expires", "message_ttl", "max_length", "max_length_bytes", "exclusive", "auto_delete")
        for option in sorted({*used, *(key for key in limits if getattr(queue, key))} - {"x-max-priority"}):
            yield _ignored("queue", f"{option} of the queue {name!r}", "")


def _settings(app: Any) -> Iterator[Finding]:
    conf = app.conf
    for name, default in defaults.DEFAULTS.items():
        if name not in honoured.SETTINGS and _setting(app, name) != default:
            yield _ignored("setting", name, name)
    for key, name in sorted(_given_keys(app).items()):
        if name not in defaults.DEFAULTS and name not in honoured.SETTINGS:
            yield Finding(
                "warning", "setting", f"{key} is not a setting that dibs knows{honoured.instead(name)}"
            )
        elif name in honoured.SETTINGS and conf.get(name) != conf.get(key):
            yield Finding("warning", "setting", f"{key} is not read under this name; Celery calls it {name}")


def _setting(app: Any, name: str) -> Any:
    if name == "result_backend":  # It may also come from the environment, or from `Celery(backend=...)`.
        return app.conf.result_backend
    return app.conf[name]


def _given_keys(app: Any) -> dict[str, str]:
    """Return the keys that the app's configuration has, each with the current name of its setting."""
    conf, prefix = app.conf, (app.namespace or "").rstrip("_").upper()
    found = {}
    for source in conf.maps[:-1]:
        # Django's settings are mostly not meant for Celery.
        is_shared = type(getattr(source, "obj", None)).__module__.startswith("django.")
        for key in source:
            if key.startswith("_") or key == "deprecated_settings":
                continue
            has_prefix = bool(prefix) and key.upper().startswith(f"{prefix}_")
            is_for_celery = has_prefix or key.startswith(("CELERY", "BROKER_"))
            if not is_for_celery and (is_shared or _is_import(source[key])):
                continue
            bare = key[len(prefix) + 1 :].lower() if has_prefix else key.lower()
            found[key] = bare if bare in defaults.DEFAULTS else _NEW_NAMES.get(key.lower(), bare)
    return found


def _is_import(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)


def _tasks(app: Any) -> Iterator[Finding]:
    plain = {
        name: value
        for name, value in vars(celery.Task).items()
        if not (name.startswith("_") or name in honoured.TASK_ATTRIBUTES or hasattr(value, "__get__"))
    }
    # Where a task only takes the app's setting, that setting has been reported.
    plain |= {name: app.conf[setting] for name, setting in celery.Task.from_config if name in plain}
    plain |= dict.fromkeys(_ROUTING_ATTRIBUTES)
    if plain.get("acks_on_failure", False) is None:  # Celery fills it in from the older attribute.
        plain["acks_on_failure"] = app.conf.task_acks_on_failure_or_timeout
    users = defaultdict(list)
    for task_name, task in sorted(app.tasks.items()):
        if task_name.startswith("celery."):
            continue
        for name, usual in plain.items():
            if getattr(task, name, None) != usual:
                users[name].append(task_name)
        if inspect.getattr_static(task, "backend") is not vars(celery.Task)["backend"]:
            users["backend"].append(task_name)
    for name, tasks in users.items():
        yield _ignored("task", f"{name} of {', '.join(tasks)}", name)


def _signals(app: Any) -> Iterator[Finding]:
    for name, signal in vars(signals).items():
        if isinstance(signal, Signal) and name not in honoured.SIGNALS:
            live = [one() if isinstance(one, weakref.ref) else one for _, one in signal.receivers]
            if receivers := [_name_of(one) for one in live if one is not None and not _is_celerys(one)]:
                message = f"{name} is never sent to {', '.join(receivers)}{honoured.instead(name)}"
                yield Finding("warning", "signal", message)


def _extensions(app: Any) -> Iterator[Finding]:
    for blueprint, steps in app.steps.items():
        for step in sorted(step.name for step in steps if not _is_celerys(step)):
            message = f"the {blueprint} bootstep {step} never runs; use the worker signals"
            yield Finding("warning", "extension", message)
    for command, options in app.user_options.items():
        if options:
            yield _ignored("extension", f"user_options[{command!r}]", "")
    for name, command in Panel.data.items():
        if not _is_celerys(command):
            yield Finding("warning", "extension", f"no worker takes the control command {name!r}")
    usual = Celery if isinstance(app, Celery) else celery.Celery
    for part in _PARTS:
        if getattr(app, part) != getattr(usual, part):
            message = f"the app has its own {part.removesuffix('_cls')} class, which dibs may not work with"
            yield Finding("warning", "extension", message)


def _is_celerys(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("celery.")


def _name_of(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}" if hasattr(code, "__qualname__") else str(code)
