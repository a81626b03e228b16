"""Refusing to run where gevent or eventlet has replaced what a worker depends on, since it would hang."""

from __future__ import annotations

import sys

from dibs.errors import ConfigError


def _patcher(of_subprocess: bool = False) -> str | None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    modules = ("threading", "subprocess") if of_subprocess else ("threading",)
    # Another thread may be halfway through importing the library, so its function may be missing.
    if any(map(getattr(gevent, "is_module_patched", lambda _: False), modules)):
        return "gevent"
    return "eventlet" if getattr(eventlet, "is_monkey_patched", lambda _: False)("thread") else None


# If the patch came first, all of dibs's threads and locks are green, and those work together.
_PATCHED_FIRST = _patcher() is not None


def refuse(with_children: bool = False) -> None:
    """Raise `ConfigError` if a worker, with or without children, could not run in this process."""
    if (library := _patcher(with_children)) and (with_children or not _PATCHED_FIRST):
        raise ConfigError(
            f"app: {library} has monkey-patched the standard library, and a worker needs real threads; "
            "patch in your web server's entry point, not in a module that the worker imports"
        )
