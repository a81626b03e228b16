"""`create_app`: the routes, the security middleware and the error pages, put together."""

from __future__ import annotations

import os
from collections.abc import Iterable
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from dibs import App, AsyncClient, Client, ConfigError, DibsError
from dibs.client import admin
from dibs.errors import shown
from dibs.web import (  # noqa: F401 (they add their operations to the API)
    api,
    errors,
    events,
    forms,
    history_api,
    monitoring,
    openapi,
    pages,
    run_pages,
    schedule_api,
    schedule_pages,
    search_pages,
    sessions,
    task_pages,
)
from dibs.web.access import Access
from dibs.web.middleware import SecurityMiddleware
from dibs.web.rendering import error_response
from dibs.web.service import Service


def create_app(
    source: App | Client | AsyncClient,
    *,
    token: str | None = None,
    read_only: bool = False,
    hosts: Iterable[str] = (),
    trust_all: bool = False,
) -> Starlette:
    """Return an ASGI app with the dashboard, the API, `/metrics` and `/healthz`, to serve or mount anywhere.

    Given an `App`, it enqueues only that app's handlers, with their options, and checks each payload.

    `token` defaults to `$DIBS_TOKEN`. Without one, only this machine is served, unless `trust_all` says
    that your own authentication stands in front. `hosts` are the names that `Host` may hold, beside
    loopback's; with none, and a token or `trust_all`, it may hold any. `read_only` refuses every change.

    Raises `ConfigError` if `source`, the token or a host name cannot be used.
    """
    if not isinstance(source, App | Client | AsyncClient):
        raise ConfigError(f"source: expected a dibs.App, Client or AsyncClient, got {type(source).__name__}")
    if token is None:
        token = os.environ.get("DIBS_TOKEN") or None
    access = Access(token, hosts=hosts, trust_all=trust_all, read_only=read_only)
    site = Starlette(
        routes=[
            *api.routes(),
            events.ROUTE,
            openapi.ROUTE,
            *monitoring.ROUTES,
            *pages.ROUTES,
            *search_pages.ROUTES,
            *task_pages.ROUTES,
            *run_pages.ROUTES,
            *schedule_pages.ROUTES,
            *forms.ROUTES,
            *sessions.ROUTES,
        ],
        middleware=[Middleware(SecurityMiddleware, access)],
        exception_handlers=dict.fromkeys((DibsError, HTTPException, ClientDisconnect), _refuse),
    )
    site.router.redirect_slashes = False
    if isinstance(source, App):
        site.state.dibs = Service(client=source.client, app=source, access=access)
    else:
        site.state.dibs = Service(client=admin.sync_client(source), app=None, access=access)
    return site


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        kind = HTTPStatus(error.status_code).phrase.replace(" ", "")
        message = f"there is no route for {request.method} {shown(request.scope['path'])}"
        return error_response(request, errors.HttpError(error.status_code, kind, message, error.headers))
    return error_response(request, errors.from_exception(error))
