import re
from datetime import timedelta, timezone

import pytest

import dibs
from dibs.web import create_app, pages, search_pages
from tests.web.conftest import HERE, link, make_dead_letters, press, text_of, visit

pytestmark = pytest.mark.stores("memory")


def listed(page):
    return re.findall(r'<tr data-key="([^"]*)"', page.text)


def test_each_filter_narrows_the_list_its_count_and_its_change_alike(frozen, clock):
    def die(error="HTTP 503", tag="customer:42"):
        return make_dead_letters(frozen, "job", error, tags=[tag])

    spared = [die()]
    clock.advance(60)
    since = frozen.stats().at
    wanted = die()
    spared += [die(error="HTTP 410"), die(tag="customer:43")]
    clock.advance(60)
    spared.append(die())
    http = visit(create_app(frozen), origin=HERE)
    period = {"since": since.astimezone(timezone(timedelta(hours=2))), "until": frozen.stats().at}
    page = http.get("/tasks", params={"tag": "customer:42", "error": "http 503", **period})
    assert f'name="since" value="{since:%Y-%m-%dT%H:%M:%S}"' in page.text
    page = http.get(link(page, "Dead letter<"))
    assert listed(page) == [wanted]
    confirm = http.get(link(page, "Replay all that match"))
    assert re.search("Tag customer:42 Since .* UTC Until .* UTC Error has http 503", text_of(confirm))
    press(http, confirm, "Replay 1 task")
    assert {task.id for task in frozen.list("dead_letter")} == set(spared)
    assert "write a time in UTC" in http.get("/tasks?since=yesterday").text


def test_error_text_narrows_a_group(http, client):
    ann, _ = (make_dead_letters(client, "job", f"no mailbox {name}@example.com") for name in ("ann", "bo"))
    make_dead_letters(client, "job", "Ann is away")
    group = re.search(r"group=\w+", http.get("/dead-letters").text)[0]
    assert listed(http.get(f"/tasks?{group}&error=ANN")) == [ann]


def test_a_long_search_for_an_error_offers_the_dead_letters(http, client, monkeypatch):
    monkeypatch.setattr(search_pages, "EXAMINED", 2)
    dead = make_dead_letters(client, "job", "HTTP 503")
    client.enqueue_many(dibs.NewTask("other") for _ in range(5))
    assert listed(http.get(link(http.get("/tasks?error=503"), "search only the dead letters"))) == [dead]


def test_a_short_id_finds_its_task_unless_it_is_a_key(http, client):
    task = client.enqueue("job")
    short = task.id[-8:]
    assert http.get("/tasks", params={"q": f"…{short.upper()}"}, follow_redirects=True).url.path.endswith(
        task.id
    )
    keyed = client.enqueue("job", key=short)
    assert listed(http.get(f"/tasks?q={short}")) == [keyed.id]
    assert "None has that as its key" in http.get("/tasks?q=0123456789ab", follow_redirects=True).text


def test_a_task_shows_its_tags_and_headers(http, client):
    task = client.enqueue("job", tags=["<b>a&b"], headers={"<i>": "<u>"})
    client.enqueue("job", tags=["other"])
    page = http.get(f"/tasks/{task.id}")
    assert "Headers <i> <u>" in text_of(page)
    assert listed(http.get(link(page, "&lt;b&gt;a&amp;b"))) == [task.id]


def test_an_edit_changes_only_what_was_changed_in_its_form(http, client):
    task = client.enqueue("job", {"n": 1}, delay=999, priority=3)
    form = http.get(link(http.get(f"/tasks/{task.id}"), "Edit"))
    assert "nothing was changed" in text_of(press(http, form, "Save"))
    client.edit(task, payload={"n": 2})
    refused = press(http, form, "Save", queue="slow", run_at="2040-01-31T09:00", priority="high")
    assert refused.status_code == 422 and "priority: write a number" in text_of(refused)
    page = press(http, refused, "Try again", priority="")
    edited = client.get(task)
    assert (edited.payload, edited.queue, edited.priority) == ({"n": 2}, "slow", 3)
    assert edited.run_at.isoformat() == "2040-01-31T09:00:00+00:00"
    assert "Run now" not in press(http, page, "Run now").text and client.claim().task.id == task.id
    assert "running cannot be edited" in text_of(http.get(f"/tasks/{task.id}/edit"))


@pytest.mark.parametrize(
    ("button", "status", "steps"),
    [
        ("Save only", "dead_letter", 1),
        ("Save and replay", "queued", 1),
        ("Save, forget its steps and replay", "queued", 0),
    ],
)
def test_a_dead_letter_is_edited_and_replayed_at_once(http, client, button, status, steps):
    task = client.enqueue("job", {"n": 1})
    client.signal(task, "go", True)
    client.fail(task, client.claim().token, "no", retry=False)
    press(http, http.get(f"/tasks/{task.id}/edit"), button, payload='{"n": 2}')
    assert (client.get(task).payload, client.get(task).status, len(client.steps(task))) == (
        {"n": 2},
        status,
        steps,
    )


def test_a_replay_that_is_refused_says_that_the_edit_was_saved(http, client):
    dead = make_dead_letters(client, "job", "no", unique="u")
    client.enqueue("job", unique="u")
    refused = press(http, http.get(f"/tasks/{dead}/edit"), "Save and replay", payload='{"n": 2}')
    assert re.search("the edit is saved, but: .* unique", text_of(refused)) and client.get(dead).payload == {
        "n": 2
    }


def test_the_backlog_lists_blocked_keys_and_every_waiting_tenant(frozen, clock, monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 2)
    blocker = make_dead_letters(frozen, "job", "no", order="account:7")
    make_dead_letters(frozen, "job", "no", order=dibs.Order("account:8", on_dead="continue"))
    for tenant in "bca":
        frozen.enqueue("other", fair=tenant)
        clock.advance(1)
    http = visit(create_app(frozen), origin=HERE)
    page = http.get("/backlog")
    assert listed(page) == [blocker, "b", "c"] and "account:7" in page.text
    assert listed(http.get(link(page, "Next"))) == [blocker, "a"]
    assert "No key is blocked" in text_of(press(http, page, "Replay"))
