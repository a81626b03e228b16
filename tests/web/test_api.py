import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

import dibs
from dibs.web import create_app
from tests.support.waiting import free_port
from tests.web.conftest import Api, visit

one_store = pytest.mark.stores("memory")


def test_a_task_goes_from_enqueue_to_its_result(api, client):
    task = api("/tasks", name="resize", payload={"größe": 2**70}, queue="images", priority=3)
    (claim,) = api("/claims", worker="node", lease=60, names=["resize"], max=5)["claims"]
    assert claim.keys() == {"task", "token", "fence", "expires_at"}
    assert (claim["task"]["id"], claim["task"]["payload"]) == (task["id"], {"größe": 2**70})
    path, token = f"/tasks/{task['id']}", claim["token"]
    assert api(f"{path}/renew", token=token, lease=600)["expires_at"] > claim["expires_at"]
    assert api(f"{path}/complete", token=token, result=[1])["status"] == "completed"
    assert client.result(task["id"]) == api.http.get(f"/api/v1{path}").json()["result"] == [1]
    assert api.http.get("/api/v1/stats").json()["queues"]["images"]["counts"]["completed"] == 1


def test_a_replaced_worker_changes_nothing(frozen, clock):
    api = Api(visit(create_app(frozen)))
    task = frozen.enqueue("report")
    path, stale = api.claim(worker="a", lease=5)
    clock.advance(6)
    _, fresh = api.claim(worker="b")
    for token in (stale, "", "0" * 32, "\0"):
        for verb, fields in {"renew": {}, "complete": {}, "fail": {"error": "x"}, "release": {}}.items():
            assert api(f"{path}/{verb}", 409, token=token, **fields)["type"] == "LeaseLost"
    api(f"{path}/complete", token=fresh, result="b")
    assert frozen.result(task) == "b"


def test_every_write_repeated_on_another_server_takes_effect_once(frozen, clock):
    first, second = (Api(visit(create_app(frozen))) for _ in range(2))

    def twice(path, **fields):
        answer = first(path, request_id=path, **fields)
        assert second(path, request_id=path, **fields) == answer
        return answer

    frozen.enqueue("job", priority=-1)
    path = f"/tasks/{twice('/tasks', name='job', backoff=0)['id']}"
    (claim,) = twice("/claims", worker="w")["claims"]
    assert (frozen.count(), frozen.count("running")) == (2, 1)
    renewed = twice(f"{path}/renew", token=claim["token"])
    clock.advance(5)
    assert twice(f"{path}/renew", token=claim["token"]) == renewed
    assert twice(f"{path}/release", token=claim["token"])["attempts"] == 0
    assert twice(f"{path}/fail", token=first.claim()[1], error="no")["attempts"] == 1
    twice(f"{path}/signal", name="go", value=1)
    twice(f"{path}/cancel")
    twice(f"{path}/replay", fresh=True)
    twice("/pause")
    frozen.resume()

    # Repeat each request after the tasks have changed again.
    twice("/pause")
    twice(f"{path}/signal", name="go", value=1)
    assert twice(f"{path}/cancel")["status"] == "queued"
    assert frozen.stats().pauses == frozen.inspect(claim["task"]["id"]).steps == []
    twice(f"{path}/complete", token=first.claim()[1])
    assert twice(f"{path}/replay", fresh=True)["status"] == "completed"


def test_options_reach_the_store(api, client):
    parent = api("/tasks", name="a", run_at="2100-01-01T01:00:00+01:00", key="k", max_attempts=9)
    assert (parent["run_at"], parent["key"], parent["max_attempts"]) == ("2100-01-01T00:00:00Z", "k", 9)
    assert api("/tasks", name="b", after=[parent["id"]])["status"] == "waiting"
    limit = {"key": "tenant:{id}", "concurrency": 1}
    api("/tasks", name="c", payload={"id": 7}, limit=limit, backoff={"base": 900, "jitter": 0})
    assert [limit.key for limit in client.limits()] == ["tenant:7"]
    path, token = api.claim()
    error = {"type": "RangeError", "message": "too far", "traceback": "at main"}
    assert api(f"{path}/fail", token=token, error=error)["error"] == error
    assert "in 15 min" in api.http.get(f"/api/v1{path}/inspection").json()["explanation"]["message"]


