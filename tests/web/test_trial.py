"""An operator's five jobs, done in Chromium on a phone and a desktop, with dibs installed from its wheel.

    pytest tests/web/test_trial.py --long -s --timeout 0 --store redis --pile 1000000 --screenshots shots

It also prints how long each page took to load, to compare between piles. No time is asserted.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until
from tests.test_docs import ROOT
from tests.web.conftest import click

pytestmark = [pytest.mark.long, pytest.mark.shared]

HERE = Path(__file__).parent
# Each screen has a customer, and an error to replay, of its own.
SCREENS = {"phone": (390, 844, 42, 503), "desktop": (1280, 800, 43, 410)}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of a new environment, which has only the wheel and its extras."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--quiet"]
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "-c", ROOT / "constraints.txt", f"{wheel}[web,redis,postgres]"], check=True)
    return folder / "venv/bin"


class Shop:
    """The product's worker and dashboard, as processes."""

    def __init__(self, installed, url, namespace):
        self._bin, self._stack = installed, contextlib.ExitStack()
        self._settings = {"cwd": HERE, "env": {**os.environ, "DIBS_URL": url, "DIBS_NAMESPACE": namespace}}

    def run(self, program, *arguments):
        subprocess.run([self._bin / program, *map(str, arguments)], check=True, **self._settings)

    def restart(self):
        self.close()
        self._start("worker", "shop:app", "--concurrency", "32", "--grace", "0", stderr=subprocess.DEVNULL)
        server = self._start("serve", "--port", "0", "--json", stdout=subprocess.PIPE)
        self.home = json.loads(server.stdout.readline())["address"]

    def close(self):
        self._stack.close()

    def _start(self, *arguments, **pipes):
        command = [self._bin / "dibs", *arguments]
        process = self._stack.enter_context(subprocess.Popen(command, **pipes, **self._settings))
        self._stack.callback(process.terminate)
        return process


class Operator:
    def __init__(self, page, shop, client, folder, case, code):
        self.page, self.shop, self.client, self.folder = page, shop, client, folder
        self.case, self.code = case, code

    def look(self, name):
        assert self.page.evaluate("() => document.documentElement.scrollWidth <= innerWidth"), name
        for scheme in ("dark", "light"):
            self.page.emulate_media(color_scheme=scheme)
            self.page.screenshot(path=self.folder / f"{name}-{scheme}.png")

    def open(self, title):
        self.page.goto(self.shop.home)
        self.page.get_by_role("navigation", name="Pages").get_by_role("link", name=title).click()

    def follow(self, name):
        self.page.get_by_role("link", name=name).first.click()

    def search(self, tag):
        self.open("Tasks")
        self.page.get_by_label("Tag").fill(tag)
        click(self.page, "Search")

    def corrects_a_customers_failed_task(self):
        page = self.page
        self.search(f"customer:{self.case}")
        page.get_by_role("navigation", name="Status").get_by_role("link", name="Dead letter").click()
        expect(page.locator(".tasks tbody tr")).to_have_count(1)
        self.look("search")
        self.follow("charge")
        expect(page.locator("#error")).to_contain_text("unknown currency 'EURO'")
        self.look("failed-task")
        self.follow("Edit")
        payload = page.get_by_label("Payload")
        payload.fill(payload.input_value().replace("EURO", "EUR"))
        self.look("edit")
        click(page, "Save and replay")
        expect(page.locator("h1 .status")).to_have_text("completed")
        self.look("completed-task")
        assert self.client.get(page.locator("code.id").inner_text()).result == 120

    def replays_one_errors_dead_letters(self):
        # The pause keeps them from failing again before they are counted.
        self.client.pause("hooks")
        before = self.client.count("dead_letter", "hooks")
        self.open("Dead letters")
        self.look("dead-letters")
        group = self.page.locator(".group").filter(has_text=f"HTTP {self.code}")
        group.get_by_role("button", name="Replay 400").click()
        expect(self.page.locator("main")).to_contain_text("Replayed 400 tasks")
        left = self.client.list("dead_letter", "hooks", limit=1_200)
        assert len(left) == before - 400 and self.code not in {task.payload["code"] for task in left}

    def reads_a_draft_and_approves_it(self):
        page = self.page
        self.search(f"report:{self.case}")
        self.follow("write_report")
        self.follow("Whole run")
        expect(page.get_by_role("log")).to_contain_text("The end.")
        draft = page.locator(".steps details").filter(has_text="draft")
        draft.locator("summary").click()
        self.look("steps")
        draft.get_by_role("link", name="Whole value").click()
        (task,) = self.client.list(tag=f"report:{self.case}")
        expect(page.locator("pre")).to_have_text(self.client.steps(task)[1].value)
        self.look("draft")
        page.go_back()
        page.get_by_label("Send approve").fill("true")
        click(page, "Send signal")
        expect(page.locator("#chosen .status")).to_have_text("completed")
        assert self.client.result(task) == "published"

    def stops_a_whole_run(self):
        page, elsewhere = self.page, self.client.count("queued", name="index") - 120
        self.search(f"crawl:{self.case}")
        self.follow("index")
        self.follow("Whole run")
        expect(page.locator("#tree header")).to_contain_text("120 queued")
        self.look("run")
        page.once("dialog", lambda dialog: dialog.accept())
        click(page, "Stop the run")
        expect(page.locator("#tree header")).to_contain_text("120 cancelled")
        self.look("stopped-run")
        assert self.client.count("queued", name="index") == elsewhere

    def raises_a_limit_for_good(self):
        def enqueue(count):
            self.shop.run(
                "python", "-c", f"import shop; [shop.summarise.enqueue(n) for n in {[self.case] * count}]"
            )

        row = self.page.get_by_role("row").filter(has_text=f"model:{self.case}")
        enqueue(3)
        self.open("Limits")
        expect(row).to_contain_text("2 / 2")
        row.get_by_role("link", name="Set").click()
        self.page.get_by_label("Concurrency").fill("6")
        self.look("set-limit")
        click(self.page, "Set limit")
        expect(row).to_contain_text("3 / 6")
        # A deploy, and new tasks, declare the code's bound again.
        self.shop.restart()
        enqueue(5)
        self.open("Limits")
        expect(row).to_contain_text("6 / 6")
        self.look("limits")


