"""Sentry: one event for each failure, and a trace that continues from the enqueue."""

from dibs.errors import missing_extra

try:
    import sentry_sdk  # noqa: F401
except ImportError as error:
    raise missing_extra("dibs.contrib.sentry", "sentry", error) from None

from dibs.contrib.sentry.integration import DibsIntegration

__all__ = ["DibsIntegration"]
