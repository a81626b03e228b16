"""Dead letters, their groups, and changes to many tasks at once."""

import re
import threading

import pytest

import dibs
from dibs.web import bulk, create_app, error_groups, filters, search_pages
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, link, make_dead_letters, press, text_of, visit

pytestmark = pytest.mark.stores("memory")


def kill_many(client, errors):
    client.enqueue_many(dibs.NewTask("job") for _ in errors)
    for claim, error in zip(client.claim_many(len(errors)), errors, strict=True):
        client.fail(claim.task, claim.token, error, retry=False)


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("HTTP 401", "HTTP 410", False),
        ("401 Client Error: for url /a", "404 Client Error: for url /a", False),
        ("Server error '502 Bad Gateway'", "Server error '503 Bad Gateway'", False),
        ("upstream returned 500", "upstream returned 503", False),
        ("status_code=429", "status_code=400", False),
        ("[Errno 2] failed", "[Errno 13] failed", False),
        ("exit status 1.", "exit status 137.", False),
        ("E11000 from the server", "E11600 from the server", False),
        ("S3UploadFailed", "S3DownloadFailed", False),
        ("request 8fK2mQ9xLp3Zt failed", "request a1Bc22dE7fGhi failed", True),
        ("no mailbox ann@example.com", "no mailbox bo.b+7@mail.example.org", True),
        ("502 for order 7", "502 for order 404", True),
        ("no customer cus_9s8d7fQ", "no customer cus_Zk2mmPa", True),
        ("timed out after 1.5 s", "timed out after 30 s", True),
        ("lost abcdefab-1234-4abc-8def-abcdefabcdef", "lost 12345678-aaaa-4bbb-8ccc-123456789012", True),
    ],
)
def test_codes_keep_errors_apart_and_ids_do_not(one, other, alike):
    assert (error_groups.pattern(one) == error_groups.pattern(other)) == alike


def test_a_group_is_replayed_whole_and_alone(http, client):
    kill_many(client, [f"HTTP {(401, 410, 503)[n % 3]} for user{n}@example.com" for n in range(600)])
    page = http.get("/dead-letters")
    assert re.findall(r"Replay (\d+)<", page.text) == ["200"] * 3
    assert "Replayed 200 tasks" in text_of(press(http, page, "Replay 200"))
    replayed = client.list("queued", limit=600)
    assert len(replayed) == 200 and len({task.error.message[:8] for task in client.list("dead_letter")}) == 2


def test_a_group_larger_than_what_was_counted_says_so_and_is_replayed_whole(http, client, monkeypatch):
    for module in (search_pages, filters):
        monkeypatch.setattr(module, "EXAMINED", 4)
    kill_many(client, ["declined", "declined", "other"] * 3)
    kill_many(client, ["declined"])
    first = http.get("/dead-letters")
    assert "Only the newest 4 of 10 are counted" in text_of(first)
    confirm = http.get(link(first, "Replay group"))
    assert "Counting: 3 so far" in text_of(confirm) and "Error: declined" in text_of(confirm)
    last = link(http.get(link(first, "Older")), "Older")
    assert "Replayed 7 tasks" in text_of(press(http, confirm, "Replay all that match"))
    # The last page is empty now, but there are still dead letters.
    assert "3 tasks, grouped" in text_of(http.get(last, follow_redirects=True))


def test_a_change_spares_tasks_that_are_newer_than_its_count(http, client):
    make_dead_letters(client, "job", "no")
    client.enqueue("job")
    dead, confirm = http.get("/dead-letters"), http.get("/confirm/cancel")
    late = [make_dead_letters(client, "job", "no", priority=1), client.enqueue("job")]
    assert "Cancelled 1 task" in text_of(press(http, confirm, "Cancel 1 task"))
    assert "Replayed 1 task" in text_of(press(http, dead, "Replay 1"))
    assert [task.status for task in client.get_many(late)] == ["dead_letter", "queued"]


def test_a_slow_change_pressed_twice_shows_its_progress_and_then_its_count(http, client, monkeypatch):
    client.enqueue_many(dibs.NewTask("job") for _ in range(501))
    store, go_on = client._session.store, threading.Event()
    change = store.change

    def stall_on_the_last_task(request):
        if len(request.ids) == 1:
            go_on.wait(60)
        return change(request)

    monkeypatch.setattr(store, "change", stall_on_the_last_task)
    monkeypatch.setattr(bulk, "_WAIT", 0)
    monkeypatch.setattr(bulk, "_REPORT_INTERVAL", 0)
    confirm = http.get("/confirm/cancel")
    first = press(http, confirm, "Cancel 501 tasks")
    wait_until(lambda: "500 tasks so far" in http.get(first.url).text)
    second = press(visit(create_app(client), origin=HERE), confirm, "Cancel 501 tasks")
    assert "Cancelled 500 tasks so far Working" in text_of(second)
    monkeypatch.setattr(bulk, "_STALLED_AFTER", -1)
    assert "its server may have stopped" in http.get(first.url).text
    go_on.set()
    wait_until(lambda: "Cancelled 501 tasks Finished" in text_of(http.get(second.url)))
    assert "Cancelled 501 tasks" in text_of(press(http, confirm, "Cancel 501 tasks"))


def test_a_replay_that_is_refused_gives_the_reason(http, client):
    dead = make_dead_letters(client, "job", "no", unique="u")
    client.enqueue("job", unique="u")
    reason = "another unfinished task holds its unique string"
    assert f"1 task unchanged: {reason}" in text_of(press(http, http.get("/dead-letters"), "Replay 1"))
    assert reason in text_of(press(http, http.get(f"/tasks/{dead}"), "Replay"))
