import re
import time

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import dibs
from dibs.web import access, create_app
from tests.web.conftest import HERE, make_dead_letters, visit

pytestmark = pytest.mark.stores("memory")

TOKEN = "correct-horse"
BEARER = {"authorization": f"Bearer {TOKEN}"}
ELSEWHERE = "192.0.2.1"  # only ever written in a scope, never dialled


def routes(site, task_id="0"):
    """Every route, so that one added later is covered too."""
    values = {"id": task_id, "action": "cancel", "name": "live.js"}
    return [
        (method, route.path.format(**values))
        for route in site.routes
        for method in sorted(route.methods - {"HEAD"})
        if route.path not in ("/healthz", "/sign-in", "/sign-out")
    ]


def answerable(site, client, task):
    """Every route, in a form that gets a whole answer. A stream ends only when its task does."""
    client.put_schedule("s", "job", every=60)
    queries = {"messages": "?channel=c", "get": "?name=s", "one": "?name=s"}
    return [
        (method, path + queries.get(path.rpartition("/")[2], ""))
        for method, path in routes(site, task.id)
        if task.status.final or not path.endswith("/stream")
    ]


def statuses(http, requests):
    return {http.request(*request).status_code for request in requests}


@pytest.mark.parametrize("offered", ["", "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}"])
def test_every_route_but_health_needs_the_token(client, monkeypatch, offered):
    monkeypatch.setenv("DIBS_TOKEN", f"{TOKEN}\n")
    site = create_app(client)
    http = visit(site, origin=HERE, authorization=offered)
    assert statuses(http, routes(site)) == {401}
    assert http.get("/healthz").status_code == http.get("/metrics", headers=BEARER).status_code == 200
    assert http.get("/", headers={b"authorization": b"Bearer \xe9"}).status_code == 401
    assert client.namespace not in http.get("/").text


@pytest.mark.parametrize("token", ["", " ", "two words", "pässword", False])
def test_a_token_that_cannot_be_sent_is_refused_at_the_start(client, token):
    with pytest.raises(dibs.ConfigError, match="token:"):
        create_app(client, token=token)


def test_without_a_token_only_this_machine_is_served(client):
    site = create_app(client)
    assert statuses(visit(site, ELSEWHERE, origin=HERE), routes(site)) == {403}
    assert visit(site, "::ffff:127.0.0.1").get("/").status_code == 200
    assert visit(site, ELSEWHERE).get("/healthz").status_code == 200
    assert visit(create_app(client, token=TOKEN), ELSEWHERE, **BEARER).get("/").status_code == 200
    assert visit(create_app(client, trust_all=True), ELSEWHERE, host="q.test").get("/").status_code == 200


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test", "127.0.0.1.test", "localhost@x", ""])
def test_a_host_that_is_not_ours_is_refused(client, host):
    for site in (create_app(client), create_app(client, token=TOKEN, hosts=["q.test"])):
        assert statuses(visit(site, host=host, origin=f"http://{host}", **BEARER), routes(site)) == {403}


@pytest.mark.parametrize("host", ["localhost:8765", "127.0.0.1", "[::1]:80", "Q.test:443"])
def test_our_own_hosts_are_served(client, host):
    assert visit(create_app(client, hosts=["q.test"]), host=host).get("/").status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.test"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": HERE},
    ],
)
def test_another_site_cannot_write(client, headers):
    site, task = create_app(client), client.enqueue("job")
    writes = [request for request in routes(site, task.id) if request[0] == "POST"]
    assert statuses(visit(site, **headers), [*writes, ("POST", "/sign-in"), ("POST", "/sign-out")]) == {403}
    assert client.get(task) == task


def test_a_form_must_say_where_it_is_from_but_a_link_need_not(client):
    http = visit(create_app(client))
    assert http.post("/pause").status_code == 403
    assert http.get("/", headers={"sec-fetch-site": "cross-site"}).status_code == 200
    # Behind a proxy that rewrites Host, the browser's own word decides.
    proxied = {"sec-fetch-site": "same-origin", "origin": "https://q.test"}
    assert http.post("/pause", headers=proxied).status_code == 303


