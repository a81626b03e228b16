import sys

import pytest

from benchmarks.processes import Tree
from tests.support.waiting import wait_until

CHILD = (
    "import signal, time\nwhile time.process_time() < 0.1: pass\nprint('spent', flush=True)\nsignal.pause()"
)
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}], start_new_session=True)"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_a_child_in_a_session_of_its_own_is_measured_with_its_parent(tmp_path):
    tree = Tree([sys.executable, "-c", PARENT], tmp_path / "log")
    try:
        wait_until(lambda: "spent" in (tmp_path / "log").read_text())
        assert len(tree.members()) == 2
        assert tree.cpu() >= 0.1
    finally:
        tree.kill()
