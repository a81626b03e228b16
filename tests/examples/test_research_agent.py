import re
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "examples" / "research_agent" / "run.py"


@pytest.mark.shared
def test_the_agent_publishes_the_right_answer_once_through_a_dead_branch_and_a_kill(url, client, tmp_path):
    command = [sys.executable, RUN, "--url", url, "--namespace", client.namespace]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0
    assert re.search(r"^plans: 1, 429s: [1-9], posts: 1$", done.stdout, re.MULTILINE), done.stdout

    def outcomes(task):
        return [attempt.outcome for attempt in client.inspect(task).attempts]

    (post,) = client.list(name="publish")
    assert post.result == "42 lighthouses on 8 islands, approved by the editor"
    assert "lost" in outcomes(post)
    assert client.count("completed") == client.count() == 10
    searches = {task.payload["island"]: outcomes(task) for task in client.list(name="search")}
    assert "failed" in searches["Fell"]
    assert [ends.count("completed") for ends in searches.values()] == [1] * 8
    assert any("released" in ends for ends in searches.values())
