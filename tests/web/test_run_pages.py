import html
import re
from datetime import timedelta

import pytest

import dibs
from dibs.client import admin
from dibs.web import create_app, layout, run_pages
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, link, press, text_of, visit

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def site(app):
    with visit(create_app(app), origin=HERE) as http:
        yield http


@pytest.fixture
def grow(app):
    """Runs a task that spawns `widths[0]` tasks, which each spawn `widths[1]`. The last stay queued."""

    @app.task
    def branch(widths: list[int]) -> None:
        for _ in range(widths[0]):
            branch.using(delay=0 if widths[1:] else 999).enqueue(widths[1:])

    def grow(*widths):
        root = branch.enqueue(list(widths))
        with dibs.Worker(app):
            wait_until(lambda: not (stats := app.client.stats()).ready and not stats.counts["running"])
        return root.id

    return grow


def drawn(page):
    return re.findall(r'<li data-key="(\w+)"', page.text)


def test_every_task_of_a_wide_and_deep_run_can_be_reached_through_bounded_pages(site, app, grow, monkeypatch):
    for name, value in {"_PAGE": 3, "_PREVIEW": 1, "_ROWS": 6, "_DEPTH": 3}.items():
        monkeypatch.setattr(run_pages, name, value)
    root = grow(4, 2, 1, 1, 1)
    seen, pending = set(), [f"/runs/{root}"]
    while pending:
        page = site.get(pending.pop())
        assert 1 < len(drawn(page)) <= 6
        seen.update(drawn(page))
        pending += map(html.unescape, re.findall('(?:class="more"|rel="next") href="([^"]*)"', page.text))
    assert seen == {task.id for task in app.client.list()} and len(seen) == 37


def test_a_parent_with_many_children_hides_none_of_the_next_ones(app, grow):
    wide, narrow = grow(501), grow(2)
    everything = admin.spawned_ids(app.client, [wide, narrow], limit=999)
    assert [len(ids) for ids in everything.values()] == [501, 2]
    some = admin.spawned_ids(app.client, [wide, narrow], limit=3, after=everything[wide][0])
    assert some == {wide: everything[wide][1:4], narrow: everything[narrow]}


def test_a_run_is_shown_and_stopped_from_any_of_its_tasks_even_without_its_first(site, app, grow):
    root, other = grow(2, 2), grow(1)
    leaf = app.client.list("queued", root_id=root).items[0]
    assert site.get(f"/runs/{leaf.id}").headers["location"].startswith(f"/runs/{root}?task={leaf.id}")
    assert site.get(f"/runs/{other}?task={leaf.id}").status_code == 422
    app.client.delete(root)
    page = site.get(link(site.get(f"/tasks/{leaf.id}"), "Whole run"))
    assert "6 tasks 4 queued 2 completed" in text_of(page) and "is no longer kept" in text_of(page)
    assert "Cancel 4 tasks?" in site.get(link(site.get(link(page, "4 queued")), "Cancel all")).text
    stopped = press(site, page, "Stop the run")
    assert "4 cancelled" in text_of(stopped) and "Stop the run" not in text_of(stopped)
    assert app.client.count("queued") == 1
    assert site.get(f"/runs/{'0' * 32}").status_code == 404


def test_steps_are_placed_by_when_they_ran(frozen):
    start = frozen.stats().at

    def step(name, began, ended):
        began, ended = (None if at is None else start + timedelta(seconds=at) for at in (began, ended))
        return dibs.StepInfo(name, "step", ended, None, began, cursor=name)

    placed = layout.step_timeline([step("b", 1, 2), step("a", 0, 4), step("wait", None, 8), step("c", 8, 10)])
    assert placed.seconds == 10
    assert placed.bars == {
        "b": (1, 10, 10, 20),
        "a": (4, 0, 0, 40),
        "wait": (None, 40, 80, 81),
        "c": (2, 80, 80, 100),
    }
