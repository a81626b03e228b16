"""Signing in and out. A signed cookie stays valid until it expires, so the store lists those that ended."""

from __future__ import annotations

import hashlib

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dibs import DibsError
from dibs.client import admin
from dibs.web import bodies
from dibs.web.access import SESSION_SECONDS
from dibs.web.errors import HttpError, unauthorized
from dibs.web.rendering import error_response, go_back
from dibs.web.service import prefix, service_of

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"
_SIGN_IN_LIMIT = 16_384


def _cookie_name(request: Request) -> str:
    # Browsers share cookies between the ports of a host, where two dashboards would sign each other out.
    place = request.headers.get("host", "") + prefix(request)
    return f"dibs_{hashlib.sha256(place.encode()).hexdigest()[:8]}"


def _store_key(request: Request) -> str | None:
    """Return the key that marks the request's session as ended, or None if it has no valid cookie."""
    cookie = request.cookies.get(_cookie_name(request), "")
    return f"signed out {cookie}" if service_of(request).access.is_session(cookie) else None


async def is_signed_in(request: Request) -> bool:
    service, key = service_of(request), _store_key(request)
    return key is not None and await service.read(admin.get_value, service.client, key) is None


async def _sign_in(request: Request) -> Response:
    access = service_of(request).access
    offered = bodies.form(await bodies.read(request, _SIGN_IN_LIMIT)).get("token", "")
    if access.needs_token and not access.is_token(offered):
        raise unauthorized("That is not the token.")
    return _with_cookie(request, go_back(request), access.new_session(), SESSION_SECONDS)


async def _sign_out(request: Request) -> Response:
    service, response = service_of(request), go_back(request)
    if key := _store_key(request):
        try:
            await service.call(admin.put_value, service.client, key, b"1", SESSION_SECONDS)
        except DibsError:
            message = (
                "This browser is signed out, but the store could not record that. A copy of its cookie would "
                "work until it expires, or until the token is changed."
            )
            response = error_response(request, HttpError(503, "StoreUnavailable", message))
    return _with_cookie(request, response, "", 0)


def _with_cookie(request: Request, response: Response, value: str, seconds: int) -> Response:
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        _cookie_name(request), value, seconds, path=prefix(request) or "/", secure=secure, httponly=True
    )
    return response


ROUTES = [Route(SIGN_IN, _sign_in, methods=["POST"]), Route(SIGN_OUT, _sign_out, methods=["POST"])]
