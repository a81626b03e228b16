"""The conformance suite can pass with the steps erased, so this counts calls across a real kill."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.stores("sqlite")
def test_after_a_kill_only_the_unfinished_request_is_made_again(url, client, wall_clock, tmp_path):
    shutil.copy(Path(__file__).with_name("killed_app.py"), tmp_path)
    env = {**os.environ, "DIBS_URL": url, "DIBS_NAMESPACE": client.namespace}
    command = [sys.executable, "-m", "dibs", "worker", "killed_app:app", "--processes=0", "--quiet"]
    task = client.enqueue("converse")
    with subprocess.Popen([*command, "--lease=3600"], cwd=tmp_path, env=env) as doomed:
        try:
            first = next(client.stream(task.id))
        finally:
            doomed.kill()
    (tmp_path / "go").touch()
    wall_clock.step(7200)  # The next worker finds that the lease has run out.
    subprocess.run([*command, "--until-idle"], cwd=tmp_path, env=wall_clock.env(env), check=True)

    assert client.get(task.id).result == "ONE TWO "
    assert sorted((tmp_path / "calls").read_text().split()) == ["answer", "answer", "one", "plan", "two"]
    assert "lost" in [attempt.outcome for attempt in client.inspect(task).attempts]
    reset, *rest = client.stream(task.id, after=first.cursor)
    assert reset.withdraws(first) and [chunk.value for chunk in rest] == ["ONE ", "TWO "]
