import contextlib
import html
import os
import re
import shutil
import socket
import subprocess
import threading

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from dibs.web import bulk, create_app
from tests.support.waiting import wait_until

HERE = "http://localhost"
HOSTILE = "\"'></title></textarea><img src=x onerror=alert(1)>{{7*7}}&amp;\u202e\n\x1b" + "W" * 90


def visit(site, peer="127.0.0.1", **headers):
    """A client that calls the app directly, as if from this address."""
    return TestClient(site, HERE, headers=headers, client=(peer, 1), follow_redirects=False)


@pytest.fixture(autouse=True)
def _bulk_changes_end_within_their_request(monkeypatch):
    monkeypatch.setattr(bulk, "_WAIT", 60)


@pytest.fixture
def http(client):
    """The dashboard's own pages, as a browser on this machine would reach them."""
    with visit(create_app(client), origin=HERE) as http:
        yield http


class Api:
    def __init__(self, http):
        self.http = http

    def __call__(self, path, code=200, /, **fields):
        response = self.http.post(f"/api/v1{path}", json=fields)
        assert response.status_code == code, response.text
        return response.json() if code == 200 else response.json()["error"]

    def claim(self, **fields):
        """The path of the task taken, and its token."""
        (claim,) = self("/claims", **fields)["claims"]
        return f"/tasks/{claim['task']['id']}", claim["token"]


@pytest.fixture
def api(client):
    with visit(create_app(client)) as http:
        yield Api(http)


@pytest.fixture
def serve(client):
    """Serves an app on a real port, and gives its address."""

    @contextlib.contextmanager
    def serving(site):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            config = uvicorn.Config(site, log_config=None, ws="none", timeout_graceful_shutdown=1)
            server = uvicorn.Server(config)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                wait_until(lambda: server.started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join()

    with contextlib.ExitStack() as stack:
        yield lambda site: stack.enter_context(serving(site))


@pytest.fixture
def spawn():
    """Starts a process that ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(*command, **settings):
            process = stack.enter_context(subprocess.Popen(command, text=True, **settings))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="module")
def browser():
    # The short runs use the other fixtures of this file, and do not install Playwright.
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Chromium is not on PATH; scripts/test installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, chromium_sandbox=os.geteuid() != 0, args=["--disable-gpu"]
        )


@pytest.fixture
def open_page(browser, serve, client):
    """Opens the dashboard under a prefix. Any script error, or breach of the policy, fails the test."""
    faults = []
    with browser.new_context() as context:
        # Pages refresh four times as often, so that the tests spend less time waiting.
        context.add_init_script("{ const set = setTimeout; setTimeout = (call, ms) => set(call, ms / 4); }")

        def open_page(path, **settings):
            home = serve(Starlette(routes=[Mount("/ops", create_app(client, **settings))])) + "/ops"
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error))
            page.on(
                "dialog",
                lambda dialog: (dialog.type == "confirm" or faults.append(dialog.message), dialog.accept()),
            )
            page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
            page.goto(home + path)
            page.home = home
            return page

        yield open_page
    assert faults == []


def click(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def make_dead_letters(client, name, error, payload=None, **options):
    client.enqueue(name, payload, **options)
    claim = client.claim(worker="w1", names=[name])
    client.fail(claim.task, claim.token, error, retry=False)
    return claim.task.id


def text_of(response):
    """What a page says, without its markup."""
    body = response.text.partition("<main>")[2].replace("<wbr>", "")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def link(response, label):
    """The address of the page's first link whose text starts with this label."""
    return html.unescape(
        re.search(rf'href="([^"]*)"[^>]*>\s*(?:<[^>]*>)*{re.escape(label)}', response.text)[1]
    )


def press(http, response, label, **typed):
    """Sends the first form that has this button, as a browser would, and gives the page that follows."""
    form = next(
        form for form in re.findall("(?s)<form.*?</form>", response.text) if f">{label}</button>" in form
    )
    button = re.search(f"<button([^>]*)>{re.escape(label)}</button>", form)[1]
    action = re.search('formaction="([^"]*)"', button) or re.search(' action="([^"]*)"', form)
    fields = re.findall(r'<input[^>]* name="(\w+)"[^>]* value="([^"]*)"', form)
    fields += re.findall(r'(?s)<textarea[^>]* name="(\w+)"[^>]*>\n?(.*?)</textarea>', form)
    fields += re.findall(r'name="(\w+)" value="([^"]*)"', button)
    data = {name: html.unescape(value) for name, value in fields} | typed
    return http.post(html.unescape(action[1]), data=data, follow_redirects=True)
