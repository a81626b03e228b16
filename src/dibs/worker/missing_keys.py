"""A warning for tasks that lack a key, tags or headers that their handler declares."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from dibs.app.definition import Definition
from dibs.core.exchange import Job
from dibs.core.task_spec import spec_or_default

log = logging.getLogger("dibs.worker")

_OPTIONS = ("fair", "order", "debounce", "tags", "headers")


def _has(job: Job, option: str) -> bool:
    return bool(getattr(spec_or_default(job.spec) if option in ("tags", "headers") else job, option))


class MissingKeys:
    """Keys apply at enqueue, so a worker cannot add them as it does limits. It warns once per handler."""

    def __init__(self, handlers: Mapping[str, Definition]) -> None:
        self._declared = {
            name: options
            for name, handler in handlers.items()
            if (options := [option for option in _OPTIONS if getattr(handler._options, option)])
        }

    def check(self, jobs: Iterable[Job]) -> None:
        for job in jobs if self._declared else ():
            if missing := [option for option in self._declared.get(job.name, ()) if not _has(job, option)]:
                del self._declared[job.name]
                log.warning(
                    "%s %s runs without the %s that its handler declares. Such options apply only at "
                    "enqueue, so give them wherever it is enqueued by name. This is logged once per handler",
                    *(job.name, job.id, " and ".join(f"{option}=" for option in missing)),
                )
