import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.test_docs import ROOT, blocks


@pytest.fixture
def run_pytest(tmp_path):
    """Runs tests in a project of their own, with the plugin placed and named as the wheel has it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for source, target in project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        shutil.copy(ROOT / source, tmp_path / target)

    def run(code):
        (tmp_path / "test_it.py").write_text(code)
        plugin = project["project"]["entry-points"]["pytest11"]["dibs"]
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", plugin],
            cwd=tmp_path,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        ).stdout.splitlines()

    return run


def test_the_documented_tests_pass_and_leave_no_database(run_pytest, tmp_path):
    output = run_pytest("\n".join(blocks(ROOT / "docs/how-to/testing.md", "python")))
    assert output[-1].startswith("2 passed"), output
    assert list(tmp_path.glob("*.db")) == []


def test_dibs_is_not_imported_until_a_fixture_is_used(run_pytest):
    output = run_pytest(
        "import sys\n"
        "def test_before(): assert 'dibs' not in sys.modules\n"
        "def test_after(dibs_harness): assert dibs_harness.client.url == 'memory://'\n"
    )
    assert output[-1].startswith("2 passed"), output
