import asyncio
import http.client
import os
import signal
from pathlib import Path

from django.db import connection, transaction
from django.db.backends.signals import connection_created

from shop.interface import signals, task
from shop.models import Order

opened = []


class Declined(Exception):
    pass


def record(signal, task_result, **_):
    with open("signals", "a") as file:
        print(task_result.id, task_result.status, file=file)


def note_connection(connection, **_):
    opened.append(connection.connection)


signals.task_started.connect(record)
signals.task_finished.connect(record)
connection_created.connect(note_connection)


def undeclared():
    Path("sprung").touch()


@task(queue_name="mail", priority=5)
def confirm(order, prefix):
    return f"{prefix} {Order.objects.get(pk=order).item}", os.getppid()


@task
async def count():
    return await Order.objects.acount()


@task(takes_context=True)
def flaky(context):
    if context.attempt == 1:
        raise KeyError("first")
    return context.attempt, context.task_result.id, context.task_result.errors[0].exception_class_path


@task(max_attempts=2)
def decline():
    raise Declined("no\nfunds")


@task(retry_on=OSError)
async def picky():
    raise Declined


@task(isolate=True, max_attempts=1)
def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@task(timeout=0.2, max_attempts=1)
async def hang():
    await asyncio.Event().wait()


@task
def unstorable():
    return object()


@task(backend="inline")
def elsewhere():
    return "moved"


@task
def leave_open():
    transaction.atomic().__enter__()
    Order.objects.create(item="uncommitted")


@task
def leftovers():
    def is_open(raw):
        try:
            return bool(raw.cursor())
        except Exception as error:
            return "closed" not in str(error)

    return sum(map(is_open, opened)), connection.in_atomic_block, Order.objects.count()


@task
def probe(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()


@task()
def split(tenant):
    with transaction.atomic():
        return [count.enqueue().id, asyncio.run(count.aenqueue()).id]
