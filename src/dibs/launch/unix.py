"""What the commands that run workers need of the operating system."""

from __future__ import annotations

import os
import select
import signal

from dibs import ConfigError

_NEEDED = {
    os: ("killpg", "register_at_fork", "WUNTRACED"),
    select: ("poll",),
    signal: ("SIGHUP", "SIGKILL", "SIGALRM", "pthread_sigmask"),
}


def require_unix(what: str) -> None:
    """Raise `ConfigError` on a system, such as Windows, that lacks Unix's process groups and signals."""
    missing = [f"{mod.__name__}.{name}" for mod in _NEEDED for name in _NEEDED[mod] if not hasattr(mod, name)]
    try:
        import resource  # noqa: F401
    except ImportError:
        missing.append("resource")
    if missing:
        raise ConfigError(
            f"{what} needs Unix's process groups and signals, and this Python has no {missing[0]}; "
            "run it on Linux or macOS, or on Windows in WSL or a container"
        )
