"""Run the service through a flood, failing webhooks, bursts of edits and two kills."""

import argparse
import contextlib
import itertools
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import outside
from service import app, import_row, reindex, send_webhook

import dibs

FLOOD, FEW = 20_000, 10
CUSTOMERS = ["ada", "bo", "cy"]
DOCUMENTS = ["menu", "terms"]

Worker = subprocess.Popen[bytes]


def wait_for(condition: Callable[[], object]) -> None:
    """Wait for as long as tasks keep completing."""
    completed, deadline = -1, 0.0
    while not condition():
        if time.monotonic() > deadline:
            before, completed = completed, app.client.count("completed")
            if completed == before:
                sys.exit(f"The service is stuck: {app.client.stats().counts}")
            deadline = time.monotonic() + 45
        time.sleep(0.1)


def edit(versions: range) -> None:
    for version, document in itertools.product(versions, DOCUMENTS):
        reindex.enqueue("bakery", document, f"version {version}")


def kill(worker: Worker) -> None:
    worker.kill()
    worker.wait()


def fences(tenant: str) -> list[int]:
    """Each claim has a higher fence than the one before, so fences give the order in which tasks started."""
    return sorted(fence for owner, _, fence in outside.notes("rows") if owner == tenant)


def play(start_worker: Callable[[], Worker]) -> None:
    print("1. The bakery sends 6 webhooks to each customer, and edits each document 5 times.")
    for event, customer in itertools.product(range(1, 7), CUSTOMERS):
        send_webhook.enqueue("bakery", customer, event)
    edit(range(1, 6))
    workers = [start_worker(), start_worker()]
    wait_for(lambda: outside.hung().keys() >= {"webhook", *DOCUMENTS})

    print("2. While the documents are being indexed, it edits each 5 more times.")
    edit(range(6, 11))

    print(f"3. Megacorp imports {FLOOD:,} rows. The worker that is sending a webhook to ada is killed.")
    app.client.enqueue_many(import_row.new_task({"tenant": "megacorp", "row": n}) for n in range(FLOOD))
    wait_for(lambda: "database" in outside.hung())
    victim, survivor = sorted(workers, key=lambda worker: worker.pid != outside.hung()["webhook"])
    kill(victim)

    print(f"4. The florist imports {FEW} rows.")
    with app.batch():
        # This task goes before all others, so its fence shows the moment at which the florist arrived.
        import_row.using(priority=1).enqueue("marker", 0)
        refs = [import_row.enqueue("florist", n) for n in range(FEW)]
    outside.recover()
    wait_for(lambda: all(ref.get().status.final for ref in refs))

    print("5. The other worker is killed too, and two new ones finish the work.")
    kill(survivor)
    start_worker()
    start_worker()
    wait_for(lambda: all(status.final or not n for status, n in app.client.stats().counts.items()))


def report() -> None:
    arrived, first, flood = fences("marker")[0], fences("florist")[0], fences("megacorp")
    ahead, behind = sum(arrived < fence < first for fence in flood), sum(fence > first for fence in flood)
    print(f"\nThe florist waited for {ahead} of Megacorp's rows, and went before {behind:,}.")
    for customer in CUSTOMERS:
        print(f"{customer} received", *(event for to, event in outside.notes("webhooks") if to == customer))
    for document in DOCUMENTS:
        texts = [text for indexed, text in outside.notes("index") if indexed == document]
        print(f"{document} was indexed at {', '.join(texts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="the store (default: a temporary SQLite file)")
    parser.add_argument("--namespace", default=f"tenants{secrets.token_hex(4)}")
    parser.add_argument("--folder", type=Path, help="a new folder for the logs (default: a temporary one)")
    options = parser.parse_args()
    if (options.url or "").startswith("memory:"):
        parser.error("--url: the workers are processes of their own, so they cannot share memory://")
    if options.folder and options.folder.exists():
        parser.error("--folder: it exists already; choose a new one")
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        url = options.url or f"sqlite:///{folder}/queue.db"
        os.environ.update(DIBS_URL=url, DIBS_NAMESPACE=options.namespace, SERVICE_FOLDER=str(folder))
        stack.enter_context(app)
        if app.client.count():
            parser.error("--namespace: it holds tasks already; choose an empty one")
        log = stack.enter_context((folder / "workers.log").open("w"))

        def start_worker() -> Worker:
            # With no child processes, a kill stops the handlers in the same instant.
            flags = ["--processes=0", "--concurrency=100", "--lease=4", "--grace=0", "--quiet"]
            command = [sys.executable, "-m", "dibs", "worker", "service:app", *flags]
            path = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path])
            worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stderr=log)
            stack.enter_context(worker)
            stack.callback(worker.terminate)
            return worker

        play(start_worker)
        report()


if __name__ == "__main__":
    try:
        main()
    except dibs.DibsError as error:
        sys.exit(str(error))
