import html
import re
from functools import partial
from urllib.parse import urlsplit

import pytest

import dibs
from dibs.web import create_app, formats, search_pages, service
from tests.support.relay import Relay
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, link, make_dead_letters, press, text_of, visit


def test_search_finds_an_id_a_name_or_a_key(http, client):
    keyed, other = client.enqueue("charge", key="order-7"), client.enqueue("mail")

    def found(**query):
        return re.findall(r'href="/tasks/(\w+)"', http.get("/tasks", params=query).text)

    assert http.get("/tasks", params={"q": f" {keyed.id} "}).headers["location"] == f"/tasks/{keyed.id}"
    assert (found(q="order-7"), found(q="mail"), found(q="x")) == ([keyed.id], [other.id], [])
    assert found(q="", queue="", name="") == [other.id, keyed.id]


def test_an_old_page_does_not_replay_a_task_that_has_completed_since(http, client):
    dead = make_dead_letters(client, "charge", "no")
    assert "count=1" in http.post("/dead-letters/replay", data={"ids": dead}).headers["location"]
    claim = client.claim()
    client.complete(claim.task, claim.token)
    again = http.post("/dead-letters/replay", data={"ids": dead}, follow_redirects=True)
    assert '"banner paused" role="status">Replayed 0 tasks' in again.text
    assert http.post(f"/tasks/{dead}/replay?status=dead_letter").status_code == 409
    assert client.count("completed") == 1


def test_acting_by_filter_shows_a_count_first_and_touches_only_those(http, client):
    make_dead_letters(client, "a", "no")
    client.enqueue_many(dibs.NewTask(name) for name in "aab")
    for action, filters, left in [("cancel", "name=a", 1), ("replay", "name=a&status=cancelled", 3)]:
        page = http.get(f"/confirm/{action}?{filters}").text
        assert f"{action.capitalize()} 2 tasks?" in page
        http.post(html.unescape(re.search('method="post" action="([^"]*)"', page)[1]))
        assert (client.count("queued"), client.count("dead_letter")) == (left, 1)


def test_a_signal_by_filter_reaches_only_those_that_wait_for_it(app):
    @app.task
    def ask(signal: str) -> int:
        return dibs.context().receive(signal)

    asking = [ask.enqueue("go") for _ in range(2)]
    others = [ask.enqueue("stop"), ask.using(queue="other").enqueue("go")]
    others.append(ask.using(after=others[0]).enqueue("go"))
    with visit(create_app(app), origin=HERE) as http, dibs.Worker(app):
        wait_until(lambda: app.client.count("waiting") == 5)
        assert "Signal up to 4 tasks?" in http.get("/confirm/signal?queue=default").text
        sent = http.post("/signal?queue=default", data={"signal": "go", "value": "7"})
        assert "count=2" in sent.headers["location"]
        assert [ref.result(30) for ref in asking] == [7, 7]
    assert [app.client.inspect(ref).steps for ref in others] == [[], [], []]


def test_no_page_reads_more_as_tasks_pile_up(http, client, monkeypatch):
    # A page that is slow, as on a busy machine, would add the read of a health check.
    monkeypatch.setattr(service, "_SLOW_READ", 600)
    root = client.enqueue("root", delay=999)

    def pile_up():
        client.enqueue_many(dibs.NewTask("child", after=root) for _ in range(110))

    def reads(path):
        calls.clear()
        assert http.get(path).status_code == 200
        return list(calls)

    calls, store = [], client._session.store

    def counted(method, *args, **options):
        found = method(*args, **options)
        calls.append((method.__name__, len(found) if isinstance(found, list) else 1))
        return found

    for name in ("find", "get", "detail"):
        monkeypatch.setattr(store, name, partial(counted, getattr(store, name)))
    paths = ["/", "/tasks", "/tasks?status=waiting", f"/tasks/{root.id}", "/confirm/cancel", "/metrics"]
    pile_up()
    before = [reads(path) for path in paths]
    pile_up()
    assert [reads(path) for path in paths] == before
    assert before[1] == [("find", 51)]


@pytest.mark.stores("memory")
def test_tasks_and_limits_come_a_page_at_a_time(http, client):
    limit = dibs.Limit("tenant:{n}", concurrency=1)
    client.enqueue_many(dibs.NewTask("job", {"n": n}, limit=limit) for n in range(51))
    for path, mark, sizes in [
        ("/tasks?due=now", r"/tasks/\w+", [50, 1]),
        ("/tasks?status=queued", r"/tasks/\w+", [50, 1]),
        ("/limits", r"tenant:\d+<", [50, 1]),
    ]:
        first = http.get(path).text
        last = http.get(html.unescape(re.search('rel="next" href="([^"]*)"', first)[1])).text
        assert [len(set(re.findall(mark, page))) for page in (first, last)] == sizes
        assert 'rel="next"' not in last


@pytest.mark.stores("memory")
def test_a_bad_address_or_field_gets_a_page_that_says_why(http, client):
    task = client.enqueue("job")
    for path in (
        "/tasks?status=x",
        "/tasks?cursor=x",
        "/tasks?q=%00",
        "/tasks?due=x",
        "/confirm/cancel?status=completed",
    ):
        assert http.get(path).status_code == 422
    assert "no task has the id" in http.get("/tasks/0").text
    assert "double quotes" in http.post(f"/tasks/{task.id}/signal", data={"signal": "a", "value": "yes"}).text
    assert "my words" not in http.get("/?done=my words&count=my words").text


