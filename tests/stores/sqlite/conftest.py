import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import os, sys, time
from dibs.stores import open_store
from dibs.stores.contract import Settings
from tests.stores.driver import Driver, insert_params
store = open_store(Settings(sys.argv[1], sys.argv[2], timeout=60, clock=lambda: int(sys.argv[3])))
q = Driver(store, None)
"""


@pytest.fixture
def path(url):
    return Path(url.removeprefix("sqlite:///"))


@pytest.fixture
def spawn(url, namespace, clock, request):
    """Runs code in another process, which has `store` and `q` on the same file and at the same instant."""
    started = []

    def spawn(code, options=""):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), url + options, namespace]
        command.append(str(clock.now))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=request.config.rootpath, text=True, **pipes))
        return started[-1]

    yield spawn
    for process in started:
        with process:
            process.kill()