def test_read_only_refuses_every_write_and_offers_none(client):
    site, dead = create_app(client, read_only=True), make_dead_letters(client, "job", "no")
    client.pause("default")
    http = visit(site, origin=HERE)
    for task_id in (dead, client.enqueue("job").id):
        for method, path in answerable(site, client, client.get(task_id)):
            response = http.request(method, path, follow_redirects=True)
            assert response.status_code == (403 if method == "POST" else 200), path
            assert 'method="post"' not in response.text or path == "/confirm/cancel"
    assert (client.count("queued"), client.count("dead_letter")) == (1, 1)


def test_a_session_opens_the_dashboard_until_it_ends(client, monkeypatch):
    http = visit(create_app(client, token=TOKEN), origin=HERE)
    assert http.post("/sign-in", data={"token": "wrong"}).status_code == 401 and not http.cookies
    cookie = http.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"]
    assert "HttpOnly" in cookie and TOKEN not in cookie
    assert http.get("/").status_code == 200
    assert http.post("/api/v1/claims").status_code == 401

    pair = cookie.partition(";")[0]
    assert visit(create_app(client, token=TOKEN), cookie=pair).get("/").status_code == 200
    assert visit(create_app(client, token="rotated"), cookie=pair).get("/").status_code == 401
    assert visit(http.app, cookie=pair.replace("=", "=9")).get("/").status_code == 401
    later = time.time() + access.SESSION_SECONDS + 1
    monkeypatch.setattr(access.time, "time", lambda: later)
    assert visit(http.app, cookie=pair).get("/").status_code == 401


def test_signing_out_ends_that_session_on_every_server_and_no_other(client):
    here, there = (visit(create_app(client, token=TOKEN), origin=HERE) for _ in range(2))
    pair = here.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]
    there.post("/sign-in", data={"token": TOKEN})
    here.post("/sign-out")
    for server in (here, there):
        assert statuses(visit(server.app, origin=HERE, cookie=pair), routes(server.app)) == {401}
    assert there.get("/").status_code == 200


@pytest.mark.parametrize("back", ["//other.test", "http://other.test", "/\\other.test", "/\r\nx: y", "x:y"])
def test_a_form_never_leads_to_another_site(http, back):
    assert http.post("/resume", params={"back": back}).headers["location"].startswith("/?done=")
    assert 'href="/"' in http.post("/tasks/0/cancel", params={"back": back}).text


def test_a_claims_token_is_in_no_other_answer(http, client):
    client.enqueue("job")
    claim = client.claim()
    for _ in ("running", "completed"):
        for method, path in answerable(http.app, client, client.get(claim.task)):
            if method == "GET":
                response = http.get(path, follow_redirects=True)
                assert response.status_code == 200 and claim.token not in response.text
                assert "default-src 'none'" in response.headers["content-security-policy"]
        client.complete(claim.task, claim.token)


def test_under_a_prefix_the_guard_and_every_link_follow(client):
    site, dead = create_app(client, token=TOKEN), make_dead_letters(client, "job", "no")
    http = visit(Starlette(routes=[Mount("/ops/queue", site)]), origin=HERE)
    assert statuses(http, [(method, f"/ops/queue{path}") for method, path in routes(site)]) == {401}
    assert http.get("/ops/queue/healthz").status_code == 200
    assert "Path=/ops/queue;" in http.post("/ops/queue/sign-in", data={"token": TOKEN}).headers["set-cookie"]
    for path in ("/", "/tasks", f"/tasks/{dead}", "/dead-letters", "/confirm/replay", "/nothing"):
        links = re.findall('(?:href|src|action)="([^"]*)"', http.get(f"/ops/queue{path}").text)
        assert links and all(link.startswith("/ops/queue/") for link in links)
    assert http.get("/ops/queue/api/v1/openapi.json").json()["servers"] == [{"url": "/ops/queue"}]


@pytest.mark.parametrize("hosts", [7, [7], [""], "two words"])
def test_hosts_that_are_not_names_are_refused_at_the_start(hosts):
    with pytest.raises(dibs.ConfigError, match=r"hosts: .* is not a host name"):
        create_app(dibs.Client("memory://"), hosts=hosts)
