"""mypy must accept this file, in which each `type: ignore` marks an error that it has to find."""

from typing import Any, assert_type

from django.tasks import TaskContext

import dibs
from dibs.contrib.django import aatomic, app, atomic, task
from dibs.testing import Harness


@task(max_attempts=5, queue_name="mail", tags=["a"])
def double(number: int) -> int:
    return assert_type(atomic("write", int, number), int)


@task
async def text() -> str:
    return assert_type(await aatomic("write", str), str)


@task(takes_context=True)
def attempt(context: TaskContext[Any, Any], name: str) -> int:
    return context.attempt


@app.task
def native(number: int) -> float:
    return number


assert_type(double.using(key="k", after=text.enqueue()).enqueue(1).return_value, int)
assert_type(Harness(app).finish(text.enqueue()), str)
assert_type(Harness(app).finish(native.enqueue(1)), float)
assert_type(attempt.enqueue("a").return_value, int)
assert_type(native.enqueue(1), dibs.TaskRef[float])
app.schedule(double, "@daily", payload={"number": 1})
double.enqueue("one")  # type: ignore[arg-type]
double.using(max_attempts="five")  # type: ignore[arg-type]
task(colour="red")  # type: ignore[call-overload]
