"""Runs a driver: as its worker, or as a producer that answers the harness, one JSON line for each."""

import asyncio
import inspect
import json
import random
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.sustained.producing import paced, saturating

driver = import_module(f"benchmarks.drivers.{sys.argv[1]}")


async def call(function: Any, *arguments: Any) -> Any:
    value = function(*arguments)
    return await value if inspect.isawaitable(value) else value


async def setup() -> list[str]:
    await call(driver.setup)
    return [sys.executable, *getattr(driver, "WORKER", ["-m", "benchmarks.drivers", sys.argv[1], "work"])]


async def fill(total: int) -> None:
    if hasattr(driver, "many"):
        for done in range(0, total, 1_000):
            await call(driver.many, min(1_000, total - done))
    else:
        for _ in range(total):
            await call(driver.one, 0)


async def rate(size: int, seconds: float) -> float:
    """Tasks a second, at `size` a call. The first call connects, and is not timed."""
    step = (driver.one, 0) if size == 1 else (driver.many, size)
    await call(*step)
    calls, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        await call(*step)
        calls += 1
    return calls * size / spent


async def trickle(count: int) -> None:
    for _ in range(count):
        await asyncio.sleep(random.uniform(0.02, 0.04))
        await call(driver.one, time.time())


async def serve() -> None:
    common = {"setup": setup, "fill": fill, "rate": rate, "trickle": trickle}
    if hasattr(driver, "submit"):
        submit = partial(call, driver.submit)
        common |= {"paced": partial(paced, submit), "saturating": partial(saturating, submit)}
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        answer = await call(common.get(name) or getattr(driver, name), *arguments)
        print(json.dumps(answer), file=replies, flush=True)


run = import_module("uvloop").run if find_spec("uvloop") else asyncio.run
run(driver.work() if sys.argv[2:] == ["work"] else serve())
