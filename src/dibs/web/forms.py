"""What the dashboard's forms do.

The names that a form acts on travel in its address, since browsers rewrite line ends in fields.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from dibs import DibsError, InvalidState, InvalidTask, TaskNotFound
from dibs.client import admin
from dibs.web import bodies, bulk, errors, filters, formats
from dibs.web.rendering import address, form_again, go_back, return_path
from dibs.web.service import Service, prefix, service_of

FormValues = dict[str, Any]  # the filters, the address's other parameters, and the form's fields

_REASON = "cancelled from the dashboard"
_MAX_IDS = 500


class Redirect(NamedTuple):
    """The page to show after a form, in place of the one that the form was on."""

    path: str
    query: dict[str, Any]


Outcome = int | Redirect  # An integer is the number of tasks that were changed.


class UnclearValue(InvalidTask):
    """A signal's value is missing or is not JSON. The form asks whether it was meant in another way."""

    def __init__(self, message: str, meaning: str) -> None:
        super().__init__(message)
        self.meaning = meaning


def _replay(service: Service, given: FormValues) -> Outcome:
    # An old page must not rerun a task that has completed since it was drawn.
    status = service.client.get(given["id"]).status
    if status != given["status"]:
        raise InvalidState(
            f"the task is now {formats.label(status)}, so it was not replayed; look at it again"
        )
    service.client.replay(given["id"], "fresh" in given)
    return 1


def _cancel(service: Service, given: FormValues) -> Outcome:
    service.client.cancel(given["id"], given.get("reason", _REASON))
    return 1


def _stop_run(service: Service, given: FormValues) -> Outcome:
    # The rest of a run is cancelled even if its first task is no longer kept.
    with contextlib.suppress(TaskNotFound):
        service.client.cancel(given["id"], "its run was stopped from the dashboard", descendants=True)
    return 1


def _delete(service: Service, given: FormValues) -> Outcome:
    service.client.delete(given["id"])
    return Redirect("/tasks", {"done": "delete"})


