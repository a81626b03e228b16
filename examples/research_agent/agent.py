"""A research agent: plan, search each source, add up, wait for approval, publish once."""

import http.client
import json
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import dibs

app = dibs.App()
API = dibs.Limit("api", concurrency=3, rate=20)


@dataclass
class Finding:
    island: str
    lighthouses: int


def call(path: str, **body: Any) -> Any:
    with closing(http.client.HTTPConnection(os.environ["RESEARCH_API"], timeout=60)) as connection:
        headers = {"Idempotency-Key": dibs.context().idempotency_key}
        connection.request("POST", path, json.dumps(body), headers)
        reply = connection.getresponse()
        answer = json.load(reply)
    if reply.status == 429:
        # Uses no attempt, and holds back every other task with this limit, on every worker.
        raise dibs.Snooze(float(reply.headers["Retry-After"]), hold="api")
    if reply.status != 200:
        raise dibs.Fatal(f"{path} answered {reply.status}: {answer}")
    return answer


@app.task(limit=API, max_attempts=5)
def search(island: str) -> Finding:
    return Finding(island, call("/search", island=island))


@app.task(retry_on=OSError, max_attempts=5)
def research(question: str) -> str:
    ctx = dibs.context()
    islands = ctx.step("plan", call, "/plan", question=question)
    searches = ctx.step("fan out", lambda: [search.enqueue(island) for island in islands])
    findings = ctx.gather("fan in", searches)
    return f"{sum(finding.lighthouses for finding in findings)} lighthouses on {len(findings)} islands"


@app.task(max_attempts=5)
def publish(report: str) -> str:
    ctx = dibs.context()
    editor = ctx.receive("approval", str)
    return ctx.step("post", call, "/publish", text=f"{report}, approved by {editor}", type=str)


def start(question: str) -> dibs.TaskRef[str]:
    """Asking the same question again gives the same pipeline."""
    with app.batch(key=question):
        return publish.enqueue(research.enqueue(question).output)
