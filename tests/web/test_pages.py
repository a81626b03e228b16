import html
import re
from functools import partial

import pytest

import dibs
from dibs.web import create_app
from dibs.web.throughput import Rate, Throughput
from tests.support.waiting import wait_until
from tests.web.conftest import HERE, make_dead_letters, visit


def test_search_finds_an_id_a_name_or_a_key(http, client):
    keyed, other = client.enqueue("charge", key="order-7"), client.enqueue("mail")

    def found(**query):
        return re.findall(r'href="/tasks/(\w+)"', http.get("/tasks", params=query).text)

    assert http.get("/tasks", params={"q": f" {keyed.id} "}).headers["location"] == f"/tasks/{keyed.id}"
    assert (found(q="order-7"), found(q="mail"), found(q="x")) == ([keyed.id], [other.id], [])
    assert found(q="", queue="", name="") == [other.id, keyed.id]


def test_a_group_of_dead_letters_is_replayed_alone_and_once(http, client):
    alike = [make_dead_letters(client, "charge", f"502 for order {n}") for n in (7, 81)]
    other = make_dead_letters(client, "charge", "card declined")
    groups = re.findall('name="ids" value="([^"]*)"', http.get("/dead-letters").text)
    assert [group.split() for group in groups] == [alike[::-1], [other]]
    assert "count=2" in http.post("/dead-letters/replay", data={"ids": groups[0]}).headers["location"]
    for claim in client.claim_many(2):
        client.complete(claim.task, claim.token)

    # The same forms, sent again from pages that are out of date.
    assert "count=0" in http.post("/dead-letters/replay", data={"ids": groups[0]}).headers["location"]
    assert http.post(f"/tasks/{alike[0]}/replay?status=dead_letter").status_code == 409
    assert (client.count("completed"), client.count("dead_letter")) == (2, 1)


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
def test_dead_letters_tasks_and_limits_come_a_page_at_a_time(http, client):
    limit = dibs.Limit("tenant:{n}", concurrency=1)
    client.enqueue_many(dibs.NewTask("job") for _ in range(501))
    for claim in client.claim_many(501):
        client.fail(claim.task, claim.token, "no", retry=False)
    client.enqueue_many(dibs.NewTask("job", {"n": n}, limit=limit) for n in range(51))
    for path, mark, sizes in [
        ("/dead-letters", r"\b[0-9a-f]{32}(?=[ \"].*>\n *<button)", [500, 1]),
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
    for path in ("/tasks?status=x", "/tasks?cursor=x", "/tasks?q=%00", "/confirm/cancel?status=completed"):
        assert http.get(path).status_code == 422
    assert "no task has the id" in http.get("/tasks/0").text
    assert "double quotes" in http.post(f"/tasks/{task.id}/signal", data={"signal": "a", "value": "yes"}).text
    assert "my words" not in http.get("/?done=my words&count=my words").text


@pytest.mark.stores("memory")
def test_throughput_is_what_ended_between_samples(frozen, clock):
    http, throughput = visit(create_app(frozen)), Throughput()
    assert "measuring" in http.get("/").text
    throughput.record(frozen.stats())
    frozen.enqueue_many(dibs.NewTask("job", queue="ab"[n % 2]) for n in range(36))
    for claim in frozen.claim_many(36):
        if claim.task.queue == "a":
            frozen.complete(claim.task, claim.token)
        else:
            frozen.fail(claim.task, claim.token, "no")
    clock.advance(9)
    throughput.record(frozen.stats())
    assert (throughput.now(), throughput.now("a"), throughput.now("b")) == ((2, 2), (2, 0), (0, 2))
    assert throughput.bars()[-1] == pytest.approx(Rate(2, 2)) and throughput.bars()[0] is None
    assert "<b>2</b> completed/s" in http.get("/").text
    clock.advance(3_600)
    throughput.record(frozen.stats())
    assert throughput.now() is None


@pytest.mark.stores("memory")
def test_a_tasks_page_shows_its_keys_as_text_and_links_to_its_blocker(http, client):
    blocker = client.enqueue("job", order="<b>o")
    task = client.enqueue("job", fair="<b>f", order="<b>o", debounce=dibs.Debounce("<b>d", 0))
    page = http.get(f"/tasks/{task.id}").text
    assert all(f"<bdi>&lt;b&gt;{key}</bdi>" in page for key in "fod")
    assert f'Waits behind<dd><a href="/tasks/{blocker.id}">' in page
