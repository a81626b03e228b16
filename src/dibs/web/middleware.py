"""The access checks on every request, and the security headers on every response."""

from __future__ import annotations

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dibs import DibsError
from dibs.errors import shown
from dibs.web.access import Access, bearer, is_loopback
from dibs.web.errors import HttpError, forbidden, from_exception, unauthorized
from dibs.web.rendering import STYLE_HASH, error_response
from dibs.web.service import API, route_path
from dibs.web.sessions import SIGN_IN, SIGN_OUT, is_signed_in

_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' '{STYLE_HASH}'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no-referrer, a browser would hide the Origin of our own forms too.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request, answer = Request(scope), self._app
        try:
            await self._admit(request)
        except DibsError as error:
            answer = error_response(request, from_exception(error))
        await answer(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> None:
        access, path = self._access, route_path(request)
        if path == "/healthz":
            return
        writes, to_api = request.method not in ("GET", "HEAD"), path.startswith(f"{API}/")
        # Any program can write "Host: localhost", so the peer's address counts too.
        if access.local_only and request.client and not is_loopback(request.client.host):
            raise forbidden("without a token, only this machine is served; set DIBS_TOKEN on the server")
        if not access.allows_host(host := request.headers.get("host", "")):
            raise forbidden(
                f"Host: {shown(host)} is not a name of this server; add it with --allow-host, or hosts="
            )
        _check_origin(request, writes, is_form=writes and not to_api)
        if path in (SIGN_IN, SIGN_OUT):
            return
        if access.needs_token:
            await self._authenticate(request, cookie_counts=not (writes and to_api))
        if writes and access.read_only:
            raise HttpError(403, "ReadOnly", "this server is read-only; send changes to one that is not")

    async def _authenticate(self, request: Request, cookie_counts: bool) -> None:
        offered = bearer(request.headers.get("authorization", ""))
        if offered is not None:
            if not self._access.is_token(offered):
                raise unauthorized("the bearer token is wrong; send the server's DIBS_TOKEN")
        elif not (cookie_counts and await is_signed_in(request)):
            raise unauthorized("this server needs its token; send the header Authorization: Bearer TOKEN")


def _check_origin(request: Request, writes: bool, is_form: bool) -> None:
    """Refuse cross-site requests, by headers that browsers always send and that no page can set."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site == "same-origin":
        return
    host = request.headers.get("host", "").lower()
    foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    if foreign or (writes and site not in (None, "none")):
        raise forbidden("Origin: a page of another site may not use this server")
    if is_form and origin is None:
        raise forbidden(f"Origin: only the dashboard's own pages may post here; programs use {API}")
