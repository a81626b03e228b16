from importlib import import_module

from django.conf import settings

_PACKAGE = "django_tasks" if settings.BACKPORT else "django.tasks"
task, backends = import_module(_PACKAGE).task, import_module(_PACKAGE).task_backends
signals, exceptions = import_module(f"{_PACKAGE}.signals"), import_module(f"{_PACKAGE}.exceptions")