def test_refusals_have_their_own_statuses(api):
    task = api("/tasks", name="a", key="k")
    assert api("/tasks", 409, name="a", key="k", payload={"x": 1})["task_id"] == task["id"]
    assert api(f"/tasks/{task['id']}/replay", 409)["type"] == "InvalidState"
    assert api("/tasks", 413, name="a", payload={"x": "x" * 2**20})["type"] == "TooLarge"
    for unknown in ("0" * 32, "%00", "é" * 99):
        assert api(f"/tasks/{unknown}/complete", 404, token="t")["type"] == "TaskNotFound"
        assert api.http.get(f"/api/v1/tasks/{unknown}").status_code == 404
    assert api("/nothing", 404)["type"] == "NotFound"


def test_listing_filters_and_pages(api, client):
    ids = [task.id for task in client.enqueue_many(dibs.NewTask("ab"[n % 2]) for n in range(6))]
    first = api.http.get("/api/v1/tasks?name=a&status=queued&limit=2").json()
    last = api.http.get(f"/api/v1/tasks?name=a&cursor={first['cursor']}").json()
    assert [task["id"] for task in first["items"] + last["items"]] == ids[-2::-2]
    assert last["cursor"] is None
    assert api.http.get("/api/v1/tasks?name=null").json()["items"] == []
    assert api.http.get("/api/v1/tasks?name=a&name=b").status_code == 422
    assert api.http.get("/api/v1/tasks?status=done").json()["error"]["message"].startswith("status:")


def test_metrics_keep_names_as_text(http, client):
    name = 'a"} 1\ndibs_tasks{\\'
    client.enqueue(name)
    families = {family.name: family for family in text_string_to_metric_families(http.get("/metrics").text)}
    assert [(s.labels["name"], s.value) for s in families["dibs_ready_tasks"].samples] == [(name, 1)]
    assert http.get("/healthz").json() == {"status": "ok"}


