import pytest

import dibs
from dibs.web import messages
from tests.web.conftest import make_dead_letters

pytestmark = pytest.mark.usually("sqlite")


def get(api, path, **query):
    response = api.http.get(f"/api/v1{path}", params=query)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_api_takes_every_filter():
    assert dibs.Filters.__annotations__.keys() <= set(messages.Filters.__struct_fields__)


def test_a_task_is_found_and_edited(api, client):
    dead = make_dead_letters(client, "send", "HTTP 503", {"to": "x"}, tags=["acme"], order="line")
    other = api("/tasks", name="send", fair="bolt", tags=["bolt"], headers={"trace": "1"})
    assert (other["tags"], other["headers"]) == (["bolt"], {"trace": "1"})
    for query in ({"tag": "acme"}, {"error": "503"}, {"until": other["created_at"]}, {"blocking": "true"}):
        assert [task["id"] for task in get(api, "/tasks", **query)["items"]] == [dead]
    assert [(one["key"], one["ready"]) for one in get(api, "/tenants")["items"]] == [("bolt", 1)]
    assert api(f"/tasks/{dead}/edit", payload={"to": "y"})["payload"] == {"to": "y"}
    assert api(f"/tasks/{dead}/edit", 409, delay=0)["type"] == "InvalidState"


def test_a_bulk_change_needs_a_count_and_acts_on_nothing_newer(api, client):
    make_dead_letters(client, "send", "no", tags=["acme"])
    client.enqueue("other", tags=["acme"])
    counted = get(api, "/tasks/count", tag="acme", action="replay")
    late = make_dead_letters(client, "send", "no", tags=["acme"])
    assert counted["count"] == 1 and "as_of" in api("/tasks/replay", 422, tag="acme")["message"]
    same = {"tag": "acme", "as_of": counted["as_of"]}
    for _ in range(2):
        assert api("/tasks/replay", **same, request_id="r") == {"changed": 1, "refused": {}}
    # The replayed task was final at that count, so only a new count covers it.
    assert api("/tasks/cancel", **same, reason="stop")["changed"] == 1
    assert api("/tasks/cancel", tag="acme", as_of=get(api, "/tasks/count")["as_of"])["changed"] == 1
    assert api("/tasks/purge", **same)["changed"] == 0
    assert api("/tasks/purge", status="cancelled", as_of=get(api, "/tasks/count")["as_of"])["changed"] == 2
    assert [(task.id, task.status) for task in client.list()] == [(late, "dead_letter")]
