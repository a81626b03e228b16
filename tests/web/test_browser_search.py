"""Finding and mending tasks, in Chromium."""

import pytest
from playwright.sync_api import expect

import dibs
from dibs.client import search
from dibs.web import filters, search_pages
from tests.web.conftest import click, make_dead_letters

pytestmark = pytest.mark.stores("sqlite")


def test_a_long_search_and_its_count_go_on_by_themselves(open_page, client, monkeypatch):
    for module in (search_pages, filters):
        monkeypatch.setattr(module, "EXAMINED", 2)
    wanted = [make_dead_letters(client, "job", error) for error in ["HTTP 503"] * 3 + ["HTTP 410"] * 6][:3]
    page = open_page("/tasks?status=dead_letter")
    page.get_by_label("Text in the error").fill("503")
    click(page, "Search")
    expect(page.locator(".tasks tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Replay all that match").click()
    expect(page.locator("h1")).to_have_text("Replay 3 tasks?")
    make_dead_letters(client, "job", "HTTP 503")
    click(page, "Replay 3 tasks")
    expect(page.get_by_role("status")).to_have_text("Replayed 3 tasks.")
    assert [task.id for task in client.list("queued")] == wanted[::-1]


@pytest.mark.long
def test_a_short_id_is_sought_through_every_id(open_page, client, monkeypatch):
    monkeypatch.setattr(search, "_SHORT_ID_CALLS", 1)
    last = max(task.id for task in client.enqueue_many(dibs.NewTask("job") for _ in range(60_000)))
    page = open_page("/tasks")
    page.get_by_label("short id").fill(f"…{last[-8:]}")
    click(page, "Search")
    expect(page.locator(".tasks tbody tr")).to_have_attribute("data-key", last)
    expect(page.locator("#found")).not_to_contain_text("Searching")


@pytest.mark.long
def test_a_task_is_found_by_tag_and_time_then_edited_and_run_now(open_page, client):
    task = client.enqueue("job", {"n": 1}, delay=999, tags=["customer:42"], headers={"request_id": "r-7"})
    client.enqueue("job", tags=["customer:43"])
    page = open_page("/tasks")
    page.get_by_label("Tag").fill("customer:42")
    page.get_by_text("Time of enqueue").click()
    page.get_by_label("Until").fill("2020-01-01T00:00")
    click(page, "Search")
    expect(page.locator("#found")).to_contain_text("No task matches")
    page.get_by_role("link", name="Last hour").click()
    page.locator(".tasks").get_by_role("link").click()
    expect(page.locator("#facts")).to_contain_text("r-7")

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Payload").fill("{n: 2}")
    page.get_by_label("Due at").fill("2040-01-31T09:00")
    page.get_by_label("Priority").fill("5")
    page.get_by_label("Queue").fill("slow")
    click(page, "Save")
    page.get_by_label("Payload").fill('{"n": 2}')
    click(page, "Try again")
    expect(page.get_by_role("status")).to_have_text("The task is changed.")
    edited = client.get(task)
    assert (edited.payload, edited.run_at.year, edited.priority, edited.queue) == ({"n": 2}, 2040, 5, "slow")
    click(page, "Run now")
    expect(page.get_by_role("status")).to_have_text("The task is due now.")
    assert client.claim().task.id == task.id


@pytest.mark.long
def test_a_blocked_key_is_freed_by_an_edit_and_a_waiting_tenant_gets_a_share(open_page, client):
    page = open_page("/backlog")
    dead = make_dead_letters(client, "job", "no", {"n": 1}, order="account:7")
    client.enqueue("other", fair="acme")
    page.get_by_role("row").filter(has_text="account:7").get_by_role("link", name="Edit").click()
    page.get_by_label("Payload").fill('{"n": 2}')
    click(page, "Save and replay")
    expect(page.locator("h1 .status")).to_have_text("queued")
    assert client.get(dead).payload == {"n": 2}
    page.get_by_role("link", name="Backlog").click()
    expect(page.locator("#blocked")).to_contain_text("No key is blocked")
    page.get_by_role("link", name="Set share").click()
    page.get_by_label("Weight").fill("3")
    click(page, "Set share")
    expect(page.locator("#shares")).to_contain_text("acme")
    assert client.shares() == [dibs.ShareInfo("acme", 3)]