@one_store
@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"{'name': 'a'}", 400, "JSON"),
        (b'{"name": "\xff"}', 400, "UTF-8"),
        (b'{"name": "a", "payload": {"x": NaN}}', 400, "JSON"),
        (b"[]", 422, "object"),
        (b"", 422, "`name`"),
        (b'{"name": " "}', 422, "name: must not be empty"),
        (b'{"name": "a\\u0000"}', 422, "NUL"),
        (b'{"name": "a", "priorty": 1}', 422, "`priorty`; the fields are"),
        (b'{"name": "a", "connection": 1}', 422, "`connection`"),
        (b'{"name": "a", "priority": "high"}', 422, "priority: Expected `int"),
        (b'{"name": "a", "run_at": "2030-01-01T00:00:00"}', 422, "timezone"),
        (b'{"name": "a", "delay": 1e300}', 422, "delay:"),
        (b'{"name": "a", "after": ["0"]}', 422, "after:"),
        (b'{"name": "a", "limit": {"key": "k"}}', 422, "concurrency"),
        pytest.param(b'{"name": "a", "payload": {"x": ' + b"[" * 100_000, 422, "nested", id="deep"),
        pytest.param(b'{"name": "a"}' + b" " * 5_000_000, 413, "limit", id="long"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(http, client, body, code, cause):
    response = http.post("/api/v1/tasks", content=iter([body]))
    assert (response.status_code, client.count()) == (code, 0)
    assert cause in response.json()["error"]["message"]


@one_store
def test_a_payload_at_the_limit_fits_however_it_is_escaped(http, client):
    body = json.dumps({"name": "a", "payload": {"x": "é" * 524_000}})
    assert http.post("/api/v1/tasks", content=body.encode("utf-8-sig")).status_code == 200
    assert client.list().items[0].payload == {"x": "é" * 524_000}


def test_an_app_checks_the_payload_and_applies_its_options(app):
    @app.task(queue="mail", max_attempts=7)
    def send(to: str) -> None: ...

    api = Api(visit(create_app(app)))
    task = api("/tasks", name="send", payload={"to": "ann"}, priority=2, request_id="r")
    assert (task["queue"], task["max_attempts"], task["priority"]) == ("mail", 7, 2)
    assert api("/tasks", name="send", payload={"to": "ann"}, request_id="r")["id"] == task["id"]
    assert "to" in api("/tasks", 422, name="send", payload={"to": 1})["message"]
    assert "it has send" in api("/tasks", 422, name="sned")["message"]
    assert app.client.count() == 1


def test_a_store_that_is_down_is_a_503_without_its_password():
    url = f"redis://ann:hunter2@127.0.0.1:{free_port()}/0"
    http = visit(create_app(dibs.AsyncClient(url, timeout=0.05)))
    for response in (*map(http.get, ["/healthz", "/", "/metrics"]), http.post("/api/v1/claims")):
        assert response.status_code == 503 and "hunter2" not in response.text


def test_the_three_scheduling_options_and_delete(api, client):
    keys = {"fair": "{t}", "order": {"key": "o:{t}"}, "debounce": {"key": "d", "quiet": 0}}
    first, second = (api("/tasks", name="job", payload={"t": 7, "n": n}, **keys) for n in (1, 2))
    assert (second["id"], second["fair"], second["order"], second["debounce"]) == (
        first["id"],
        "7",
        "o:7",
        "d",
    )
    behind = api("/tasks", name="job", order="o:7")["id"]
    path, token = api.claim()
    assert "not ended" in api(f"{path}/delete", 409)["message"]
    api(f"{path}/fail", token=token, error="no", retry=False)
    assert api.http.get(f"/api/v1/tasks/{behind}/inspection").json()["explanation"]["blocker"] == first["id"]
    assert [api(f"{path}/delete", request_id="r") for _ in range(2)] == [{"id": first["id"]}] * 2
    assert api.claim()[0] == f"/tasks/{behind}"
    assert (
        "combined with key" in api("/tasks", 422, name="job", key="k", debounce=keys["debounce"])["message"]
    )


def test_shares_and_limits_are_set_and_listed(api, client):
    assert api("/shares", key="a/b", weight=3) == {"key": "a/b", "weight": 3}
    api("/shares", key="c", weight=2)
    assert api.http.get("/api/v1/shares?limit=1&after=a/b").json() == [{"key": "c", "weight": 2}]
    assert api("/shares", key="c", weight=None)["weight"] == len(client.shares()) == 1
    assert "weight" in api("/shares", 422, key="c", weight=0)["message"]

    api("/tasks", name="job", limit={"key": "llm", "concurrency": 2})
    limit = api("/limits", key="llm", rate=500, per=60)
    assert (limit["concurrency"], limit["rate"], limit["override"]["concurrency"]) == (2, 500, None)
    assert api("/limits/clear", key="llm")["rate"] is None
    assert [limit["key"] for limit in api.http.get("/api/v1/limits").json()] == ["llm"]
    assert "template" in api("/limits", 422, key="{tenant}", concurrency=1)["message"]


@one_store
def test_a_run_is_listed_forked_and_cancelled(app):
    api = Api(visit(create_app(app)))
    app.task(name="plan")(lambda: dibs.context().step("spawn", lambda: app.client.enqueue("leaf").id))
    root = api("/tasks", name="plan", on_failure="alert")["id"]
    dibs.Worker(app).run(until_idle=True)
    (step,) = api.http.get(f"/api/v1/tasks/{root}/steps").json()["items"]
    assert api(f"/tasks/{root}/fork", from_step="spawn")["on_failure"] == "alert"
    api(f"/tasks/{root}/cancel", descendants=True)
    leaf, _ = api.http.get("/api/v1/tasks", params={"root_id": root}).json()["items"]
    assert (leaf["id"], leaf["status"]) == (step["value"], "cancelled")


def test_an_exact_resume_leaves_narrower_pauses(api, client):
    client.pause("mail")
    client.pause("mail", "send")
    assert api("/resume", queue="mail", exact=True) == [{"queue": "mail", "name": "send"}]
