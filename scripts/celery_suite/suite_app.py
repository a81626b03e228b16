"""The app that `dibs worker` serves Celery's tests with. It has the settings that their fixtures give."""

from t.integration.tasks import ClassBasedAutoRetryTask

from dibs.contrib.celery import Celery

app = Celery("celery.tests", include=["celery.contrib.testing.tasks"])
app.conf.update(result_extended=True, task_create_missing_queues=False, timezone="UTC")
app.register_task(ClassBasedAutoRetryTask)