@pytest.mark.stores("memory")
def test_a_tasks_page_shows_its_keys_as_text_and_links_to_its_blocker(http, client):
    blocker = client.enqueue("job", order="<b>o")
    task = client.enqueue("job", fair="<b>f", order="<b>o", debounce=dibs.Debounce("<b>d", 0))
    page = http.get(f"/tasks/{task.id}").text
    assert all(f"<bdi>&lt;b&gt;{key}</bdi>" in page for key in "fod")
    assert f'Waits behind<dd><a href="/tasks/{blocker.id}">' in page


def test_ready_and_due_later_each_list_and_cancel_just_their_tasks(frozen, clock):
    http = visit(create_app(frozen), origin=HERE)
    due_retry, later_retry = (frozen.enqueue("job", backoff=wait).id for wait in (1, 9_999))
    for claim in frozen.claim_many(2):
        frozen.fail(claim.task, claim.token, "no")
    ready, later = frozen.enqueue("job").id, frozen.enqueue("job", delay=9_999).id
    clock.advance(5)
    for tile, ids in [("Ready", [ready, due_retry]), ("Due later", [later, later_retry])]:
        listed = http.get(link(http.get("/"), tile))
        assert re.findall(r'href="/tasks/(\w+)"', listed.text) == ids
    press(http, http.get(link(listed, "Cancel all that match")), "Cancel 2 tasks")
    assert [task.id for task in frozen.list("cancelled")] == [later, later_retry]


@pytest.mark.stores("memory")
def test_a_list_says_when_it_looked_at_only_the_newest_tasks(http, client, monkeypatch):
    monkeypatch.setattr(search_pages, "EXAMINED", 3)
    later = client.enqueue("job", delay=999)
    client.enqueue_many(dibs.NewTask("job") for _ in range(4))
    first = http.get("/tasks?due=later")
    assert "None of the newest 3 matches" in text_of(first) and "No task matches" not in text_of(first)
    assert later.id in http.get(link(first, "Look further")).text


@pytest.mark.stores("memory")
def test_resuming_a_queue_leaves_its_names_paused(http, client):
    client.enqueue("job", queue="q")
    client.pause("q", "job")
    assert "/pause?back=%2F&amp;queue=q" in http.get("/").text
    press(http, press(http, http.get("/"), "Pause"), "Resume")
    assert client.stats().pauses == [dibs.Pause("q", "job")] and client.claim() is None


@pytest.mark.stores("memory")
def test_every_queue_has_its_pause_however_many_names_there_are(http, client):
    client.enqueue_many(dibs.NewTask(f"busy{n // 2}", queue="a") for n in range(220))
    client.enqueue_many(dibs.NewTask(name, queue=queue) for name, queue in ["xb", "yb", "zc"])
    page = http.get("/")
    assert re.findall(r'action="/pause\?back=%2F&amp;queue=(\w)"', page.text) == ["a", "b", "c"]
    assert "10 less busy names" in text_of(page) and "2 less busy names" in text_of(page)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(150, "150 s"), (120, "2 min"), (5_400, "90 min"), (86_400, "1 day"), (0.25, "0.25 s")],
)
def test_a_period_is_never_rounded(seconds, text):
    assert formats.period(seconds) == text


@pytest.mark.stores("memory")
@pytest.mark.parametrize("bounds", [{}, {"concurrency": 9}, {"rate": 100, "burst": 2}])
def test_a_limit_whose_rate_is_spent_has_a_full_meter(frozen, bounds):
    limit = dibs.Limit("api", **{"rate": 2, "per": 150, **bounds})
    frozen.enqueue_many(dibs.NewTask("job", limit=limit) for _ in range(3))
    assert len(frozen.claim_many(3)) == 2
    for path in ("/", "/limits"):
        page = visit(create_app(frozen)).get(path).text
        assert re.search(r'"meter paused".*<rect width="100(.0)?%".*\s*<span>\d+ per 150 s', page)


@pytest.mark.stores("memory")
def test_a_rates_meter_measures_its_burst(frozen):
    frozen.enqueue("job", limit=dibs.Limit("api", rate=1, burst=4))
    frozen.claim()
    assert '<rect width="25.0%"' in visit(create_app(frozen)).get("/limits").text


@pytest.mark.stores("memory")
def test_a_limit_and_a_share_are_set_and_cleared(http, client):
    client.enqueue("job", limit=dibs.Limit("llm", concurrency=1))
    form = http.get(link(http.get("/limits"), "Set…"))
    refused = press(http, form, "Set limit", concurrency="lots", rate="7")
    assert refused.status_code == 422 and "concurrency: write a number" in text_of(refused)
    page = press(http, refused, "Try again", concurrency="5")
    assert [(limit.concurrency, limit.rate) for limit in client.limits()] == [(5, 7)]
    page = press(http, http.get(link(page, "Set…")), "Clear")
    assert [(limit.concurrency, limit.rate) for limit in client.limits()] == [(1, None)]
    page = press(http, page, "Set share", key="acme", weight="2.5")
    assert client.shares() == [dibs.ShareInfo("acme", 2.5)]
    press(http, page, "Reset")
    assert client.shares() == []


@pytest.mark.stores("redis")
def test_a_page_soon_says_that_the_store_is_down_and_then_recovers(url, namespace):
    port = urlsplit(url).port
    with Relay(port) as relay:
        client = dibs.Client(url.replace(f":{port}", f":{relay.port}"), namespace=namespace, timeout=150)
        with client, visit(create_app(client)) as http:
            relay.silence()
            # The client itself would not give up for 150 s, and would then say so in other words.
            down = http.get("/tasks")
            assert (down.status_code, down.headers["refresh"]) == (503, "2")
            assert "the store does not answer" in down.text
            relay.heal()
            wait_until(lambda: http.get("/tasks").status_code == 200)
