"""The HTTP API: each operation is a function whose annotations say what it takes and gives."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import dibs
from dibs import (
    Claim,
    DibsError,
    Handler,
    Inspection,
    InvalidTask,
    LimitInfo,
    NewTask,
    Options,
    Page,
    Pause,
    ShareInfo,
    Stats,
    StepPage,
    Task,
    TaskError,
    TenantPage,
)
from dibs.client import admin
from dibs.errors import shown
from dibs.web import bodies, messages
from dibs.web.service import API, Service, service_of

F = TypeVar("F", bound=Callable[..., Any])


class Operation(NamedTuple):
    method: str
    path: str
    function: Callable[..., Any]
    request_type: Any  # the body of a POST, or the query of a GET
    response_type: Any
    # `Client` takes no request id for this write, so the server stores the response for a repeat to get.
    needs_receipt: bool


OPERATIONS: list[Operation] = []


def api_operation(method: str, path: str, needs_receipt: bool = False) -> Callable[[F], F]:
    def add(function: F) -> F:
        types = get_type_hints(function)
        OPERATIONS.append(
            Operation(method, path, function, types.get("given"), types["return"], needs_receipt)
        )
        return function

    return add


def options_of(given: messages.TaskFields) -> dict[str, Any]:
    """Return the task options that a request gives."""
    fields = asdict(given).items()
    options = {name: value for name, value in fields if value is not None and name in Options.__annotations__}
    if isinstance(given.backoff, messages.Backoff):
        options["backoff"] = dibs.Backoff(**asdict(given.backoff))
    if given.limit is not None:
        limits = given.limit if isinstance(given.limit, list) else [given.limit]
        options["limit"] = [dibs.Limit(**asdict(limit)) for limit in limits]
    if isinstance(given.order, messages.Order):
        options["order"] = dibs.Order(**asdict(given.order))
    if given.debounce is not None:
        options["debounce"] = dibs.Debounce(**asdict(given.debounce))
    return options


def handler_of(service: Service, field: str, name: str) -> Handler[Any, Any, Any] | None:
    """Return the app's handler of this name, or None if there is no app and so any name will do."""
    if service.app is None:
        return None
    if name not in service.app.handlers:
        known = ", ".join(sorted(service.app.handlers)) or "none"
        raise InvalidTask(f"{field}: the app has no handler named {shown(name)}; it has {known}")
    return service.app.handlers[name]


@api_operation("POST", "/tasks")
def enqueue(service: Service, given: messages.Enqueue) -> Task:
    """Store a task."""
    options, handler = options_of(given), handler_of(service, "name", given.name)
    task = (
        handler.new_task(given.payload, **options)
        if handler
        else NewTask(given.name, given.payload, **options)
    )
    return admin.PreparedTask(service.client, task, request_id=given.request_id).store()


@api_operation("GET", "/tasks")
def list_tasks(service: Service, given: messages.Search) -> Page:
    """List tasks, newest first."""
    return service.client.list(**asdict(given))


def _selection(given: messages.Filters, as_of: str | None = None) -> admin.Selection:
    filters = {name: getattr(given, name) for name in messages.Filters.__struct_fields__}
    return admin.Selection(**filters, as_of=as_of)


# These four come before /tasks/{id}, which would take their last words for ids.
@api_operation("GET", "/tasks/count")
def count_tasks(service: Service, given: messages.CountQuery) -> admin.SelectionCount:
    """Count tasks, or only those whose status an action applies to. Gives the as_of that the action needs."""
    return admin.count_selected(service.client, _selection(given), given.action)


@api_operation("POST", "/tasks/cancel", needs_receipt=True)
def cancel_many(service: Service, given: messages.CancelMany) -> admin.BulkProgress:
    """Cancel the unfinished tasks that were counted."""
    return list(admin.cancel_selected(service.client, _selection(given, given.as_of), given.reason))[-1]


@api_operation("POST", "/tasks/replay", needs_receipt=True)
def replay_many(service: Service, given: messages.ReplayMany) -> admin.BulkProgress:
    """Replay the final tasks that were counted. The status defaults to dead_letter."""
    return list(admin.replay_selected(service.client, _selection(given, given.as_of), given.fresh))[-1]


@api_operation("POST", "/tasks/purge", needs_receipt=True)
def purge(service: Service, given: messages.ChangeMany) -> admin.BulkProgress:
    """Delete the final tasks that were counted, except any that a dependent may still need."""
    return list(admin.purge_selected(service.client, _selection(given, given.as_of)))[-1]


@api_operation("GET", "/tasks/{id}")
def get_task(service: Service, id: str) -> Task:
    """Read a task."""
    return service.client.get(id)


