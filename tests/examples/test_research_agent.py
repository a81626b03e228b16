import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "examples" / "research_agent" / "run.py"
PLAN, FINDINGS = "I will ask fifty sources.", "Arn has 3. Brae has 9. Calf has 1."


@pytest.mark.shared
@pytest.mark.usually("redis")
def test_the_agent_streams_the_exact_text_through_a_reconnect_a_deploy_and_a_kill_and_is_forked(
    url, client, tmp_path
):
    command = [sys.executable, RUN, "--url", url, "--namespace", client.namespace]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    reconnected, scouted, paid, deployed, killed, forked, calls, _ = done.stdout.splitlines()

    def shown(line):
        return line.partition(": ")[2]

    assert shown(reconnected) == "I will"
    assert (
        scouted.startswith("2. 3 sub-agents answered, and 47 were cancelled.") and "payment:1042" in scouted
    )
    assert shown(paid) == shown(deployed) == f"{PLAN} Dear Ada:"
    assert shown(killed) == f"{PLAN} Dear Ada: {FINDINGS}"
    assert shown(forked) == f"Ahoy Ada: {FINDINGS}"

    # Only the report was cut short. On a starved machine, the doomed worker can also lose its short lease.
    counts = json.loads(shown(calls))
    assert (counts["Plan"], counts["Find"], counts["Sing"]) == (1, 3, 1)
    assert counts["Write"] >= 3 and counts.get("Search", 0) <= 8

    fork, run = client.list(name="research")
    assert (run.result, fork.result) == (f"Dear Ada: {FINDINGS} ", f"Ahoy Ada: {FINDINGS} ")
    endings = [(attempt.worker, attempt.outcome) for attempt in client.inspect(run).attempts]
    assert {("old", "released"), ("doomed", "lost")} <= set(endings) and endings[-1] == ("new", "completed")
    assert [client.count(status, name="scout") for status in (None, "completed", "cancelled")] == [50, 3, 47]
    assert "".join(chunk.value for chunk in client.stream(run.id)).strip() == shown(killed)
