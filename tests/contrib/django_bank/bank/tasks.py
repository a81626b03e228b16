import os
import random
import signal
import time
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.db import transaction
from django.db.models import F

import dibs
from dibs.contrib.django import aatomic, app, atomic

interface = import_module("django_tasks" if settings.BACKPORT else "django.tasks")
signals = import_module(f"{interface.__name__}.signals")


def model(name):
    return apps.get_model("bank", name)


def add(account: int, number: int) -> int:
    model("Account").objects.filter(pk=account).update(balance=F("balance") + 1)
    return model("Credit").objects.create(account_id=account, number=number).pk


@app.task
def note(text: str) -> str:
    return text


@interface.task
def echo(value=None, **_):
    return value


@app.task
def credit(account: int, number: int) -> int:
    return atomic("credit", add, account, number)


@app.task
async def acredit(account: int, number: int) -> int:
    await aatomic("credit", add, account, number)
    return (await model("Account").objects.aget(pk=account)).balance


@interface.task
def django_credit(account, number):
    echo.enqueue("receipt")
    return atomic("credit", add, account, number)


def _credit_in_danger(account, number, die):
    """The first attempts of some tasks kill their process: before the commit, or just after it."""

    def write():
        add(account, number)
        time.sleep(random.uniform(0, 0.004))
        perish("before")

    def perish(when):
        if die == when and dibs.context().attempt == 1:
            with open("deaths", "a") as file:
                print(when, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def write_and_commit():
        with transaction.atomic():
            write()
        perish("after")

    if "BANK_PLAIN_STEP" in os.environ:
        dibs.context().step("credit", write_and_commit)
    else:
        atomic("credit", write)
        perish("after")


@app.task(max_attempts=100)
def risky(account: int, number: int, die: str | None) -> None:
    _credit_in_danger(account, number, die)


@interface.task(max_attempts=100)
def django_risky(account, number, die):
    _credit_in_danger(account, number, die)