def report_load_times(request, shop, client):
    (dead,) = client.list("dead_letter", "hooks", limit=1)
    (spawned,) = client.list(name="index", limit=1)
    early = dead.created_at.strftime("%Y-%m-%dT%H:%M:%S")
    paths = ["/", "/history", "/history?period=week", "/dead-letters", "/backlog", "/limits", "/workers"]
    paths += ["/schedules", "/confirm/cancel", f"/tasks/{dead.id}", f"/runs/{spawned.root_id}", "/tasks"]
    queries = ["due=now", "due=later", "status=dead_letter", "tag=customer:7", "error=HTTP+401"]
    queries += [f"until={early}", f"since={early}", f"q={dead.id[-8:]}", f"root={spawned.root_id}"]
    for path in [*paths, *(f"/tasks?{query}" for query in queries)]:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            assert request.get(shop.home + path).ok, path
            times.append(time.perf_counter() - began)
        print(f"{statistics.median(times) * 1_000:7.0f} ms  {re.sub('[0-9a-f]{32}', 'ID', path)}")


def operate(shop, browser, client, shots):
    shop.restart()
    wait_until(lambda: client.count(name="index") == 240 and client.count("dead_letter") == 1_202, 300, 0.5)
    with browser.new_context() as context:
        print(f"\n{client.count():,} tasks on {shots.name}")
        report_load_times(context.request, shop, client)
    for screen, (width, height, case, code) in SCREENS.items():
        with browser.new_context(viewport={"width": width, "height": height}) as context:
            operator = Operator(context.new_page(), shop, client, shots / screen, case, code)
            operator.open("Overview")
            operator.look("overview")
            operator.corrects_a_customers_failed_task()
            operator.replays_one_errors_dead_letters()
            operator.reads_a_draft_and_approves_it()
            operator.stops_a_whole_run()
            operator.raises_a_limit_for_good()


def test_an_operator_does_five_jobs(installed, browser, client, url, store_kind, pytestconfig, tmp_path):
    pile, shots = pytestconfig.getoption("--pile"), Path(pytestconfig.getoption("--screenshots") or tmp_path)
    with contextlib.closing(Shop(installed, url, client.namespace)) as shop:
        shop.run("python", "shop.py", pile, *(case for _, _, case, _ in SCREENS.values()))
        operate(shop, browser, client, shots / store_kind)
