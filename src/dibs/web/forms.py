"""What the dashboard's forms do.

The names that a form acts on travel in its address, since browsers rewrite line ends in fields.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from dibs import Client, InvalidState, InvalidTask, TaskNotFound
from dibs.client import admin
from dibs.web import bodies, formats
from dibs.web.access import SESSION_SECONDS
from dibs.web.errors import unauthorized
from dibs.web.middleware import SIGN_IN, SIGN_OUT, cookie_name
from dibs.web.pages import DEAD_LETTER_PAGE, filters
from dibs.web.rendering import return_path
from dibs.web.service import prefix, service_of

FormValues = dict[str, Any]  # the filters, the address's other parameters, and the form's fields

_REASON = "cancelled from the dashboard"
_SIGN_IN_LIMIT = 16_384


def _replay(client: Client, given: FormValues) -> int:
    # An old page must not rerun a task that has completed since it was drawn.
    status = client.get(given["id"]).status
    if status != given["status"]:
        raise InvalidState(
            f"the task is now {formats.label(status)}, so it was not replayed; look at it again"
        )
    client.replay(given["id"], "fresh" in given)
    return 1


def _cancel(client: Client, given: FormValues) -> int:
    client.cancel(given["id"], given.get("reason", _REASON))
    return 1


def _value(given: FormValues) -> Any:
    try:
        return msgspec.json.decode(given.get("value", "null").encode())
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidTask(
            f'value: write JSON, such as true, 12 or "text" in double quotes ({error})'
        ) from None


def _signal(client: Client, given: FormValues) -> int:
    client.signal(given["id"], given.get("signal", ""), _value(given))
    return 1


def _signal_matching(client: Client, given: FormValues) -> int:
    # Only tasks that wait for the signal get it. Others would keep it, and so be approved in advance.
    name = given.get("signal", "")
    waiting = admin.awaiting_signal(client, name, queue=given["queue"], name=given["name"], key=given["key"])
    value, sent = _value(given), 0
    for task_id in waiting:
        with contextlib.suppress(InvalidState, TaskNotFound):
            client.signal(task_id, name, value)
            sent += 1
    return sent


def _replay_group(client: Client, given: FormValues) -> int:
    ids = given.get("ids", "").split()
    if not 0 < len(ids) <= DEAD_LETTER_PAGE:
        raise InvalidTask(f"ids: give from 1 to {DEAD_LETTER_PAGE}")
    return admin.replay_dead_letters(client, ids)


def _replay_matching(client: Client, given: FormValues) -> int:
    return client.replay_many(given["status"], given["queue"], given["name"], given["key"])


def _cancel_matching(client: Client, given: FormValues) -> int:
    reason = given.get("reason", _REASON)
    return client.cancel_many(given["status"], given["queue"], given["name"], given["key"], reason=reason)


def _pause(client: Client, given: FormValues) -> int:
    client.pause(given["queue"], given["name"])
    return 1


def _resume(client: Client, given: FormValues) -> int:
    client.resume(given["queue"], given["name"], exact=True)
    return 1


def _back(request: Request, notice: str = "") -> Response:
    back = return_path(request)
    joint = ("&" if "?" in back else "?") if notice else ""
    return RedirectResponse(f"{prefix(request)}{back}{joint}{notice}", 303)


def _form(path: str, done: str, act: Callable[[Client, FormValues], int]) -> Route:
    async def endpoint(request: Request) -> Response:
        service = service_of(request)
        data = await bodies.read(request, bodies.body_limit(service.client))
        given = {**request.query_params, **filters(request), **bodies.form(data), **request.path_params}
        count = await service.call(act, service.client, given)
        service.long_poll.notify()
        return _back(request, f"done={done}&count={count}")

    return Route(path, endpoint, methods=["POST"])


async def _sign_in(request: Request) -> Response:
    access = service_of(request).access
    offered = bodies.form(await bodies.read(request, _SIGN_IN_LIMIT)).get("token", "")
    if access.needs_token and not access.is_token(offered):
        raise unauthorized("That is not the token.")
    return _with_cookie(request, access.new_session(), SESSION_SECONDS)


async def _sign_out(request: Request) -> Response:
    return _with_cookie(request, "", 0)


def _with_cookie(request: Request, value: str, seconds: int) -> Response:
    response = _back(request)
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        cookie_name(request), value, seconds, path=prefix(request) or "/", secure=secure, httponly=True
    )
    return response


ROUTES = [
    _form("/tasks/{id}/replay", "replay", _replay),
    _form("/tasks/{id}/cancel", "cancel", _cancel),
    _form("/tasks/{id}/signal", "signal", _signal),
    _form("/dead-letters/replay", "replay", _replay_group),
    _form("/replay", "replay", _replay_matching),
    _form("/cancel", "cancel", _cancel_matching),
    _form("/signal", "signal", _signal_matching),
    _form("/pause", "pause", _pause),
    _form("/resume", "resume", _resume),
    Route(SIGN_IN, _sign_in, methods=["POST"]),
    Route(SIGN_OUT, _sign_out, methods=["POST"]),
]
