"""A worker process with one task, `double`. Its output goes to the file "log" in its folder."""

import contextlib
import subprocess
import sys

SHOP = """
import dibs
from dibs.stores.redis import listener

listener.CHECK_AFTER = {check_after}
app = dibs.App()

@app.task(max_attempts=10)
def double(n: int) -> int:
    return 2 * n
"""


@contextlib.contextmanager
def worker(folder, url, check_after=15):
    (folder / "shop.py").write_text(SHOP.format(check_after=check_after))
    command = [sys.executable, "-m", "dibs", "worker", "shop:app", "--url", url, "--grace", "1"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
