import json
import subprocess
import sys

import pytest

from tests.support import format_one
from tests.upgrades import program


class OldDibs:
    """Calls the methods of `old_process.Commands` in a process that runs the dibs of format 1."""

    def __init__(self, process):
        self._process = process
        self.source = self._reply()

    def __getattr__(self, name):
        def call(*arguments):
            print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
            return self._reply()

        return call

    def _reply(self):
        line = self._process.stdout.readline()
        assert line, "the process of the old dibs has ended"
        reply = json.loads(line)
        assert "error" not in reply, reply["error"]
        return reply["value"]


@pytest.fixture(scope="session")
def old_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    command = [sys.executable, "-m", "tests.upgrades.old_process"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=format_one.environment(folder), **pipes) as process:
        try:
            old = OldDibs(process)
            assert old.source.startswith(str(folder))
            yield old
        finally:
            process.kill()


@pytest.fixture
def old(old_process, url, namespace, tmp_path):
    """The old dibs, on this test's store."""
    old_process.open(url, namespace, str(tmp_path))
    yield old_process
    (tmp_path / "go").touch()
    old_process.close()


@pytest.fixture
def new(url, namespace, tmp_path):
    """The same program on this dibs. It has not called the store yet."""
    with program.make_app(url, namespace, tmp_path) as app:
        yield app
