import pytest

from dibs.web import create_app
from dibs.worker.sampler import Sampler
from tests.web.conftest import Api, visit

pytestmark = pytest.mark.stores("memory")


def test_a_schedule_is_stored_paused_triggered_and_deleted(api):
    def get(path, **query):
        return api.http.get(f"/api/v1{path}", params=query)

    name = "reports/42?é"
    made = api("/schedules", name=name, task="send", cron="@daily", payload={"n": 1}, queue="mail")
    api("/schedules", name="z", task="poll", every=150)
    assert get("/schedules", limit=1).json() == [get("/schedules/get", name=name).json()] == [made]
    assert [one["every"] for one in get("/schedules", after=name).json()] == [150]
    assert api("/schedules", 409, name=name, task="x", every=1, replace=False)["type"] == "InvalidState"
    assert "key" in api("/schedules", 422, name=name, task="x", every=1, key="k")["message"]
    assert api("/schedules/pause", name=name)["paused"]
    task = api("/schedules/trigger", name=name, request_id="r")
    assert (task["name"], task["payload"], task["queue"]) == ("send", {"n": 1}, "mail")
    assert api("/schedules/trigger", name=name, request_id="r")["id"] == task["id"]
    assert not api("/schedules/resume", name=name)["paused"]
    assert api("/schedules/delete", name=name) == {"name": name}
    assert api("/schedules/delete", 404, name=name)["type"] == "ScheduleNotFound"
    assert get("/schedules/get", name=name).status_code == 404


def test_a_server_with_an_app_stores_only_schedules_that_it_can_run(app):
    @app.task(queue="mail")
    def send(n: int): ...

    api = Api(visit(create_app(app)))
    assert "no handler" in api("/schedules", 422, name="s", task="sned", every=1)["message"]
    assert "int" in api("/schedules", 422, name="s", task="send", every=1, payload={"n": "x"})["message"]
    assert api("/schedules", name="s", task="send", every=1, payload={"n": 1})["queue"] == "mail"


def test_the_history_is_served_by_period(api, client):
    Sampler(client._session).sample()
    api("/tasks", name="job", queue="mail")
    path, token = api.claim()
    api(f"{path}/complete", token=token)
    history = api.http.get("/api/v1/stats/history?period=week").json()
    for series in (history, history["queues"]["mail"]):
        assert (len(series["buckets"]), sum(one["completed"] for one in series["buckets"])) == (168, 1)
    assert api.http.get("/api/v1/stats/history?period=year").status_code == 422
