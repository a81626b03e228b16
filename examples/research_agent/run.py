"""Run the agent on two workers through 429s, a dead branch and a kill: python run.py [--url URL]"""

import argparse
import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from agent import app, start
from fake_api import FakeApi

import dibs


@contextlib.contextmanager
def worker(name: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "dibs", "worker", "agent:app", "--name", name, "--quiet"]
    with subprocess.Popen([*command, "--lease", "3", "--grace", "0"], cwd=Path(__file__).parent) as process:
        try:
            yield process
        finally:
            process.terminate()


def play(api: FakeApi, workers: dict[str, subprocess.Popen[bytes]]) -> None:
    client, post = app.client, start("How many lighthouses does the archipelago have?")

    def wait_for(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            if time.monotonic() > deadline:
                sys.exit(f"The pipeline is stuck. {client.explain(post)}")
            time.sleep(0.05)

    print("1. Planning, and searching each island.")
    wait_for(lambda: post.get().status == "upstream_failed")
    (dead,) = client.list("dead_letter", name="search")
    print(f"2. One branch died, and stopped the pipeline: {dead.error}")

    api.forbidden.clear()
    client.replay(dead)
    wait_for(lambda: client.explain(post).reason == "signal")
    print(f"3. Bought the licence and replayed that one task. Now: {client.explain(post)}")

    client.signal(post, "approval", "the editor")
    wait_for(lambda: api.posts and post.get().status == "running")
    victim = str(post.get().worker)
    workers[victim].kill()
    workers[victim].wait()
    print(f"4. Approved. Killed {victim} after it had posted, and before it could record that.")

    api.may_confirm.set()
    wait_for(lambda: post.get().status.final)
    print(f"5. {post.get().worker} took over: {post.result(0)}")
    print(f"plans: {api.calls['/plan']}, 429s: {api.refused}, posts: {len(api.posts)}")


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
        api = stack.enter_context(FakeApi())
        threading.Thread(target=api.serve_forever, daemon=True).start()
        stack.callback(api.shutdown)
        stack.callback(api.may_confirm.set)
        os.environ.update(
            DIBS_URL=url, DIBS_NAMESPACE=options.namespace, RESEARCH_API=f"127.0.0.1:{api.server_port}"
        )
        stack.enter_context(app)
        if app.client.count():
            parser.error("--namespace: it holds tasks already; choose an empty one")
        play(api, {name: stack.enter_context(worker(name)) for name in ("worker-a", "worker-b")})
        if options.url:
            print(f"The tasks are kept in the namespace {options.namespace}.")


if __name__ == "__main__":
    try:
        main()
    except dibs.DibsError as error:
        sys.exit(str(error))
