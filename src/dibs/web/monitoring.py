"""`/healthz` and `/metrics`."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dibs.client import admin
from dibs.web.service import service_of

_HEALTH_TIMEOUT = 3


async def _health(request: Request) -> Response:
    """This needs no token, so it reveals no details."""
    if await service_of(request).is_healthy(_HEALTH_TIMEOUT):
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "unavailable"}, 503)


async def _metrics(request: Request) -> Response:
    client = service_of(request).client
    text = await admin.call_in_thread(client, admin.prometheus_metrics, client, separate=True)
    return Response(text, media_type=admin.METRICS_CONTENT_TYPE)


ROUTES = [Route("/healthz", _health), Route("/metrics", _metrics)]
