"""The page of a run, in Chromium."""

import threading

import pytest
from playwright.sync_api import expect

import dibs
from tests.support.waiting import wait_until
from tests.web.conftest import HOSTILE, click

pytestmark = pytest.mark.stores("sqlite")


def test_a_stream_is_live_withdraws_a_failed_try_and_goes_on_after_a_replay(open_page, app):
    go_on, tries = threading.Semaphore(0), []

    @app.task(max_attempts=1)
    def write() -> None:
        ctx = dibs.context()

        def draft() -> None:
            tries.append(None)
            ctx.emit(f"try {len(tries)}: ")
            ctx.emit(HOSTILE)
            assert go_on.acquire(timeout=60) and len(tries) > 1

        ctx.step("plan", lambda: ctx.emit({"id": 2**63 - 1}))
        ctx.step("draft", draft)

    ref = write.enqueue()
    with dibs.Worker(app):
        page = open_page(f"/runs/{ref.id}")
        plan, draft = (page.get_by_role("log").locator("pre").nth(index) for index in (0, 1))
        expect(plan).to_have_text('{"id":9223372036854775807}')
        expect(draft).to_contain_text(
            "try 1: \"'></title></textarea><img src=x onerror=alert(1)>{{7*7}}&amp;\\u202e"
        )
        expect(page.locator("#stream-state")).to_have_text("live")
        go_on.release()
        expect(page.locator("#stream-state")).to_have_text("ended")
        expect(page.locator("#chosen .status")).to_have_text("dead letter")
        app.client.replay(ref)
        expect(draft).to_contain_text("try 2: ")
        go_on.release()
        expect(page.locator("#chosen .status")).to_have_text("completed")
    expect(page.get_by_role("log").locator("h3")).to_have_text(["plan", "draft"])


@pytest.mark.long
def test_a_long_stream_keeps_its_end_and_says_so(open_page, app):
    @app.task
    def count() -> None:
        for number in range(20_003):
            dibs.context().emit(f"{number} ")

    with dibs.Worker(app):
        (ref := count.enqueue()).result(60)
    page = open_page(f"/runs/{ref.id}")
    expect(page.locator("#stream-state")).to_have_text("ended")
    expect(page.locator("#stream-cut")).to_be_visible()
    assert page.get_by_role("log").inner_text().split() == [str(number) for number in range(3, 20_003)]


@pytest.mark.long
def test_one_walks_a_wide_run_forks_from_a_step_and_stops_it(open_page, app):
    @app.task
    def child(topic: str) -> list[str]:
        ctx = dibs.context()
        written = [ctx.step(name, lambda: topic) for name in ("plan", "draft")]
        return written if topic == "dogs" else ctx.receive("never")

    @app.task
    def parent() -> None:
        for _ in range(60):
            child.enqueue("cats")

    root = parent.enqueue()
    with dibs.Worker(app):
        wait_until(lambda: app.client.count("waiting") == 60)
        page = open_page(f"/runs/{root.id}")
        expect(page.locator(".tree .waiting.span")).to_have_count(50)
        page.get_by_role("link", name="More that it spawned").click()
        expect(page.locator(".tree .waiting.span")).to_have_count(10)
        page.locator(".tree .waiting.span").last.click()
        expect(page.locator(".steps .lasted")).to_have_count(2)
        run = page.url

        page.locator(".steps summary").last.click()
        page.get_by_role("link", name="Fork from this step").click()
        page.get_by_label("Payload").fill('{"topic": "dogs"}')
        click(page, "Fork")
        expect(page.locator("h1 .status")).to_have_text("completed")
        assert app.client.result(page.locator("code.id").inner_text()) == ["cats", "dogs"]

        page.goto(run)
        click(page, "Stop the run")
        expect(page.locator("#tree header")).to_contain_text("60 cancelled")
