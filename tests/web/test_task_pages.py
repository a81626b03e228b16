import html
import re

import pytest

import dibs
from dibs.web import create_app, task_pages
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, link, make_dead_letters, press, text_of, visit

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def site(app):
    with visit(create_app(app), origin=HERE) as http:
        yield http


def test_an_unclear_signal_is_not_sent_and_what_was_typed_is_kept(http, client):
    task = client.enqueue("job")
    page = http.get(f"/tasks/{task.id}")
    empty = press(http, page, "Send signal", signal="a", value=" ")
    text = press(http, page, "Send signal", signal="b", value='looks <good>\r\n"to me"')
    assert "Send null?" in text_of(empty) and "write JSON" in text_of(text)
    assert len(client.steps(task)) == 0
    press(http, empty, "Send null")
    press(http, text, "Send as text")
    assert [(step.name, step.value) for step in client.steps(task)] == [
        ("a", None),
        ("b", 'looks <good>\n"to me"'),
    ]
    refused = press(http, page, "Send signal", signal="a", value="12345")
    assert refused.status_code == 409 and "12345</textarea>" in refused.text


def test_each_signal_of_a_select_has_its_own_button(site, app):
    @app.task
    def ask() -> str:
        return dibs.context().select("decision", signals=["approve", "reject"]).source

    ref = ask.enqueue()
    with dibs.Worker(app):
        wait_until(lambda: ref.get().status == "waiting")
        page = site.get(f"/tasks/{ref.id}")
        assert "Send approve Send reject" in text_of(page)
        site.post(html.unescape(re.findall('formaction="([^"]*)"', page.text)[1]), data={"value": "true"})
        assert ref.result(30) == "reject"


def test_a_long_payload_and_every_steps_value_can_be_read_whole(http, client, monkeypatch):
    monkeypatch.setattr(task_pages, "_STEPS", 2)
    task = client.enqueue("job", {"text": "p" * 200_000})
    for name in "abc":
        client.signal(task, name, name * 5_000)
    page = http.get(f"/tasks/{task.id}")

    def whole_values(page):
        links = re.findall('href="([^"]*)">Whole value', page.text)
        return [re.search(r"(\w)\1{4999,}", http.get(html.unescape(each)).text)[0] for each in links]

    assert whole_values(page) == ["b" * 5_000, "c" * 5_000, "p" * 200_000]
    assert whole_values(http.get(link(page, "These are the last 2"))) == ["a" * 5_000, "b" * 5_000]


def test_a_fork_from_a_step_takes_an_edited_payload(site, app):
    @app.task
    def write(topic: str) -> list[str]:
        return [dibs.context().step(name, lambda: topic) for name in ("plan", "draft")]

    ref = write.enqueue("cats\x7f")
    with dibs.Worker(app):
        ref.result(30)
        page = site.get(f"/tasks/{ref.id}")
        assert re.search(r"plan \S+ \d+ ms", text_of(page))
        form = site.get(html.unescape(re.findall('href="([^"]*)">Fork from', page.text)[1]))
        refused = press(site, form, "Fork", payload='{"topic": dogs}')
        assert refused.status_code == 422 and '{"topic": dogs}' in text_of(refused)
        forks = [press(site, refused, "Try again", payload='{"topic": "dogs"}') for _ in range(2)]
        forks.append(press(site, form, "Fork"))
        results = [app.client.result(fork.url.path.rpartition("/")[2], 30) for fork in forks]
    assert results == [["cats\x7f", "dogs"]] * 2 + [["cats\x7f"] * 2]
    assert app.client.count() == 3


def test_a_run_is_listed_and_stopped_from_any_of_its_tasks(site, app):
    @app.task
    def child() -> None: ...

    @app.task
    def parent() -> list[str]:
        return [child.using(delay=999).enqueue().id for _ in range(2)]

    root, other = parent.enqueue(), child.using(delay=999).enqueue()
    with dibs.Worker(app):
        children = root.result(30)
    page = site.get(f"/tasks/{children[0]}")
    listed = site.get(link(page, "All of its tasks"))
    assert re.findall(r'data-key="(\w+)"', listed.text) == [*children[::-1], root.id]
    assert "Cancel 2 tasks?" in site.get(link(listed, "Cancel all that match")).text
    press(site, page, "Stop the run")
    assert [t.status for t in app.client.get_many([*children, other])] == ["cancelled", "cancelled", "queued"]


def test_a_final_task_is_deleted(http, client):
    dead = make_dead_letters(client, "job", "no")
    assert "Deleted the task" in text_of(press(http, http.get(f"/tasks/{dead}"), "Delete"))
    assert client.count() == 0
