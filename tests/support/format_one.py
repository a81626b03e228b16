"""The source of the last dibs that wrote format 1, taken from this repository's history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

COMMIT = "93a4ff4"
ROOT = Path(__file__).parents[2]


def environment(folder):
    """Unpack that source into the folder. Returns the environment in which Python imports it as `dibs`."""
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"upgrades are tested against commit {COMMIT}, which this clone lacks; "
            f"run `git fetch --unshallow`. Git said: {archive.stderr.decode().strip()}"
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(folder, "src")), str(ROOT)])}
