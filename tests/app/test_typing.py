import re
import subprocess
import sys

PROGRAM = """
from typing import assert_type
import dibs

app = dibs.App()

@app.task(max_attempts=5)
def charge(order: int, cents: int) -> str:
    return ""

@app.task
async def mail(receipt: str) -> int:
    return 1

@app.bulk_task(size=64, wait=0.2)
def embed(texts: list[str]) -> list[list[float]]:
    return []

@app.bulk_task(size=2)
def parse(lines: list[str]) -> list[int | Exception]:
    return []

@app.bulk_task(size=2)
def store(rows: list[int]) -> None: ...

@app.bulk_task(size=2)
def maybe(rows: list[int]) -> list[Exception | None]:
    return []

@app.bulk_task(size=2)
async def fetch(urls: list[str]) -> list[bytes | Exception]:
    return []

@app.bulk_task(size=2)
async def gathered(urls: list[str]) -> list[bytes | BaseException]:
    return []

@app.bulk_task(size=2)
async def sizes(urls: list[str]) -> list[int]:
    return []

async def count(text: str) -> int:
    return 1

async def main() -> None:
    ask = dibs.context().using(max_attempts=5, retry_on=OSError, limit=dibs.Limit("llm", 1)).using(cost=2)
    assert_type(ask.step("charge", charge, 1, 2), str)
    assert_type(await ask.astep("count", count, "a"), int)
    assert_type(dibs.current(), dibs.Context | None)
    assert_type(embed.using(priority=1).enqueue("a"), dibs.TaskRef[list[float]])
    assert_type(embed(["a"]), list[list[float]])
    assert_type(store.enqueue(parse.enqueue("a").output), dibs.TaskRef[None])
    assert_type(parse.enqueue("a"), dibs.TaskRef[int])
    assert_type(parse(["a"]), list[int | Exception])
    assert_type(maybe.enqueue(1), dibs.TaskRef[None])
    assert_type(await fetch.aenqueue("a"), dibs.TaskRef[bytes])
    assert_type(gathered.enqueue("a"), dibs.TaskRef[bytes])
    assert_type(sizes.enqueue("a"), dibs.TaskRef[int])
    assert_type(await sizes(["a"]), list[int])
    embed.enqueue(["a"])  # wrong
    embed("a")  # wrong
    ref = charge.using(key="a").enqueue(7, cents=1200)
    assert_type(ref, dibs.TaskRef[str])
    assert_type(charge(1, 2), str)
    assert_type(await mail("a"), int)
    assert_type(await (await mail.aenqueue(ref.output)).aresult(), int)
    assert_type(dibs.context().gather("all", [ref]), list[str])
    assert_type(dibs.context().step("one", charge, 1, 2), str)
    assert_type(dibs.context().receive("yes", type=bool), bool)
    dibs.Worker(app).run()
    charge.enqueue("7", cents=1200)  # wrong
    charge.enqueue(7)  # wrong
    charge.enqueue(ref.output, 1)  # wrong
    charge.using(retries=1)  # wrong
"""


def test_mypy_follows_a_handlers_types_to_its_callers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"^program.py:(\d+): error", report, re.MULTILINE)}
    assert found == {n for n, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, report
