"""A Celery app on dibs, with the SDK's own integration for Celery beside that for dibs."""

import os
import signal

from sentry_sdk.integrations.celery import CeleryIntegration

from dibs.contrib.celery import Celery
from tests.contrib.sentry import recording

recording.init(f"{os.environ['EVENTS']}.sentry", others=[CeleryIntegration()], traces_sample_rate=1.0)
app = Celery("shop")


@app.task(name="flaky", autoretry_for=[ValueError], max_retries=1, default_retry_delay=0)
def flaky():
    raise ValueError("no good")


@app.task(name="crash")
def crash():
    os.kill(os.getpid(), signal.SIGKILL)
