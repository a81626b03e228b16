"""`/healthz` and `/metrics`."""

from __future__ import annotations

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dibs import Client, DibsError
from dibs.client import admin
from dibs.web.service import service_of

_HEALTH_TIMEOUT = 3


def _reachable(client: Client) -> bool:
    try:
        client.get_many(["0"])
    except DibsError:
        return False
    return True


async def _health(request: Request) -> Response:
    """This needs no token, so it reveals no details, and concurrent requests share one store call."""
    service = service_of(request)
    if service.health_check is None or service.health_check.done():
        check = admin.call_in_thread(service.client, _reachable, service.client, separate=True)
        service.health_check = asyncio.ensure_future(check)
    done, _ = await asyncio.wait([service.health_check], timeout=_HEALTH_TIMEOUT)
    if done and done.pop().result():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "unavailable"}, 503)


async def _metrics(request: Request) -> Response:
    client = service_of(request).client
    text = await admin.call_in_thread(client, admin.prometheus_metrics, client, separate=True)
    return Response(text, media_type=admin.METRICS_CONTENT_TYPE)


ROUTES = [Route("/healthz", _health), Route("/metrics", _metrics)]
