import subprocess
import sys

import pytest

import dibs

HEAVY = {
    "asyncio",
    "click",
    "rich",
    "cronsim",
    "redis",
    "hiredis",
    "psycopg",
    "sqlite3",
    "pydantic",
    "multiprocessing",
}


def loaded_by(code):
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("code", ["import dibs", "import dibs; dibs.Client(); dibs.AsyncClient()"])
def test_importing_dibs_loads_no_driver_event_loop_or_command_line_library(code):
    assert loaded_by(code) & HEAVY == set()


def test_a_store_loads_only_its_own_driver():
    assert loaded_by("import dibs; dibs.Client('memory://').enqueue('job')") & HEAVY == {"sqlite3"}


def test_every_exported_name_exists():
    assert [name for name in dibs.__all__ if not hasattr(dibs, name)] == []


def test_every_exported_name_is_listed_for_completion():
    assert set(dibs.__all__) <= set(dir(dibs))