def json_object(given: FormValues, field: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(given.get(field, "").encode(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidTask(f"{field}: write a JSON object of the handler's arguments ({error})") from None


def _edited_payload(given: FormValues) -> dict[str, Any] | None:
    """Return None if the payload is as the form drew it.

    It is then left alone, which keeps its references to other tasks' results and anyone else's edit.
    """
    payload = json_object(given, "payload")
    return None if digest(payload) == given.get("drawn") else payload


def request_id(given: FormValues, *typed: Any) -> str | None:
    """Return what makes a form that is sent twice act once. After Back, with other values, it acts again."""
    return digest(given["request"], *typed) if "request" in given else None


def _fork(service: Service, given: FormValues) -> Outcome:
    payload = _edited_payload(given)
    fork = service.client.fork(given["id"], given.get("step"), payload, request_id=request_id(given, payload))
    return Redirect(f"/tasks/{fork.id}", {"done": "fork"})


def _edit(service: Service, given: FormValues) -> Outcome:
    changes: dict[str, Any] = {
        "payload": _edited_payload(given),
        "run_at": filters.moment(given, "run_at"),
        "priority": number(given, "priority"),
        "queue": given["queue"] or None,
    }
    if all(value is None for value in changes.values()):
        raise InvalidTask("nothing was changed; change a field, or go back")
    task = service.client.edit(given["id"], **changes, request_id=request_id(given, changes))
    if "then" not in given:
        return Redirect(f"/tasks/{task.id}", {"done": "edit"})
    try:
        _replay(service, {**given, "fresh": True} if given["then"] == "fresh" else given)
    except InvalidState as error:
        raise InvalidState(f"the edit is saved, but: {error}") from None
    return Redirect(f"/tasks/{task.id}", {"done": "edit_replay"})


def _run_now(service: Service, given: FormValues) -> Outcome:
    service.client.edit(given["id"], delay=0)
    return 1


def _value(given: FormValues) -> Any:
    text = given.get("value", "")
    if not text.strip():
        if given.get("meaning") == "null":
            return None
        raise UnclearValue("The value is empty, and a signal can be sent only once. Send null?", "null")
    if given.get("meaning") == "text":
        return text.replace("\r\n", "\n")
    try:
        return msgspec.json.decode(text.encode())
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnclearValue(
            f'value: write JSON, such as true, 12 or "text" in double quotes ({error})', "text"
        ) from None


def _signal(service: Service, given: FormValues) -> Outcome:
    service.client.signal(given["id"], given.get("signal", ""), _value(given))
    return 1


def _replay_ids(service: Service, given: FormValues) -> Outcome:
    ids = given.get("ids", "").split()
    if not 0 < len(ids) <= _MAX_IDS:
        raise InvalidTask(f"ids: give from 1 to {_MAX_IDS}")
    return admin.replay_dead_letters(service.client, ids)


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _bulk(action: str) -> Callable[[Service, FormValues], Outcome]:
    def act(service: Service, given: FormValues) -> Outcome:
        as_of = given.get("as_of") or admin.as_of_now(service.client)
        wanted = filters.selection(given, as_of)
        batches: Iterator[admin.BulkProgress]
        signal = (given.get("signal", ""), _value(given)) if action == "signal" else None
        if signal:
            batches = admin.signal_selected(service.client, wanted, *signal)
        elif action == "replay":
            batches = admin.replay_selected(service.client, wanted)
        else:
            batches = admin.cancel_selected(service.client, wanted, given.get("reason", _REASON))
        change_id = digest(action, as_of, filters.read(given), signal)
        change = bulk.start(service.client, change_id, action, batches)
        if change and change.succeeded:
            return change.progress.changed
        return Redirect("/changes", {"id": change_id, "back": given["back"]})

    return act


def _pause(service: Service, given: FormValues) -> Outcome:
    service.client.pause(given["queue"], given["name"])
    return 1


def _resume(service: Service, given: FormValues) -> Outcome:
    service.client.resume(given["queue"], given["name"], exact=True)
    return 1


def number(given: FormValues, field: str) -> Any:
    """Return the field as an int or a float, or None if it is empty. The client checks its range."""
    if not (text := given.get(field, "").strip()):
        return None
    try:
        return msgspec.json.decode(text.encode(), type=int | float)
    except (msgspec.DecodeError, UnicodeError):
        raise InvalidTask(f"{field}: write a number, such as 20 or 0.5") from None


def _set_limit(service: Service, given: FormValues) -> Outcome:
    bounds = {field: number(given, field) for field in ("concurrency", "rate", "per", "burst")}
    service.client.set_limit(given["key"] or "", **bounds)
    return 1


def _clear_limit(service: Service, given: FormValues) -> Outcome:
    service.client.clear_limit(given["key"] or "")
    return 1


def _set_share(service: Service, given: FormValues) -> Outcome:
    service.client.set_share(given["key"] or "", number(given, "weight"))
    return 1


def form_route(path: str, done: str, act: Callable[[Service, FormValues], Outcome], *fields: str) -> Route:
    """Return a form's route. `fields` are those that one types, which a refusal shows again as they were."""

    async def endpoint(request: Request) -> Response:
        service, query = service_of(request), request.query_params
        typed = bodies.form(await bodies.read(request, bodies.body_limit(service.client)))
        given = {**query, **filters.read(query), **typed, **request.path_params, "back": return_path(request)}
        try:
            outcome = await service.call(act, service, given)
        except DibsError as error:
            if not fields:
                raise
            shown = {field: typed.pop(field, "") for field in fields if field not in query}
            typed.pop("meaning", None)
            meaning = error.meaning if isinstance(error, UnclearValue) else None
            return form_again(request, errors.from_exception(error), shown, typed, meaning)
        service.long_poll.notify()
        if isinstance(outcome, Redirect):
            return RedirectResponse(prefix(request) + address(*outcome), 303)
        return go_back(request, f"done={done}&count={outcome}")

    return Route(path, endpoint, methods=["POST"])


ROUTES = [
    form_route("/tasks/{id}/replay", "replay", _replay),
    form_route("/tasks/{id}/cancel", "cancel", _cancel),
    form_route("/runs/{id}/stop", "stop", _stop_run),
    form_route("/tasks/{id}/delete", "delete", _delete),
    form_route("/tasks/{id}/fork", "fork", _fork, "payload"),
    form_route("/tasks/{id}/edit", "edit", _edit, "payload", "run_at", "priority", "queue"),
    form_route("/tasks/{id}/run-now", "run_now", _run_now),
    form_route("/tasks/{id}/signal", "signal", _signal, "signal", "value"),
    form_route("/dead-letters/replay", "replay", _replay_ids),
    form_route("/replay", "replay", _bulk("replay")),
    form_route("/cancel", "cancel", _bulk("cancel"), "reason"),
    form_route("/signal", "signal", _bulk("signal"), "signal", "value"),
    form_route("/pause", "pause", _pause),
    form_route("/resume", "resume", _resume),
    form_route("/limits/set", "set_limit", _set_limit, "key", "concurrency", "rate", "per", "burst"),
    form_route("/limits/clear", "clear_limit", _clear_limit),
    form_route("/shares/set", "set_share", _set_share, "key", "weight"),
]
