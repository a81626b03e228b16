"""dibs in a Django project: one app, one worker and one transaction."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from dibs.errors import missing_extra

try:
    import django  # noqa: F401
except ImportError as error:
    raise missing_extra("dibs.contrib.django", "django", error) from None

if TYPE_CHECKING:
    from dibs.contrib.django.backend import DibsBackend
    from dibs.contrib.django.declared import DibsTask, DibsTaskDecorator, TaskOptions, task
    from dibs.contrib.django.native import DjangoApp
    from dibs.contrib.django.steps import aatomic, atomic
    from dibs.contrib.django.views import dashboard
else:
    _MODULES = {
        "DibsBackend": "backend",
        "DjangoApp": "native",
        "dashboard": "views",
        **dict.fromkeys(("DibsTask", "DibsTaskDecorator", "TaskOptions", "task"), "declared"),
        **dict.fromkeys(("aatomic", "atomic"), "steps"),
    }

    def __getattr__(name):
        # These are loaded on demand, since they read the settings, and those name this package.
        if name == "app":
            import_module(f"{__name__}.project").require_settings()
            return import_module(f"{__name__}.native").default_app()
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


app: DjangoApp
"""The app of `TASKS["default"]`, for handlers in the `tasks.py` of any installed app."""

__all__ = [
    "DibsBackend",
    "DibsTask",
    "DibsTaskDecorator",
    "DjangoApp",
    "TaskOptions",
    "aatomic",
    "app",
    "atomic",
    "dashboard",
    "task",
]
