"""The Tasks interface that the project uses: Django's own, or the django-tasks package."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.conf import settings

from dibs.errors import missing_extra

_BACKPORT = django.VERSION < (6,) or any(
    app.split(".")[0] == "django_tasks" for app in settings.INSTALLED_APPS
)
_PACKAGE = "django_tasks" if _BACKPORT else "django.tasks"

try:
    tasks: Any = import_module(_PACKAGE)
except ImportError as error:
    raise missing_extra("dibs.contrib.django", "django", error) from None

base: Any = import_module(f"{_PACKAGE}.base")
signals: Any = import_module(f"{_PACKAGE}.signals")
exceptions: Any = import_module(f"{_PACKAGE}.exceptions")
InvalidTask: type[Exception] = exceptions.InvalidTaskError if _BACKPORT else exceptions.InvalidTask
normalize_json: Any = import_module("django_tasks.utils" if _BACKPORT else "django.utils.json").normalize_json

if TYPE_CHECKING:
    from django.tasks.backends.base import BaseTaskBackend as BaseTaskBackend
    from django.tasks.base import Task as Task
    from django.tasks.base import TaskContext as TaskContext
    from django.tasks.base import TaskResult as TaskResult
else:
    BaseTaskBackend = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
    Task, TaskContext, TaskResult = base.Task, base.TaskContext, base.TaskResult
