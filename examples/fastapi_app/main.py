"""A FastAPI app that runs its own tasks, and serves their dashboard at /queue/."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import dibs
from dibs.web import create_app

tasks = dibs.App()


class Order(BaseModel):
    number: int
    cents: int


@tasks.task(max_attempts=5, timeout=30)
async def charge(order: Order) -> str:
    await dibs.context().alog("charging", cents=order.cents)
    return f"order {order.number}: charged {order.cents} cents"


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # Coroutines run on the server's loop. At shutdown, running tasks get the grace to finish.
    with tasks:
        async with dibs.Worker(tasks, grace=10):
            yield


api = FastAPI(lifespan=lifespan)
api.mount("/queue", create_app(tasks))


@api.post("/orders", status_code=202)
async def place(order: Order) -> dict[str, str]:
    try:
        # With a key, a request that is sent twice charges once.
        ref = await charge.using(key=f"order-{order.number}").aenqueue(order)
    except dibs.KeyConflict:
        raise HTTPException(409, "this order was placed with another amount") from None
    return {"task": ref.id}


@api.get("/orders/{number}")
async def look_up(number: int) -> dict[str, str | None]:
    for task in await tasks.aclient.list(name=charge.name, key=f"order-{number}"):
        return {"status": task.status, "receipt": task.result}
    raise HTTPException(404, "no such order")