@api_operation("GET", "/tasks/{id}/inspection")
def inspect_task(service: Service, id: str) -> Inspection:
    """Read a task with its attempts, logs, steps and relatives, and why it is not running."""
    return service.client.inspect(id)


@api_operation("GET", "/tasks/{id}/steps")
def list_steps(service: Service, id: str, given: messages.StepSearch) -> StepPage:
    """List a task's steps in the order that they ended. For the next page, pass the cursor as after."""
    return service.client.steps(id, given.after, given.limit)


@api_operation("POST", "/claims")
async def claim(request: Request, given: messages.Demand) -> messages.Claims:
    """Take the best tasks that are due, waiting for one if asked to."""
    service = service_of(request)

    async def try_claim() -> list[Claim]:
        return await service.call(
            lambda: service.client.claim_many(
                given.max, given.worker, given.lease, given.names, given.queues, request_id=given.request_id
            )
        )

    filters = repr((given.names, given.queues))
    claims = await service.long_poll.wait(
        filters, min(given.wait, messages.MAX_WAIT), try_claim, request.is_disconnected
    )
    # With a request id the caller can come back for them. Without one, nobody will ever have the tokens.
    if claims and given.request_id is None and await request.is_disconnected():
        for unsent in claims:
            with contextlib.suppress(DibsError):
                await service.call(service.client.release, unsent.task, unsent.token)
    return messages.Claims(claims)


@api_operation("POST", "/tasks/{id}/renew", needs_receipt=True)
def renew(service: Service, id: str, given: messages.Renew) -> messages.Lease:
    """Extend a claim's lease. On 409, stop working on the task."""
    return messages.Lease(id, service.client.renew(id, given.token, given.lease))


@api_operation("POST", "/tasks/{id}/complete")
def complete(service: Service, id: str, given: messages.Complete) -> Task | None:
    """Record a claimed task's result. Gives null if the task is no longer kept."""
    service.client.complete(id, given.token, given.result)
    return service.client.get_many([id])[0]


@api_operation("POST", "/tasks/{id}/fail")
def fail(service: Service, id: str, given: messages.Fail) -> Task | None:
    """End an attempt with an error. Gives null if the task is no longer kept."""
    error = given.error if isinstance(given.error, str) else TaskError(**asdict(given.error))
    service.client.fail(id, given.token, error, given.retry)
    return service.client.get_many([id])[0]


@api_operation("POST", "/tasks/{id}/release")
def release(service: Service, id: str, given: messages.Release) -> Task | None:
    """Give a claimed task back, with no attempt used."""
    service.client.release(id, given.token, given.delay)
    return service.client.get_many([id])[0]


@api_operation("POST", "/tasks/{id}/cancel")
def cancel(service: Service, id: str, given: messages.Cancel) -> Task:
    """Cancel an unfinished task. With descendants, also all that it has spawned, even if it has ended."""
    return service.client.cancel(id, **asdict(given))


@api_operation("POST", "/tasks/{id}/edit")
def edit(service: Service, id: str, given: messages.Edit) -> Task:
    """Change a task that is neither running nor completed. This does not replay it."""
    return service.client.edit(id, **asdict(given))


@api_operation("POST", "/tasks/{id}/fork")
def fork(service: Service, id: str, given: messages.Fork) -> Task:
    """Make a new task that has this one's steps from before from_step. Gives the new task."""
    return service.client.fork(id, **asdict(given))


@api_operation("POST", "/tasks/{id}/replay")
def replay(service: Service, id: str, given: messages.Replay) -> Task:
    """Run a final task again, and all that it had stopped."""
    return service.client.replay(id, given.fresh, request_id=given.request_id)


@api_operation("POST", "/tasks/{id}/delete")
def delete(service: Service, id: str, given: messages.Delete) -> messages.Deleted:
    """Delete a final task. If it blocks its order key, the next task starts."""
    service.client.delete(id, request_id=given.request_id)
    return messages.Deleted(id)


@api_operation("POST", "/tasks/{id}/signal", needs_receipt=True)
def signal(service: Service, id: str, given: messages.Signal) -> Task | None:
    """Send the value that the task's handler waits for."""
    service.client.signal(id, given.name, given.value)
    return service.client.get_many([id])[0]


@api_operation("POST", "/messages")
def publish(service: Service, given: messages.Publish) -> messages.Published:
    """Add a message to a channel, and wake the tasks that wait for one."""
    service.client.publish(**asdict(given))
    return messages.Published(given.channel)


