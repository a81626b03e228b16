"""`dibs import-beat`, with the real django-celery-beat. Django is set up in a process of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("django_celery_beat"), reason="it does not allow this Django")


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_rows_become_stored_schedules_and_each_other_row_is_reported(url, namespace, tmp_path):
    environment = {"DIBS_URL": url, "DIBS_NAMESPACE": namespace, "BEAT_DATABASE": str(tmp_path / "django.db")}
    command = [sys.executable, "-m", "tests.contrib.celery.beat_project.scenario"]
    seen = json.loads(
        subprocess.check_output(command, cwd=Path(__file__).parents[3], env=os.environ | environment)
    )

    assert seen["dry"] == seen["first"] and list(seen["after dry"]) == ["taken"]
    rows = {row["name"]: f"{row['result']}: {row['detail']}" for row in seen["first"]["output"]}
    expected = {
        "bad cron": "refused: Invalid",
        "bad json": "refused: its args are not JSON",
        "disabled": "imported: paused",
        "expired": "skipped: it has expired",
        "first monday": "imported: ",
        "in code": "skipped: beat_schedule declares it",
        "later": "imported: ",
        "once": "refused: it runs only once",
        "solar": "refused: dibs has no solar",
        "taken": "refused: a schedule of 'other'",
    }
    assert {name: text[: len(expected[name])] for name, text in rows.items()} == expected
    assert seen["first"]["status"] == 1
    assert seen["after first"] == seen["after dry"] | {
        "first monday": ["0 9 1-7 * +1", "Asia/Tokyo", "reports", False],
        "disabled": [365 * 86_400, "UTC", "celery", True],
        "later": [365 * 86_400, "UTC", "celery", False],
    }
    assert (seen["result"], seen["early"]) == ([[1], {"a": 2}, "first monday", "ops"], None)

    assert [row["name"] for row in seen["second"]["output"] if row["result"] == "stale"] == ["later"]
    changed = {"first monday": ["0 10 1-7 * +1", "Asia/Tokyo", "reports", False]}
    assert seen["after second"] == seen["after first"] | changed

    # Of Django's own settings, the doctor names none.
    found = [one["message"] for one in seen["doctor"]["output"] if one["topic"] in ("setting", "schedule")]
    words = ["django-celery-beat's", "beat_scheduler", "CELERY_TASK_TIME_LIMT"]
    assert [message.split()[0] for message in found] == words
