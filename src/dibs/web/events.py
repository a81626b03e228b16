"""A task's stream as Server-Sent Events."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from dibs import DibsError, TaskNotFound
from dibs.client import admin
from dibs.web import bodies, messages
from dibs.web.service import API, Service, service_of

PATH = "/tasks/{id}/stream"
MEDIA_TYPE = "text/event-stream"

_KEEP_ALIVE = 15.0  # Seconds of silence after which a comment is sent, so that no proxy hangs up.
_STOP_CHECK = 0.5
# This keeps nginx from buffering the events.
_HEADERS = {"X-Accel-Buffering": "no"}


async def stream(request: Request) -> Response:
    service = service_of(request)
    # A browser reconnects to the same address, so the header is later than the query.
    after = request.headers.get("last-event-id") or bodies.query(request, messages.StreamQuery).after
    pages = admin.stream_pages(service.client, request.path_params["id"], after)
    first = await anext(pages)  # An error is raised here, while it can still set the status.
    if request.method == "HEAD":
        return Response(media_type=MEDIA_TYPE)
    return StreamingResponse(_events(service, first, pages), media_type=MEDIA_TYPE, headers=_HEADERS)


async def _events(
    service: Service, page: admin.StreamPage, pages: AsyncIterator[admin.StreamPage]
) -> AsyncIterator[bytes]:
    """Where this stops with no `end` event, the client is to reconnect."""
    yield b"retry: 1000\n\n" + _encode(page)
    while page.ended_as is None and not _is_stopping(service):
        reading, sent_at = asyncio.ensure_future(anext(pages)), time.monotonic()
        try:
            while not (await asyncio.wait([reading], timeout=_STOP_CHECK))[0]:
                if _is_stopping(service):
                    return
                if time.monotonic() - sent_at >= _KEEP_ALIVE:
                    sent_at = time.monotonic()
                    yield b": keep-alive\n\n"
            page = reading.result()
        except TaskNotFound:
            yield _end(None)
            return
        except DibsError:
            return
        finally:
            reading.cancel()
        if events := _encode(page):
            yield events


def _encode(page: admin.StreamPage) -> bytes:
    # JSON has no raw line breaks, so no value can start a field of its own.
    events = b"".join(
        b"id: %b\nevent: %b\ndata: %b\n\n"
        % (chunk.cursor.encode(), b"reset" if chunk.reset else b"chunk", msgspec.json.encode(chunk))
        for chunk in page.chunks
    )
    return events + _end(page.ended_as) if page.ended_as else events


def _end(status: str | None) -> bytes:
    return b"event: end\ndata: %b\n\n" % msgspec.json.encode({"status": status})


def _is_stopping(service: Service) -> bool:
    """Uvicorn tells an app of a shutdown only once its responses have ended, but its signal handler knows."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return service.long_poll.is_closed or getattr(server, "should_exit", False) is True


ROUTE = Route(API + PATH, stream)
