"""Take the agent through a reconnect, a deploy, a kill and a fork: python run.py [--url URL]"""

import argparse
import contextlib
import http.client
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from agent import app, research
from browser import Browser
from fake_model import FakeModel

import dibs

ORDER = 1042
Process = subprocess.Popen[bytes]


def start(stack: contextlib.ExitStack, *arguments: str) -> Process:
    command = [sys.executable, "-m", "dibs", *arguments]
    process = stack.enter_context(
        subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE)
    )
    stack.callback(process.terminate)
    return process


def start_worker(stack: contextlib.ExitStack, name: str, lease: int = 120) -> Process:
    return start(stack, "worker", "agent:app", "--quiet", "--grace=0", f"--name={name}", f"--lease={lease}")


def start_server(stack: contextlib.ExitStack) -> tuple[Process, str]:
    process = start(stack, "serve", "--port=0", "--json")
    assert process.stdout
    return process, json.loads(process.stdout.readline())["address"].removeprefix("http://").rstrip("/")


def webhook(server: str, order: int) -> None:
    """This is all that the shop does when an order is paid."""
    with contextlib.closing(http.client.HTTPConnection(server, timeout=120)) as connection:
        message = {"channel": f"payment:{order}", "value": {"payer": "Ada"}}
        connection.request("POST", "/api/v1/messages", json.dumps(message))
        if (response := connection.getresponse()).status != 200:
            sys.exit(f"The webhook was refused: {response.read().decode()}")


def play(model: FakeModel, stack: contextlib.ExitStack) -> None:
    client, run = app.client, research.enqueue(ORDER, "a count of the lighthouses.")

    def wait_for(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if time.monotonic() > deadline:
                sys.exit(f"The agent is stuck. {client.explain(run)}")
            time.sleep(0.05)

    old_worker = start_worker(stack, "old")
    old_server, address = start_server(stack)
    browser = Browser(run.id)
    browser.connect(address)
    browser.read_until(lambda: browser.text == "I will")
    browser.connect(address)
    print(f"1. Reconnected in the middle of the plan, at: {browser.text}")
    model.may_finish["Plan"].set()

    wait_for(lambda: client.explain(run).reason == "channel")
    done, cancelled = (client.count(status, root_id=run.id) for status in ("completed", "cancelled"))
    print(f"2. {done} sub-agents answered, and {cancelled} were cancelled. {client.explain(run)}")

    webhook(address, ORDER)
    browser.read_until(lambda: browser.text.endswith("Dear Ada:"))
    print(f"3. Order {ORDER} was paid, and the report has begun: {browser.text}")

    old_worker.terminate()
    old_server.terminate()
    old_worker.wait()
    doomed = start_worker(stack, "doomed", lease=2)  # A short lease keeps the wait after the kill short.
    _, address = start_server(stack)
    browser.connect(address)
    browser.read_until(lambda: browser.resets and browser.text.endswith("Dear Ada:"))
    print(f"4. A deploy replaced the worker and the server, and the report began again: {browser.text}")

    doomed.kill()
    doomed.wait()
    start_worker(stack, "new")
    wait_for(lambda: run.get().worker == "new")
    model.may_finish["Write"].set()
    browser.read_until(lambda: browser.has_ended)
    print(f"5. That worker was killed, and another finished: {browser.text}")

    fork = Browser(client.fork(run, from_step="report", steps={"prompt": "Sing to Ada:"}).id)
    fork.connect(address)
    fork.read_until(lambda: fork.has_ended)
    print(f"6. A fork with another prompt wrote only the report again: {fork.text}")
    print(f"Calls to the model: {json.dumps(model.calls)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="the store (default: a temporary SQLite file)")
    parser.add_argument("--namespace", default=f"research{secrets.token_hex(4)}")
    options = parser.parse_args()
    if (options.url or "").startswith("memory:"):
        parser.error("--url: the workers are processes of their own, so they cannot share memory://")
    with contextlib.ExitStack() as stack:
        url = options.url or f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/queue.db"
        if url.startswith("sqlite:///") and not url.startswith("sqlite:////"):
            url = f"sqlite:///{Path.cwd()}/{url.removeprefix('sqlite:///')}"  # the workers start elsewhere
        model = stack.enter_context(FakeModel())
        threading.Thread(target=model.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(model.shutdown)
        os.environ.update(
            DIBS_URL=url, DIBS_NAMESPACE=options.namespace, MODEL_PORT=str(model.server_address[1])
        )
        stack.enter_context(app)
        if app.client.count():
            parser.error("--namespace: it holds tasks already; choose an empty one")
        play(model, stack)
        if options.url:
            print(f"The tasks are kept in the namespace {options.namespace}.")


if __name__ == "__main__":
    try:
        main()
    except dibs.DibsError as error:
        sys.exit(str(error))
