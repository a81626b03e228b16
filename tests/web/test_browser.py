"""The dashboard in Chromium."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import dibs
from tests.support.waiting import wait_until
from tests.web.conftest import HOSTILE, click, make_dead_letters

pytestmark = pytest.mark.stores("sqlite")


def test_one_signs_in_finds_why_a_task_is_stuck_and_repairs_it(open_page, client):
    dead = make_dead_letters(client, "fetch", dibs.TaskError("Timeout", "no answer", "Traceback: line 7"))
    stuck = client.enqueue("report", after=dead)
    page = open_page(f"/tasks/{stuck.id}", token="secret")
    for token in ("wrong", "secret"):
        page.get_by_label("Token").fill(token)
        click(page, "Sign in")
    expect(page.locator("#why")).to_contain_text(f"stopped by fetch {dead}")
    page.locator(".graph a.dead_letter").click()
    expect(page.locator("#error")).to_contain_text("Traceback: line 7")
    expect(page.locator(".timeline li")).to_contain_text(["failed"])
    click(page, "Replay")
    expect(page.get_by_role("status")).to_have_text("Replayed 1 task.")
    assert (client.get(dead).status, client.get(stuck).status) == ("queued", "waiting")

    # The page follows by itself, and spares what is being typed.
    page.get_by_label("Reason for cancelling").fill("not needed")
    client.claim(worker="w2")
    expect(page.locator("#why")).to_contain_text("running on w2")
    click(page, "Cancel task")
    expect(page.locator("#why")).to_contain_text("cancelled: not needed")
    click(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()


def test_hostile_text_stays_text_and_fits_a_phone(open_page, client, app):
    @app.task(name=HOSTILE, queue=HOSTILE, limit=dibs.Limit("hostile", concurrency=1))
    def waits() -> str:
        dibs.context().step(HOSTILE, lambda: HOSTILE)
        return dibs.context().receive(HOSTILE)

    app.schedule(waits, cron="0 0 1 1 *", name=HOSTILE)
    dead = make_dead_letters(
        client, HOSTILE, dibs.TaskError(HOSTILE, HOSTILE, HOSTILE), {HOSTILE: HOSTILE}, key=HOSTILE
    )
    client.log(dead, HOSTILE, **{HOSTILE: HOSTILE})
    client.enqueue(HOSTILE, after=dead)
    client.enqueue("later", delay=999, limit=dibs.Limit(HOSTILE.replace("{", "").replace("}", ""), rate=1))
    ref = waits.enqueue()
    with dibs.Worker(app, name=HOSTILE):
        wait_until(lambda: ref.get().status == "waiting" and client.schedules())
        page = open_page("/")
        page.get_by_role("row").filter(has_text="onerror").first.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("Paused")
        assert [pause.queue for pause in client.stats().pauses] == [HOSTILE]

        page.set_viewport_size({"width": 360, "height": 700})
        lists = ["/", "/tasks", "/dead-letters", "/workers", "/limits", "/schedules", "/history"]
        echoes = [f"/tasks?q={quote(HOSTILE)}", f"/confirm/cancel?name={quote(HOSTILE)}"]
        for path in [
            *lists,
            *echoes,
            f"/schedules/one?name={quote(HOSTILE)}",
            f"/tasks/{dead}",
            f"/tasks/{dead}/edit",
            f"/runs/{ref.id}",
            f"/tasks/{ref.id}",
        ]:
            assert page.goto(page.home + path).ok
            text = page.locator("main").inner_text()
            assert "<img src=x onerror=alert(1)>{{7*7}}&amp;\\u202e" in text and "\u202e" not in text
            assert page.locator("img").count() == 0
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, path

        page.locator("#value").fill('"yes"')
        click(page, "Send signal")
        expect(page.get_by_role("status")).to_have_text("Sent the signal to 1 task.")
        click(page, "Resume")
        assert ref.result(30) == "yes"


def test_pages_are_live_follow_the_theme_and_say_when_they_are_stale(open_page, client):
    page = open_page("/")
    expect(page.locator("#queues")).to_contain_text("No tasks yet")
    client.enqueue_many(dibs.NewTask("job") for _ in range(1_200))
    expect(page.locator(".tile b").first).to_have_text("1,200")
    for scheme, colour in {"dark": "rgb(13, 16, 23)", "light": "rgb(246, 247, 249)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    page.goto(page.home + "/dead-letters")
    expect(page.locator("#groups")).to_contain_text("No dead letters")
    make_dead_letters(client, "mail", "bounced")
    expect(page.get_by_role("button", name="Replay 1")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_a_page_stays_live_under_the_pointer_and_true_to_its_filter(open_page, client):
    names = [f"acme.billing.tasks.reconciliation.send_{thing}" for thing in ("invoice", "receipt")]
    task, _ = (client.enqueue(name, queue="mail") for name in names)
    page = open_page(f"/tasks/{task.id}")
    page.locator("code.id").click()
    client.cancel(task)
    expect(page.locator("h1 .status")).to_have_text("cancelled")
    assert page.evaluate("() => getSelection().toString()") == task.id

    page.set_viewport_size({"width": 390, "height": 1400})
    page.goto(page.home + "/tasks")
    page.get_by_label("Any name").select_option(names[1])
    expect(page.locator(".tasks tbody tr")).to_have_count(1)
    page.go_back()
    expect(page.locator(".tasks tbody tr")).to_have_count(2)
    expect(page.get_by_label("Any name")).to_have_value("")

    # Each line of each name lies inside its cell, so no part of it is cut off.
    fits = """names => names.map(name => [...name.getClientRects()].every(
        line => line.right <= name.closest("td, th").getBoundingClientRect().right))"""
    assert page.locator(".tasks td:first-child .name").evaluate_all(fits) == [True] * 2
    page.goto(page.home + "/")
    assert page.locator(".queues .lane .name").evaluate_all(fits) == [True] * 2

    page.get_by_role("button", name="Pause").first.hover()
    client.enqueue(names[1], queue="mail")
    expect(page.locator(".lead [data-label=Ready]")).to_have_text("2")
    # A new queue would put its own Pause under the pointer, so the table waits, and says so.
    client.enqueue("job", queue="alerts")
    expect(page.locator("#held")).to_be_visible()
    click(page, "Pause")
    expect(page.get_by_role("status")).to_contain_text("Paused")
    assert client.stats().pauses == [dibs.Pause("mail", None)]


@pytest.mark.long
def test_a_schedule_is_created_paused_triggered_and_deleted(open_page, client):
    page = open_page("/schedules")
    page.get_by_role("link", name="New schedule").click()
    page.get_by_label("Name", exact=True).fill("report:42")
    page.get_by_label("Name of its task").fill("send_report")
    page.get_by_label("Cron expression", exact=True).fill("0 9 * * someday")
    page.get_by_label("Payload").fill('{"customer": 42}')
    page.get_by_label("Skip a tick").check()
    click(page, "Create schedule")
    page.get_by_label("Cron expression", exact=True).fill("0 9 * * 1")
    click(page, "Try again")
    expect(page.get_by_role("status")).to_have_text("The schedule is stored.")
    assert client.get_schedule("report:42").skip_if_running
    click(page, "Pause")
    expect(page.locator("h1 .status")).to_have_text("paused")
    click(page, "Trigger")
    expect(page.locator("#values")).to_contain_text('"customer": 42')
    page.go_back()
    click(page, "Delete")
    expect(page.locator("#schedules")).to_contain_text("No schedules")
