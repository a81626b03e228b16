"""Run pretalx, a conference tool written for Celery, on dibs with only its import of Celery changed.

    python scripts/pretalx/run.py [--folder FOLDER]

pretalx is installed from PyPI into a temporary virtual environment, or into FOLDER, which is kept for the
next run. scenario.py then runs there, with SQLite for pretalx's data and for the queue.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# The others are for the scenario: a mail server, and what pretalx's `create_test_event` needs.
PACKAGES = ["pretalx==2025.2.2", "aiosmtpd", "Faker", "freezegun"]
BEFORE, AFTER = "from celery import Celery\n", "from dibs.contrib.celery import Celery\n"


def prepare(folder):
    """Install pretalx and dibs, change the import, and return the environment's Python."""
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "-e", f"{ROOT}[celery]", *PACKAGES], check=True)
    (module,) = folder.glob("venv/lib/python*/site-packages/pretalx/celery_app.py")
    source = module.read_text().replace(BEFORE, AFTER)
    if source.count(AFTER) != 1:
        sys.exit(f"{module} does not import Celery as expected")
    module.write_text(source)
    print(f"pretalx/celery_app.py: {BEFORE.strip()} -> {AFTER.strip()}", flush=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the environment and the static files here")
    kept = parser.parse_args().folder
    with tempfile.TemporaryDirectory(prefix="dibs-pretalx-") as scratch:
        folder = (kept or Path(scratch)).resolve()
        python = prepare(folder)
        # These variables would point pretalx at someone's real database, broker or mail server.
        ambient = ("CELERY", "DIBS_", "DJANGO_", "PRETALX_")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(ambient)}
        command = [python, HERE / "scenario.py", folder / "static"]
        return subprocess.run(command, cwd=scratch, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
