"""The scenarios are in django_project/shop/scenarios.py, since a process can set Django up only once."""

import os
import subprocess
import sys
from pathlib import Path

import django
import pytest

MANAGE = Path(__file__).parent / "django_project" / "manage.py"


@pytest.fixture
def run_scenario(client, url, namespace, tmp_path):
    def run_scenario(scenario, **env):
        done = subprocess.run(
            [
                sys.executable,
                MANAGE,
                "shell",
                "--no-imports",
                "-c",
                f"from shop import scenarios; scenarios.{scenario}()",
            ],
            cwd=tmp_path,
            env={**os.environ, "QUEUE_URL": url, "QUEUE_NAMESPACE": namespace, **env},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    return run_scenario


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_a_views_tasks_run_in_a_workers_child_and_no_other_name_does(run_scenario):
    run_scenario("from_request_to_result")


@pytest.mark.stores("sqlite")
def test_no_task_inherits_a_connection_and_faults_end_only_their_task(run_scenario):
    # From Django 6 on, this one uses the django-tasks package, so that both interfaces are tested.
    run_scenario("connections_and_faults", **({"USE_BACKPORT": "1"} if django.VERSION >= (6,) else {}))


@pytest.mark.stores("sqlite")
def test_a_task_is_checked_at_once_and_stored_only_on_commit(run_scenario):
    run_scenario("commits_and_refusals", NAIVE_TIMES="1")


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['django'] = None; import dibs.contrib.django"
    assert (
        "dibs[django]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
