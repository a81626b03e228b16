"""Each file here runs in a process of its own, outside Django's test environment, as production code does."""

import itertools

import django
import pytest

django.setup()

from bank.models import Account  # noqa: E402
from django.core.management import call_command  # noqa: E402

import dibs  # noqa: E402
from dibs.contrib.django import app  # noqa: E402

call_command("migrate", run_syncdb=True, verbosity=0)
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def queue():
    yield app.client
    app.client.cancel_many()
    for task in app.client.list():
        app.client.delete(task)
    Account.objects.all().delete()


@pytest.fixture
def ada():
    return Account.objects.create(name="ada").pk


@pytest.fixture
def work():
    return lambda **settings: dibs.Worker(app, **settings).run(until_idle=True)


@pytest.fixture
def run(work):
    """Return a function that runs its argument as a new handler, and returns the task's result."""

    def run(function, lease=30, **options):
        ref = app.task(name=f"scenario {next(_numbers)}", **{"max_attempts": 1, **options})(
            function
        ).enqueue()
        work(lease=lease)
        return ref.result(0)

    return run
