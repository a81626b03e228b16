import json
import subprocess
import sys
from itertools import groupby, pairwise
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "examples" / "multi_tenant" / "run.py"


def without_repeats(values):
    """A worker that is killed after an effect, and before it records that, causes a repeat."""
    return [value for value, _ in groupby(values)]


@pytest.mark.shared
@pytest.mark.usually("postgres")
def test_tenants_take_turns_webhooks_keep_their_order_and_a_burst_is_indexed_once(url, client, tmp_path):
    folder = tmp_path / "service"
    command = [sys.executable, RUN, "--url", url, "--namespace", client.namespace, "--folder", folder]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, (folder / "workers.log").read_text()[-2_000:]
    assert client.count("completed") == client.count()

    def notes(name):
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    def outcomes(task):
        return {attempt.outcome for attempt in client.inspect(task).attempts}

    rows = sorted(notes("rows"), key=lambda note: note[2])
    assert len({row for tenant, row, _ in rows if tenant == "megacorp"}) == 20_000
    places = [place for place, (tenant, _, _) in enumerate(rows) if tenant != "megacorp"]
    assert [rows[place][0] for place in places] == ["marker"] + ["florist"] * 10
    flood_starts_between = [later - earlier - 1 for earlier, later in pairwise(places)]
    assert flood_starts_between in ([0] + [1] * 9, [1] * 10)
    assert len(rows) - places[-1] > 18_000, "the flood was nearly over"

    for customer in ("ada", "bo", "cy"):
        received = [event for to, event in notes("webhooks") if to == customer]
        assert without_repeats(received) == [1, 2, 3, 4, 5, 6]
    assert len(notes("refusals")) == 9
    sent = {
        (task.payload["customer"], task.payload["event"]): task for task in client.list(name="send_webhook")
    }
    assert "failed" in outcomes(sent["ada", 1])
    assert "lost" in outcomes(sent["ada", 4])

    assert client.count(name="reindex") == 4
    for document in ("menu", "terms"):
        texts = [text for indexed, text in notes("index") if indexed == document]
        assert without_repeats(texts) == ["version 5", "version 10"]
