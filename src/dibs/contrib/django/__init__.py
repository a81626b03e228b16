"""A backend for Django's Tasks interface, and the `dibs_worker` management command."""

from typing import TYPE_CHECKING

from dibs.errors import missing_extra

try:
    import django  # noqa: F401
except ImportError as error:
    raise missing_extra("dibs.contrib.django", "django", error) from None

if TYPE_CHECKING:
    from dibs.contrib.django.backend import DibsBackend
else:

    def __getattr__(name):
        # The backend is loaded on demand, since it reads the settings, and those name this package.
        if name != "DibsBackend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dibs.contrib.django.backend import DibsBackend

        return DibsBackend


__all__ = ["DibsBackend"]
