"""The product that test_trial.py operates. As a script, it fills the store: `shop.py TASKS CASE...`."""

import asyncio
import sys
from itertools import islice

import dibs

app = dibs.App()
RATES = {"EUR": 1.0, "USD": 1.1}
CODES = (401, 410, 503)
DRAFT = "".join(f"Paragraph {n}: sales rose again, and returns fell.\n\n" for n in range(1, 120)) + "The end."


@app.task(tags=["customer:{customer}"], max_attempts=1)
def charge(customer: int, amount: int, currency: str) -> float:
    if currency not in RATES:
        raise ValueError(f"unknown currency {currency!r}")
    return amount * RATES[currency]


@app.task(queue="hooks", max_attempts=1)
def deliver(code: int, to: str) -> None:
    raise ConnectionError(f"HTTP {code} for {to}")


@app.task
def write_report(title: str) -> str:
    ctx = dibs.context()

    def draft() -> str:
        for line in DRAFT.splitlines(keepends=True):
            ctx.emit(line)
        return DRAFT

    ctx.step("outline", lambda: {"title": title, "sections": ["sales", "returns"]})
    ctx.step("draft", draft)
    return "published" if ctx.receive("approve") else "withdrawn"


@app.task
def crawl(site: str, pages: int) -> None:
    for number in range(pages):
        fetch.enqueue(f"{site}/{number}")


@app.task
def fetch(page: str) -> None:
    index.using(delay=86_400).enqueue(page)


@app.task
def index(page: str) -> None: ...


@app.task(limit=dibs.Limit("model:{case}", concurrency=2))
async def summarise(case: int) -> None:
    await asyncio.sleep(86_400)


def pile(count):
    """Yield tasks that no worker serves. They are newer than the cases, which they therefore bury."""
    for number in range(count):
        options = {"fair": f"tenant-{number % 700}"} if number % 10 == 0 else {}
        yield dibs.NewTask(
            "archive",
            {"order": number},
            queue="archive",
            tags=[f"customer:{number % 1_000}"],
            delay=86_400 * (number % 4 == 1),
            **options,
        )


def fill(count, cases):
    for case in cases:
        charge.enqueue(case, 120, "EURO")
        write_report.using(tags=[f"report:{case}"]).enqueue("Third quarter")
        crawl.using(tags=[f"crawl:{case}"]).enqueue("https://shop.example", 120)
    for number in range(1_200):
        deliver.enqueue(CODES[number % 3], f"user{number}@example.com")
    tasks = pile(count)
    while some := list(islice(tasks, 5_000)):
        app.client.enqueue_many(some)


if __name__ == "__main__":
    fill(int(sys.argv[1]), [int(case) for case in sys.argv[2:]])
