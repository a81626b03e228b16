"""What monitoring asks for."""

from __future__ import annotations

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dibs import Client, DibsError
from dibs.client import admin
from dibs.web.service import service

_PATIENCE = 3


def _reachable(client: Client) -> bool:
    try:
        client.get_many(["0"])
    except DibsError:
        return False
    return True


async def _health(request: Request) -> Response:
    """Anyone may ask, so it tells nothing of the store, and callers share one look at it."""
    shared = service(request)
    if shared.probe is None or shared.probe.done():
        check = admin.call_in_thread(shared.client, _reachable, shared.client, separate=True)
        shared.probe = asyncio.ensure_future(check)
    done, _ = await asyncio.wait([shared.probe], timeout=_PATIENCE)
    if done and done.pop().result():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "unavailable"}, 503)


async def _metrics(request: Request) -> Response:
    client = service(request).client
    text = await admin.call_in_thread(client, admin.prometheus_metrics, client, separate=True)
    return Response(text, media_type=admin.METRICS_CONTENT_TYPE)


ROUTES = [Route("/healthz", _health), Route("/metrics", _metrics)]
