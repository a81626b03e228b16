import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from dibs.cli import main


class Terminal:
    """Runs commands in this process, and checks their exit status."""

    def __init__(self, env):
        self.env = env

    def __call__(self, *args, status=0, input=None, charset="utf-8"):
        result = CliRunner(charset, self.env, catch_exceptions=False).invoke(main, args, input)
        assert result.exit_code == status, result.output
        return result

    def json(self, *args, **settings):
        return json.loads(self(*args, "--json", **settings).stdout)

    def error(self, *args, status=1, **settings):
        return json.loads(self(*args, "--json", status=status, **settings).stderr.splitlines()[-1])["error"]

    def start(self, *args, env=(), **settings):
        """Runs one as a real process."""
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **settings}
        environment = {**os.environ, **self.env, **dict(env)}
        return subprocess.Popen([sys.executable, "-m", "dibs", *args], env=environment, **settings)


@pytest.fixture
def cli(client, url, namespace):
    """The command line, on the store of `client`."""
    client.stats()
    return Terminal({"DIBS_URL": url, "DIBS_NAMESPACE": namespace})


@pytest.fixture
def local_cli(tmp_path, monkeypatch):
    """The command line, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Terminal({})


@pytest.fixture
def ended(client):
    """Makes a task that has completed, or is a dead letter."""

    def make(name, result=None, error=None, **options):
        client.enqueue(name, **options)
        claim = client.claim(worker="w1", names=[name])
        if error is None:
            client.complete(claim.task, claim.token, result)
        else:
            client.fail(claim.task, claim.token, error, retry=False)
        return claim.task.id

    return make
