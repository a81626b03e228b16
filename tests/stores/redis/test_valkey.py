"""The suite that every store must pass, on a real Valkey: its core, or with --long all of it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.redis_server import RedisServer, locate

ROOT = Path(__file__).parents[3]
CORE = ["enqueue", "claim", "outcomes", "leases", "limits", "edges", "listener"]


def test_the_doctor_knows_valkey(stack, tmp_path, connect):
    q = connect(stack.enter_context(RedisServer(tmp_path, program="valkey-server")).url)
    q.complete(q.start("a"))
    assert q.counts() == {"completed": 1}
    assert q.store.diagnose()[1].message.startswith("Valkey ")


@pytest.mark.parametrize(
    "paths",
    [
        pytest.param([f"tests/stores/test_{name}.py" for name in CORE], id="core"),
        pytest.param(["tests/stores", "--ignore=tests/stores/redis"], id="all", marks=pytest.mark.long),
    ],
)
def test_valkey_keeps_the_contract(paths, tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(locate("valkey-server"))
    monkeypatch.setenv("PATH", str(tmp_path))
    options = ["--store", "redis", "-k", "redis", "-q", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *paths, *options, f"--basetemp={tmp_path / 'runs'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5_000:]
