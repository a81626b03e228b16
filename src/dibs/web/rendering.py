"""Rendering pages and error responses."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from dibs import Status
from dibs.errors import printable
from dibs.web import charts, formats, layout
from dibs.web.errors import HttpError
from dibs.web.messages import Cause, Problem
from dibs.web.service import prefix, route_path, service_of

ASSETS = {
    name: (files("dibs.web").joinpath("static", name).read_text("utf-8"), kind)
    for name, kind in (
        ("style.css", "text/css"),
        ("live.js", "text/javascript"),
        ("stream.js", "text/javascript"),
        ("icon.svg", "image/svg+xml"),
    )
}
_RETRY_SECONDS = 2
_ASSETS_VERSION = hashlib.sha256(repr(ASSETS).encode()).hexdigest()[:10]
# A refused visitor can fetch no stylesheet, so that page carries its own.
_STYLE = ASSETS["style.css"][0]
STYLE_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("dibs.web"),
    autoescape=True,
    finalize=formats.visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    Status=Status, assets_version=_ASSETS_VERSION, charts=charts, step_timeline=layout.step_timeline
)
_FILTERS = (
    formats.as_json,
    formats.breakable,
    formats.clip,
    formats.clip_middle,
    formats.counted,
    formats.editable,
    formats.exact,
    formats.label,
    formats.number,
    formats.period,
    formats.readable,
    formats.relative,
    formats.span,
)
_templates.filters.update({function.__name__: function for function in _FILTERS})


def address(path: str, query: Mapping[str, Any]) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{path}?{given}" if given else path


def return_path(request: Request) -> str:
    """Return the page that a form was on. It is never on another site."""
    back = request.query_params.get("back", "")
    return back if re.fullmatch(r"/(?!/)[\w%&=?+.~/-]*", back, re.ASCII) else "/"


def go_back(request: Request, notice: str = "") -> Response:
    back = return_path(request)
    joint = ("&" if "?" in back else "?") if notice else ""
    return RedirectResponse(f"{prefix(request)}{back}{joint}{notice}", 303)


def page(request: Request, template: str, code: int = 200, /, **values: Any) -> HTMLResponse:
    def link(path: str, /, **query: Any) -> str:
        return address(prefix(request) + path, query)

    path = quote(route_path(request))
    kept = {name: value for name, value in request.query_params.items() if name not in ("done", "count")}
    common = {"link": link, "path": path, "here": address(path, kept), "access": service_of(request).access}
    return HTMLResponse(_templates.get_template(template).render({**common, **values}), code)


def error_response(request: Request, refused: HttpError) -> Response:
    path, message = route_path(request), printable(str(refused))
    for_program = path.startswith("/api/") or path == "/metrics"
    if for_program:
        body = msgspec.json.encode(Problem(Cause(refused.kind, message, refused.task_id)))
        return Response(body, refused.status, refused.headers, "application/json")
    response = page(
        request,
        "sign_in.html" if refused.status == 401 else "refused.html",
        refused.status,
        message=message,
        code=refused.status,
        style=Markup(_STYLE),
        posted=request.method == "POST",
        back=return_path(request),
    )
    response.headers.update(refused.headers or {})
    if refused.status == 503 and request.method == "GET":
        response.headers["Refresh"] = str(_RETRY_SECONDS)
    return response


def form_again(
    request: Request, refused: HttpError, fields: dict[str, str], hidden: dict[str, str], meaning: str | None
) -> Response:
    """Return a refused form with what was typed in it. It reads nothing, since the store may be down."""
    return page(
        request,
        "form_again.html",
        refused.status,
        message=printable(str(refused)),
        style=Markup(_STYLE),
        back=return_path(request),
        signal=request.query_params.get("signal"),
        fields=fields,
        hidden=hidden,
        meaning=meaning,
    )
