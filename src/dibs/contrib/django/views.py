"""The dashboard as a Django view, behind the admin's staff login."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from dibs.contrib.django import framework
from dibs.errors import missing_extra


def dashboard(*, backend: str = "default", read_only: bool = False, permission: str | None = None) -> Any:
    """Return the dashboard's URLs, as in `path("queue/", dashboard())`. Its first page is "dibs:dashboard".

    It is served, under WSGI or ASGI, to active staff users who also have `permission` if one is given. Anyone
    else is sent to the admin's login. `read_only` refuses every change. Raises `ConfigError` without the
    `web` extra.
    """
    from django.contrib.admin.views.decorators import staff_member_required

    from dibs.web import create_app

    try:
        from a2wsgi import ASGIMiddleware
    except ImportError as error:
        raise missing_extra("dibs.contrib.django.dashboard", "django", error) from None

    @functools.cache
    def site() -> Any:
        # This waits for the first request, since loading the tasks imports the URLconf that calls us.
        project = framework.of(backend)
        project.load()
        served: Any = _cancellable(create_app(project.app, read_only=read_only, trust_all=True))
        return ASGIMiddleware(served)

    def view(request: HttpRequest, route: str = "") -> HttpResponseBase:
        if permission and not request.user.has_perm(permission):  # type: ignore[union-attr]
            raise PermissionDenied
        return _respond(site(), request, route)

    # The dashboard refuses cross-site requests itself, by their Origin, and its forms carry no token.
    guarded = csrf_exempt(staff_member_required(view))
    for alias in connections:  # On SQLite, the store would wait for the request's own transaction.
        guarded = transaction.non_atomic_requests(alias)(guarded)
    return include(([path("", guarded, name="dashboard"), path("<path:route>", guarded)], "dibs"))


def _cancellable(app: Callable[..., Any]) -> Callable[..., Any]:
    """Let the view end a stream whose reader has gone, which WSGI has no message for."""

    async def cancellable(scope: Any, receive: Any, send: Any) -> None:
        if task := asyncio.current_task():
            scope["wsgi_environ"]["dibs.cleanup"].callback(task.get_loop().call_soon_threadsafe, task.cancel)
        await app(scope, receive, send)

    return cancellable


def _respond(site: Any, request: HttpRequest, route: str) -> HttpResponseBase:
    cleanup, head = contextlib.ExitStack(), []
    environ = {
        **request.META,
        # Django has checked the host against ALLOWED_HOSTS, and knows what a proxy in front has said.
        "HTTP_HOST": request.get_host(),
        "wsgi.url_scheme": request.scheme,
        "SCRIPT_NAME": request.path.removesuffix(route).removesuffix("/").encode().decode("latin-1"),
        "PATH_INFO": f"/{route}".encode().decode("latin-1"),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "SERVER_PORT": "0",  # It is unknown on a Unix socket, and the dashboard reads only the Host header.
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": io.BytesIO(request.body),
        "dibs.cleanup": cleanup,
    }

    def start_response(status: str, headers: list[tuple[str, str]], raised: Any = None) -> None:
        if raised:  # Django reports it as it does any view's error.
            raise raised[1]
        head.append((int(status[:3]), headers))

    chunks = iter(site(environ, start_response))
    first = next(chunks)
    status, headers = head[0]
    response: HttpResponseBase
    if any(name == "content-type" and value.startswith("text/event-stream") for name, value in headers):
        stream = _stream(first, chunks, cleanup)
        response = StreamingHttpResponse(
            _in_threads(stream, cleanup) if isinstance(request, ASGIRequest) else stream
        )
    else:
        response = HttpResponse(first + b"".join(chunks))
    response.status_code = status
    for name, value in headers:
        if name == "set-cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _stream(first: bytes, rest: Iterator[bytes], cleanup: contextlib.ExitStack) -> Iterator[bytes]:
    with cleanup:
        yield first
        yield from rest


async def _in_threads(stream: Iterator[bytes], cleanup: contextlib.ExitStack) -> AsyncIterator[bytes]:
    """Under ASGI, Django would read a blocking iterator to its end before it sent anything."""

    def read() -> bytes | None:
        return next(stream, None)

    with cleanup:
        while (chunk := await sync_to_async(read)()) is not None:
            yield chunk
