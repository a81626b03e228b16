import html
import re

import pytest

import dibs
from dibs.testing import Harness
from dibs.web import create_app, schedule_pages
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, HOSTILE, link, press, text_of, visit

pytestmark = pytest.mark.stores("memory")


def listed(page):
    return [html.unescape(name) for name in re.findall(r'<tr data-key="([^"]*)"', page.text)]


def create(http, **typed):
    return press(http, http.get(link(http.get("/schedules"), "New schedule")), "Create schedule", **typed)


def test_a_refused_form_keeps_what_was_typed_and_then_stores_all_of_it(http, client):
    typed = {"name": "report:42", "task": "send", "cron": "0 9 * * 1", "queue": "mail", "catch_up": "0"}
    refused = create(http, **typed, tz="Mars/Base", payload='{"customer": 42}', skip_if_running="on")
    assert refused.status_code == 422 and "Mars/Base" in text_of(refused) and client.schedules() == []
    page = press(http, refused, "Try again", tz="Europe/Berlin")
    (made,) = client.schedules()
    assert (made.name, made.task, made.cron, made.tz) == ("report:42", "send", "0 9 * * 1", "Europe/Berlin")
    assert (made.payload, made.queue, made.catch_up, made.skip_if_running) == (
        {"customer": 42},
        "mail",
        0,
        True,
    )
    assert "No worker is live" in text_of(page)


def test_a_new_schedule_never_replaces_another(http, client):
    client.put_schedule("nightly", "job", every=150, priority=9)
    assert "already a schedule" in text_of(create(http, name="nightly", task="job", every="60"))
    assert client.get_schedule("nightly").every == 150


def test_a_tick_that_an_existing_task_answered_is_still_shown():
    app = dibs.App()
    with Harness(app) as harness:
        app.client.enqueue("job", unique="one")
        app.client.put_schedule("often", "job", every=60, unique="one")
        http = visit(create_app(app.client), origin=HERE)
        assert "not yet" in text_of(http.get("/schedules"))
        harness.advance(60)
        assert app.client.get_schedule("often").last_task is None
        assert "not yet" not in text_of(http.get("/schedules"))


def test_with_an_app_the_task_and_its_payload_are_checked(app):
    @app.task(name="send", queue="mail")
    def send(customer: int) -> None: ...

    http, typed = visit(create_app(app), origin=HERE), {"name": "s", "every": "60"}
    assert "no handler named" in text_of(create(http, **typed, task="sned"))
    assert create(http, **typed, task="send", payload='{"customer": "x"}').status_code == 422
    create(http, **typed, task="send", payload='{"customer": 1}')
    assert app.client.get_schedule("s").queue == "mail"


def test_a_schedule_of_any_name_is_paused_triggered_resumed_and_deleted(http, client):
    name = f"../{HOSTILE}"
    client.put_schedule(name, "job", every=150, payload={"n": 1})
    page = press(http, http.get("/schedules"), "Pause")
    assert client.get_schedule(name).paused and "paused" in text_of(http.get("/"))
    triggered = press(http, page, "Trigger")
    (task,) = client.list()
    assert (triggered.url.path, task.payload) == (f"/tasks/{task.id}", {"n": 1})
    press(http, page, "Resume")
    assert not client.get_schedule(name).paused
    own = http.get("/schedules/one", params={"name": name})
    assert "Deleted the schedule" in text_of(press(http, own, "Delete")) and client.schedules() == []
    assert press(http, page, "Trigger").status_code == 404


def test_a_schedule_in_code_is_paused_but_not_deleted_and_a_missing_handler_is_named(app):
    @app.task
    def tidy() -> None: ...

    app.schedule(tidy, cron="0 0 1 1 *", name="yearly")
    app.client.put_schedule("typo", "tdiy", cron="0 0 1 1 *")
    http = visit(create_app(app.client), origin=HERE)
    with dibs.Worker(app):
        wait_until(lambda: len(app.client.schedules()) == 2)
        page = press(http, http.get("/schedules/one?name=yearly"), "Pause")
        assert "declared in code" in text_of(page) and "Delete" not in page.text
        assert app.client.get_schedule("yearly").paused
        assert "No live worker has a handler named tdiy" in text_of(http.get("/schedules/one?name=typo"))


def test_schedules_are_paged_and_found_by_the_start_of_their_names(http, client, monkeypatch):
    monkeypatch.setattr(schedule_pages, "PAGE", 2)
    for name in ("a", "b", "b:1", "b:2", "c", "d", "e"):
        client.put_schedule(name, "job", every=60)
    first = http.get("/schedules")
    assert (listed(first), listed(http.get(link(first, "Next")))) == (["a", "b"], ["b:1", "b:2"])
    found = http.get("/schedules?start=b")
    last = http.get(link(found, "Next"))
    assert (listed(found), listed(last)) == (["b", "b:1"], ["b:2"]) and 'rel="next"' not in last.text
    assert "No name starts with that" in http.get("/schedules?start=bb").text
    assert http.get("/").text.count("/schedules/one?") == 5


def test_a_read_only_server_offers_no_change_to_a_schedule(client):
    client.put_schedule("s", "job", every=60)
    http = visit(create_app(client, read_only=True), origin=HERE)
    for path in ("/schedules", "/schedules/one?name=s", "/schedules/new"):
        assert 'method="post"' not in http.get(path).text
    assert http.post("/schedules/delete?name=s").status_code == 403
