"""The scenes are in django_project/shop/scenes.py, since a process can set Django up only once."""

import os
import subprocess
import sys
from pathlib import Path

import django
import pytest

MANAGE = Path(__file__).parent / "django_project" / "manage.py"


@pytest.fixture
def play(client, url, namespace, tmp_path):
    def play(scene, **env):
        done = subprocess.run(
            [
                sys.executable,
                MANAGE,
                "shell",
                "--no-imports",
                "-c",
                f"from shop import scenes; scenes.{scene}()",
            ],
            cwd=tmp_path,
            env={**os.environ, "QUEUE_URL": url, "QUEUE_NAMESPACE": namespace, **env},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    return play


@pytest.mark.shared
def test_a_views_tasks_run_in_a_workers_child_and_no_other_name_does(play):
    play("from_request_to_result")


@pytest.mark.stores("sqlite")
def test_no_task_inherits_a_connection_and_faults_end_only_their_task(play):
    # From Django 6 on, this one uses the django-tasks package, so that both interfaces are tested.
    play("connections_and_faults", **({"USE_BACKPORT": "1"} if django.VERSION >= (6,) else {}))


@pytest.mark.stores("sqlite")
def test_a_task_is_checked_at_once_and_stored_only_on_commit(play):
    play("commits_and_refusals", NAIVE_TIMES="1")


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['django'] = None; import dibs.contrib.django"
    assert (
        "dibs[django]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
