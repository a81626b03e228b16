"""The app of `benchmarks.fleet`."""

import time

import dibs

app = dibs.App(timeout=120)


@app.task
def plain() -> None:
    pass


@app.task
def stepping() -> None:
    """It holds its slot for a while, so that the work reaches every worker."""
    dibs.context().step("work", time.sleep, 2)
    plain.enqueue()
