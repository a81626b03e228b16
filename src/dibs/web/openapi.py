"""The OpenAPI document, made from the operations themselves."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from dibs import Chunk
from dibs.web import events
from dibs.web.api import OPERATIONS, Operation
from dibs.web.messages import ChannelQuery, Problem, StreamQuery
from dibs.web.schedule_api import ScheduleName, ScheduleQuery
from dibs.web.service import API, prefix, service_of

_REFUSALS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    403: "The server is read-only, or refuses this Host or Origin.",
    404: "No task has this id, or no schedule has this name.",
    409: "The lease is lost, the key has another payload, the status forbids this, or messages have expired.",
    413: "The body, payload or result is too large.",
    422: "A field is refused; the message names it.",
    503: "The store is unavailable. A write may have taken effect: repeat it with its request_id.",
}


def _json(schema: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _describe(operation: Operation, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    statuses, parameters, body = {401, 403, 503}, [], {}
    if "{id}" in operation.path:
        statuses.add(404)
        parameters.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    if operation.request_type in (ScheduleName, ScheduleQuery):
        statuses.add(404)
    if operation.method == "POST":
        statuses |= {400, 409, 413, 422}
        required = bool(components[operation.request_type.__name__].get("required"))
        body = {"requestBody": {"required": required, **_json(schemas[operation.request_type])}}
    elif operation.request_type:
        statuses.add(422)
        statuses |= {409} if operation.request_type is ChannelQuery else set()
        fields = components[operation.request_type.__name__]
        for name, schema in fields["properties"].items():
            # A query has no null: a parameter is left out instead.
            (given,) = [choice for choice in schema.get("anyOf", [schema]) if choice != {"type": "null"}]
            parameters.append(
                {"name": name, "in": "query", "required": name in fields["required"], "schema": given}
            )
    refusals = {str(n): {"description": _REFUSALS[n], **_json(schemas[Problem])} for n in sorted(statuses)}
    return {
        "operationId": operation.function.__name__,
        "summary": operation.function.__doc__ or "",
        "parameters": parameters,
        **body,
        "responses": {"200": {"description": "Done.", **_json(schemas[operation.response_type])}, **refusals},
    }


def _describe_stream(schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    described = _describe(
        Operation("GET", events.PATH, events.stream, StreamQuery, Chunk, False), schemas, components
    )
    described["summary"] = "Follow what a task emits, as Server-Sent Events."
    described["parameters"].append(
        {
            "name": "Last-Event-ID",
            "in": "header",
            "description": "It outranks after.",
            "schema": {"type": "string"},
        }
    )
    described["responses"]["200"] = {
        "description": (
            "Events named chunk and reset, each with a Chunk as its data and the cursor as its id. The last "
            "is named end, and has the task's status. If the response stops without it, reconnect."
        ),
        "content": {events.MEDIA_TYPE: {}},
    }
    return described


@cache
def _document() -> dict[str, Any]:
    kinds = [
        Problem,
        Chunk,
        StreamQuery,
        *(kind for each in OPERATIONS for kind in (each.request_type, each.response_type) if kind),
    ]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for each in OPERATIONS:
        paths.setdefault(API + each.path, {})[each.method.lower()] = _describe(each, schemas, components)
    paths[API + events.PATH] = {"get": _describe_stream(schemas, components)}
    queries = {StreamQuery.__name__} | {
        each.request_type.__name__ for each in OPERATIONS if each.method == "GET" and each.request_type
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "dibs", "version": version("dibs")},
        "paths": paths,
        "components": {
            "schemas": {name: schema for name, schema in components.items() if name not in queries},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


async def _serve(request: Request) -> JSONResponse:
    security: list[dict[str, Any]] = [{"token": []}] if service_of(request).access.needs_token else []
    return JSONResponse({**_document(), "servers": [{"url": prefix(request) or "/"}], "security": security})


ROUTE = Route(f"{API}/openapi.json", _serve)
