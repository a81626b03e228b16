"""Run Celery's own integration tests on Celery and on dibs, and compare them.

    python scripts/celery_suite/run.py [--folder FOLDER] [--only celery|dibs] [--failed] [--store URL]

It needs redis-server. Celery's source package is downloaded into the folder, which also gets a virtual
environment and the results. Each run takes about 20 minutes, so Celery's results are kept and reused.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.redis_server import RedisServer  # noqa: E402

VERSION = "5.7.0"
FILES = ["t/integration/test_tasks.py", "t/integration/test_canvas.py"]
TOOLS = ["pydantic", "pytest>=9", "pytest-rerunfailures", "pytest-timeout"]
GOAL = 0.9


def prepare(folder):
    """Return the environment's Python and Celery's unpacked source, making whichever is missing."""
    python, source = folder / "venv/bin/python", folder / f"celery-{VERSION}"
    if not source.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        pip = [python, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", "-e", f"{ROOT}[redis]", f"celery=={VERSION}", *TOOLS], check=True)
        download = ["download", "--no-deps", "--no-binary", "celery", "--dest", folder]
        subprocess.run([*pip, *download, f"celery=={VERSION}"], check=True)
        with tarfile.open(folder / f"celery-{VERSION}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return python, source


def run(python, source, on, tests, results, store):
    """Run these tests against a new Redis. The plugin appends a line to `results` for each."""
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as redis:
        environment = {
            **os.environ,
            # Every address that the tests or Celery would otherwise default to is this server.
            **dict.fromkeys(["TEST_BROKER", "CELERY_BROKER_URL"], f"{redis.url}/0"),
            **dict.fromkeys(["TEST_BACKEND", "CELERY_RESULT_BACKEND"], f"{redis.url}/0"),
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(redis.port),
            "DIBS_URL": store or f"{redis.url}/0",
            "PYTHONPATH": str(HERE),
            "SUITE_ON": on,
            "SUITE_RESULTS": str(results),
        }
        # A test gets several tries on Celery, as its authors intend, but only one on dibs.
        once = ["-p", "no:rerunfailures"] if on == "dibs" else []
        options = ["-q", "--tb=short", "-p", "celery.contrib.pytest", "-p", "suite_plugin", *once]
        subprocess.run([python, "-m", "pytest", *options, *tests], cwd=source, env=environment)


def outcomes(results):
    """Return the latest outcome of each test."""
    return dict(map(json.loads, results.read_text().splitlines())) if results.exists() else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools/celery-suite")
    parser.add_argument("--only", choices=["celery", "dibs"])
    parser.add_argument("--failed", action="store_true", help="rerun only what has not passed on dibs")
    parser.add_argument("--store", metavar="URL", help="the store for dibs, by default the same Redis")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    python, source = prepare(folder)

    on_celery, on_dibs = folder / "on-celery.jsonl", folder / "on-dibs.jsonl"
    if not on_celery.exists() and arguments.only != "dibs":
        unfinished = folder / "unfinished.jsonl"
        unfinished.unlink(missing_ok=True)
        run(python, source, "celery", FILES, unfinished, None)
        unfinished.rename(on_celery)
    wanted = [test for test, outcome in outcomes(on_celery).items() if outcome == "passed"]
    print(f"{len(wanted)} of {len(outcomes(on_celery))} tests pass on Celery {VERSION}")
    if arguments.only == "celery":
        return 0
    if not wanted:
        sys.exit("There is nothing to compare with; run it on Celery first.")

    def failing():
        found = outcomes(on_dibs)
        return [test for test in wanted if found.get(test) != "passed"]

    if not arguments.failed:
        on_dibs.unlink(missing_ok=True)
    if tests := failing():
        run(python, source, "dibs", tests, on_dibs, arguments.store)
    reasons = Path(__file__).with_name("README.md").read_text()
    unexplained = [test for test in failing() if f"`{test.split('[')[0].split('::')[-1]}`" not in reasons]
    for test in failing():
        print("not in README.md:" if test in unexplained else "explained:", test)
    passed = len(wanted) - len(failing())
    print(f"{passed} of those {len(wanted)} pass on dibs ({passed / len(wanted):.1%})")
    return passed < GOAL * len(wanted) or bool(unexplained)


if __name__ == "__main__":
    sys.exit(main())
