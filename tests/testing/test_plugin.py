import os
import subprocess
import sys
import tomllib

from tests.test_docs import ROOT, blocks
from tests.test_imports import HEAVY, loaded_by

(PLUGIN,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
    "pytest11"
].values()


def test_the_documented_tests_pass_under_pytest(tmp_path):
    (tmp_path / "test_page.py").write_text("\n".join(blocks(ROOT / "docs" / "testing.md", "python")))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", PLUGIN],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done.stdout
    assert list(tmp_path.glob("*.db")) == []


def test_the_plugin_loads_no_driver_worker_or_event_loop():
    added = loaded_by(f"import {PLUGIN}") - loaded_by("import pytest")
    assert added & {*HEAVY, "dibs.worker"} == set()