@api_operation("GET", "/messages")
async def read(request: Request, given: messages.ChannelQuery) -> messages.Messages:
    """Read a channel's messages, oldest first, waiting for one if asked to."""
    service = service_of(request)
    client = admin.async_client(service.client)
    found = await client.read(given.channel, given.after, given.limit)
    if found or not given.wait:
        return messages.Messages(found)
    wait = min(given.wait, messages.MAX_WAIT)
    reading = asyncio.ensure_future(client.read(given.channel, given.after, given.limit, wait))
    try:
        while not (service.long_poll.is_closed or await request.is_disconnected()):
            if (await asyncio.wait([reading], timeout=0.5))[0]:
                return messages.Messages(reading.result())
    finally:
        reading.cancel()
    return messages.Messages([])


@api_operation("POST", "/pause", needs_receipt=True)
def pause(service: Service, given: messages.Lane) -> list[Pause]:
    """Start no more of these tasks. Gives the pauses in force."""
    service.client.pause(given.queue, given.name)
    return service.client.stats().pauses


@api_operation("POST", "/resume", needs_receipt=True)
def resume(service: Service, given: messages.Resume) -> list[Pause]:
    """Lift the pauses on these tasks. Gives those still in force."""
    service.client.resume(given.queue, given.name, exact=given.exact)
    return service.client.stats().pauses


@api_operation("GET", "/tenants")
def list_tenants(service: Service, given: messages.TenantQuery) -> TenantPage:
    """List the fair keys that have ready tasks, starting with the one that has waited longest."""
    return service.client.tenants(given.cursor)


@api_operation("GET", "/shares")
def list_shares(service: Service, given: messages.KeyPage) -> list[ShareInfo]:
    """List the weights that are set, by key. For the next page, pass the last key as after."""
    return service.client.shares(given.limit, given.after)


@api_operation("POST", "/shares")
def set_share(service: Service, given: messages.SetShare) -> ShareInfo:
    """Give a fair key a weight, which is its number of starts in each round."""
    service.client.set_share(given.key, given.weight, request_id=given.request_id)
    return ShareInfo(given.key, given.weight or 1.0)


@api_operation("GET", "/limits")
def list_limits(service: Service, given: messages.KeyPage) -> list[LimitInfo]:
    """List the limits in use, by key. For the next page, pass the last key as after."""
    return service.client.limits(given.limit, given.after)


@api_operation("POST", "/limits")
def set_limit(service: Service, given: messages.SetLimit) -> LimitInfo | None:
    """Set bounds that outrank those that the code declares. Gives the limit as it now is."""
    service.client.set_limit(**asdict(given))
    return admin.limit_info(service.client, given.key)


@api_operation("POST", "/limits/clear")
def clear_limit(service: Service, given: messages.ClearLimit) -> LimitInfo | None:
    """Restore the bounds that the code declares. Gives the limit, or null if it is not in use."""
    service.client.clear_limit(given.key, request_id=given.request_id)
    return admin.limit_info(service.client, given.key)


@api_operation("GET", "/stats")
def stats(service: Service) -> Stats:
    """Read the counts and durations, in all and for each queue and name."""
    return service.client.stats()


def _answer(operation: Operation, service: Service, arguments: dict[str, Any]) -> bytes:
    def run() -> bytes:
        return msgspec.json.encode(operation.function(service, **arguments))

    if operation.needs_receipt and arguments["given"].request_id is not None:
        request = msgspec.json.encode([operation.path, arguments], order="sorted")
        return admin.deduplicate(service.client, request.decode(), run)
    return run()


def _route(path: str) -> Route:
    """Return one route for all of a path's methods, so that a 405 lists them all."""
    by_method = {operation.method: operation for operation in OPERATIONS if operation.path == path}

    async def endpoint(request: Request) -> Response:
        service, writes = service_of(request), request.method == "POST"
        operation = by_method["POST" if writes else "GET"]
        arguments = {"id": request.path_params["id"]} if "{id}" in path else {}
        if writes:
            data = await bodies.read(request, bodies.body_limit(service.client))
            arguments["given"] = bodies.parse(data, operation.request_type)
        elif operation.request_type:
            arguments["given"] = bodies.query(request, operation.request_type)
        if inspect.iscoroutinefunction(operation.function):
            answer = msgspec.json.encode(await operation.function(request, **arguments))
        else:
            answer = await service.call(_answer, operation, service, arguments)
            if writes:
                service.long_poll.notify()
        return Response(answer, media_type="application/json")

    return Route(API + path, endpoint, methods=list(by_method))


def routes() -> list[Route]:
    """Return the routes of every operation. Call it after importing the other modules that add some."""
    return [_route(path) for path in dict.fromkeys(operation.path for operation in OPERATIONS)]
