"""Run a Celery app on dibs, which becomes its broker, its result backend and its pool.

Write `from dibs.contrib.celery import Celery`, and start `dibs worker proj.celery:app`.
docs/how-to/from-celery.md has the details.
"""

from dibs.errors import missing_extra

try:
    import celery  # noqa: F401
except ImportError as error:
    raise missing_extra("dibs.contrib.celery", "celery", error) from None

from dibs.contrib.celery.app import Celery

__all__ = ["Celery"]
